/* Each site_ function leaves a known amount outstanding: see integration/exact.rs. Four threads run them all. */
#define _GNU_SOURCE
#include "handshake.h"
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

enum { THREADS = 4, ROUNDS = 500, PAGE = 4096 };
static volatile size_t too_much = SIZE_MAX / 2 + 1;
static void *volatile sink;
static void *volatile null;
static void *handed_over[THREADS][ROUNDS];
static pthread_barrier_t barrier;
static int pauses;

void cpp_sites(void) __attribute__((weak));

static char *map(size_t pages) { return mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

SITE static void site_malloc(void) { free(malloc(100)), sink = malloc(100), free(null); }
SITE static void site_calloc(void) { free(calloc(3, 70)), sink = calloc(3, 70); }
SITE static void *site_before_realloc(void) { return malloc(10); }
SITE static void site_realloc(void *block) { sink = realloc(realloc(block, 5000), 300); }
SITE static void site_realloc_of_null(void) { sink = realloc(null, 33); }
SITE static void site_reallocarray(void *block) { sink = reallocarray(block, 7, 50); }
SITE static void site_aligned_alloc(void) { free(aligned_alloc(64, 128)), sink = aligned_alloc(64, 128); }
SITE static void site_memalign(void) { sink = memalign(8, 40), sink = memalign(256, 60); }
SITE static void site_valloc(void) { sink = valloc(70); }
SITE static void site_large(void) { free(malloc(300 << 10)); }
SITE static void *site_cross_thread(void) { return malloc(77); }

SITE static void site_posix_memalign(void)
{
    void *block = &block;
    CHECK(posix_memalign(&block, 3, 90) != 0);
    CHECK(posix_memalign(&block, 64, 90) == 0);
}

#if defined __GLIBC__ && !defined RIVAL
SITE static void site_pvalloc(void) { sink = pvalloc(70); }
SITE static void site_realloc_to_nothing(void) { CHECK(realloc(malloc(20), 0) == NULL); }
#endif

SITE static void *site_survives_failures(void) { return malloc(55); }

SITE static void site_failures(void *block)
{
    CHECK(!malloc(too_much) && !calloc(too_much, 2) && !aligned_alloc(64, too_much));
    CHECK(!realloc(block, too_much) && !reallocarray(block, too_much, 2));
    CHECK(mmap(NULL, too_much, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED);
}

SITE static void site_partial_munmap(void)
{
    char *pages = map(8);
    CHECK(munmap(pages + 1, PAGE) != 0);
    CHECK(munmap(pages + 2 * PAGE, 2 * PAGE + 1) == 0 && munmap(pages + 7 * PAGE, PAGE) == 0);
}

SITE static char *site_before_mremap(void) { return map(1); }

SITE static void site_mremap(char *pages)
{
    CHECK(mremap(pages, PAGE, too_much, MREMAP_MAYMOVE) == MAP_FAILED);
    CHECK(mremap(pages, PAGE, 3 * PAGE, MREMAP_MAYMOVE) != MAP_FAILED);
}

/* These two reach malloc from the same instruction, at the same depth and with the same size. */
SITE static void *wrapper(void) { return sink = malloc(200); }
SITE static void site_twin_that_keeps(void) { sink = wrapper(); }
SITE static void site_twin_that_frees(void) { free(wrapper()); }

/* Its callers' return addresses lie beyond pages that were never touched. */
SITE static void *under_a_large_frame(void)
{
    volatile char untouched[100 << 10];
    untouched[0] = 0;
    return malloc(11 + untouched[0]);
}
SITE static void site_far_twin_that_keeps(void) { sink = under_a_large_frame(); }
SITE static void site_far_twin_that_frees(void) { free(under_a_large_frame()); }

SITE static void site_huge(void) { sink = realloc(malloc(40 << 20), 80 << 20); }
SITE static void site_brk(void) { CHECK(sbrk(5 * PAGE) != (void *)-1 && sbrk(-2 * PAGE) != (void *)-1); }

static void *work(void *argument)
{
    size_t thread = (size_t)argument;
    for (int round = 0; round < ROUNDS; round++) {
        site_malloc(), site_calloc(), site_realloc(site_before_realloc()), site_realloc_of_null();
        site_reallocarray(site_before_realloc()), site_posix_memalign(), site_aligned_alloc();
        site_memalign(), site_valloc(), site_large(), site_failures(site_survives_failures());
        site_partial_munmap(), site_mremap(site_before_mremap());
        site_twin_that_keeps(), site_twin_that_frees();
        if (round % 100 == 0)
            site_far_twin_that_keeps(), site_far_twin_that_frees();
#if defined __GLIBC__ && !defined RIVAL
        site_pvalloc(), site_realloc_to_nothing();
#endif
        if (cpp_sites)
            cpp_sites();
        handed_over[thread][round] = site_cross_thread();
        if (pauses && round == 0) {
            if (pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD)
                say_and_wait("paused");
            pthread_barrier_wait(&barrier);
        }
    }
    site_huge();
    pthread_barrier_wait(&barrier);
    for (int round = 0; round < ROUNDS; round += 2)
        free(handed_over[(thread + 1) % THREADS][round]);
    return NULL;
}

int main(int count, char **arguments)
{
    pthread_t threads[THREADS];
    pauses = count > 1 && strcmp(arguments[1], "pause") == 0;
    pthread_barrier_init(&barrier, NULL, THREADS);
    say_and_wait("ready");
    for (size_t thread = 0; thread < THREADS; thread++)
        pthread_create(&threads[thread], NULL, work, (void *)thread);
    for (size_t thread = 0; thread < THREADS; thread++)
        pthread_join(threads[thread], NULL);
#if defined __GLIBC__ && !defined RIVAL
    site_brk();
#endif
    say_and_wait("done");
}
