/* A job without an end, at 50 steps a second. It keeps as many bytes a step as its first argument says.
 * After a line on stdin it gathers 512 MB, for its limit to kill it. With a second argument it has a worker. */
#include "handshake.h"
#include <poll.h>
#include <string.h>
#include <time.h>

enum { STEP_NANOSECONDS = 20000000, BATCHES = 8, MODEL = 8 << 20, SHARD = 16 << 20, MOST_SHARDS = 32 };
static void *volatile kept;

SITE static void load_batch(long step)
{
    static void *batches[BATCHES];
    size_t bytes = 20000 + step % 7 * 4000;
    free(batches[step % BATCHES]), batches[step % BATCHES] = memset(malloc(bytes), 1, bytes);
}

SITE static void keep_history(size_t bytes)
{
    kept = memset(malloc(bytes), 2, bytes); /* leaks */
}

SITE static void gather_parameters(void)
{
    for (int shard = 0; shard < MOST_SHARDS; shard++)
        kept = memset(malloc(SHARD), 3, SHARD); /* spikes */
    /* No limit has stopped it, and it must not fill the machine. */
    exit(1);
}

int main(int argc, char **argv)
{
    size_t leak = atol(argv[1]);
    if (argc > 2 && !fork())
        return kept = memset(malloc(MODEL / 2), 1, MODEL / 2), pause();
    kept = memset(malloc(MODEL), 1, MODEL);
    puts("ready"), fflush(stdout);
    struct timespec due;
    clock_gettime(CLOCK_MONOTONIC, &due);
    for (long step = 0;; step++) {
        struct pollfd told = {.fd = 0, .events = POLLIN};
        if (poll(&told, 1, 0) == 1 && told.revents & POLLIN && getchar() != EOF)
            gather_parameters();
        load_batch(step);
        if (leak)
            keep_history(leak);
        printf("step %ld\n", step), fflush(stdout);
        due.tv_nsec += STEP_NANOSECONDS;
        due.tv_sec += due.tv_nsec / 1000000000, due.tv_nsec %= 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    }
}
