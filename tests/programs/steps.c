/* A job with one site of each shape. Usage: steps [leak] [seccomp] [quiet=STEP] [end=STEP] [log=FILE] */
#include "handshake.h"
#include "seccomp.h"
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>

enum { SYS_URETPROBE = 335, RING = 100000, CACHE = 100, EPOCH = 40, KEPT = 1 << 20 };
static void *ring[RING], *cache[CACHE], *epoch[EPOCH], *kept[KEPT];

SITE static void *steady_leak(void) { return malloc(3000); }
SITE static void *periodic_leak(void) { return malloc(100000); }
SITE static void *fill_cache(void) { return malloc(20000); }
SITE static void *fill_epoch(void) { return malloc(30000); }
SITE static void *turn_ring_over(void) { return malloc(600); }

SITE static void *mapping_leak(void)
{
    char *pages = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(pages, 1 << 20, MADV_NOHUGEPAGE);
    return memset(pages, 1, 8192);
}

SITE void end_step(int step, FILE *log)
{
    char number[16];
    struct iovec line[] = {{"step ", 5}, {number, snprintf(number, sizeof number, "%d\n", step)}};
    CHECK(writev(fileno(log), line, 2) > 0);
}

int main(int argc, char **argv)
{
    int leak = 0, quiet = -1, end = -1, count = 0;
    FILE *log = stdout;
    for (char **word = argv + 1; word < argv + argc; word++) {
        leak |= !strcmp(*word, "leak");
        sscanf(*word, "quiet=%d", &quiet), sscanf(*word, "end=%d", &end);
        if (!strcmp(*word, "seccomp"))
            CHECK(filter_syscall(SYS_URETPROBE, SECCOMP_RET_KILL_PROCESS));
        if (!strncmp(*word, "log=", 4))
            log = fopen(*word + 4, "a");
    }
    for (int slot = 0; slot < RING; slot++)
        ring[slot] = turn_ring_over();
    say_and_wait("ready");
    for (int step = 0; step != end && count + 3 < KEPT; step++) {
        free(ring[step % RING]), ring[step % RING] = turn_ring_over();
        free(cache[step % CACHE]), cache[step % CACHE] = fill_cache();
        for (int slot = 0; slot < EPOCH && step % EPOCH == 0; slot++)
            free(epoch[slot]), epoch[slot] = NULL;
        epoch[step % EPOCH] = fill_epoch();
        if (leak)
            kept[count++] = steady_leak(), mapping_leak();
        if (leak && step % 20 == 0)
            kept[count++] = periodic_leak();
        if (quiet < 0 || step < quiet)
            end_step(step, log);
        usleep(10000);
    }
    while (count)
        free(kept[--count]), usleep(500);
}
