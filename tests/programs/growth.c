/* Grows in the way that its first argument names; with a second one, on a thread of its own. */
#define _GNU_SOURCE
#include "handshake.h"
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

enum { TURN = 100, PAGE = 4096, STEPS = 4000, STRIDE = 8 * PAGE, AREA = STEPS * STRIDE, RECORDS = 2 * STEPS + 1 };
static char *area;
static void *records[RECORDS], *buffer;
static int descriptor;
static volatile char sink;

static char *map(int flags, int file)
{
    char *pages = mmap(NULL, AREA, PROT_READ | PROT_WRITE, flags, file, 0);
    madvise(pages, AREA, MADV_NOHUGEPAGE);
    return pages;
}

static void *sleep_for_good(void *unused) { return pause(), unused; }

/* Trimming a buffer in place leaves a hole that is just too small for the next one. */
SITE static void fragment(int step)
{
    void *next = memset(malloc(STRIDE), 1, STRIDE);
    free(records[2 * step]), records[2 * step] = realloc(buffer, 256), buffer = next;
}

SITE static void fill_pool(int step) { memset(area + step * STRIDE, 2, STRIDE); }
SITE static void write_scratch(void) { madvise(area + AREA - PAGE, PAGE, MADV_DONTNEED), area[AREA - 1] = 1; }

SITE static void start_thread_for_good(void *(*work)(void *))
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
}

/* Each thread gets an arena, and leaves its scratch space free behind a block that it keeps. */
static void *strand_scratch(void *unused)
{
    void *scratch[TURN];
    for (int block = 0; block < TURN; block++)
        scratch[block] = memset(malloc(STRIDE), 1, STRIDE);
    buffer = malloc(16);
    for (int block = 0; block < TURN; block++)
        free(scratch[block]);
    return sleep_for_good(unused);
}

static void prepare(const char *way)
{
    area = map(MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (!strcmp(way, "fragment")) {
        for (int record = 0; record < RECORDS; record++)
            records[record] = malloc(256);
        buffer = malloc(STRIDE);
    } else if (!strcmp(way, "file")) {
        CHECK((descriptor = open("/var/tmp", O_TMPFILE | O_RDWR, 0600)) >= 0 && !ftruncate(descriptor, AREA));
        area = map(MAP_PRIVATE, descriptor);
        madvise(area, AREA, MADV_RANDOM);
    } else if (!strcmp(way, "memfd")) {
        descriptor = memfd_create("growth", 0);
    } else if (!strcmp(way, "chunks")) {
        for (int chunk = 0; chunk < 20000000; chunk++)
            buffer = malloc(24 + chunk % 8 * 20);
    } else if (!strcmp(way, "copy")) {
        memset(area, 1, AREA);
    }
    /* The child does the steps, on pages that it shares with its parent. */
    if ((!strcmp(way, "copy") || !strcmp(way, "chunks")) && fork())
        pause();
}

static void *run(void *way)
{
    prepare(way);
    printf("%d\n", getpid());
    say_and_wait("ready");
    for (int step = 0; step < STEPS - 1; step++) {
        if (!strcmp(way, "fragment"))
            fragment(step);
        else if (!strcmp(way, "pool") || !strcmp(way, "copy"))
            fill_pool(step), write_scratch(), write_scratch();
        else if (!strcmp(way, "threads") && step % 4 == 0)
            start_thread_for_good(sleep_for_good);
        else if (!strcmp(way, "arenas") && step % TURN == 0)
            start_thread_for_good(strand_scratch);
        else if (!strcmp(way, "descriptors") && step % 8 == 0)
            dup(0);
        else if (!strcmp(way, "memfd"))
            CHECK(write(descriptor, records, STRIDE) == STRIDE);
        for (int page = 0; page < STRIDE && !strcmp(way, "file"); page += PAGE)
            sink = area[step * STRIDE + page];
        printf("step %d\n", step), fflush(stdout);
        usleep(10000);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    if (argc > 2)
        return pthread_create(&thread, NULL, run, argv[1]) || pthread_join(thread, NULL);
    run(argv[1]);
}
