/* A job whose allocations are too many to probe them all.
 * Usage: churn [leak] [rare=STEPS] [pairs=N] [pause=MICROSECONDS] [live=N] [stack_bits=N] [processes=N] [fork_at=STEP]
 *              [spin=THOUSANDS] [empty=N] */
#include "handshake.h"
#include <string.h>
#include <sys/prctl.h>
#include <signal.h>

enum { RING = 2000, QUEUE = 50, WORKER_PAUSE = 100000 };
static int leak, rare, pairs = 3000, pause_for = 5000, live, stack_bits, processes = 1, fork_at = -1, spin, empty;
static void *ring[RING], *queue[QUEUE];
static void *volatile sink;
static unsigned path;

SITE static void *filled(size_t bytes, int step) { return sink = memset(malloc(bytes), step | 1, bytes); }
SITE static void steady_leak(int step) { filled(3000, step); }
SITE static void varied_leak(int step) { filled(20000 + step * 7919 % 30000, step); }
SITE static void empty_leak(void) { sink = malloc(0); }
SITE static void rare_leak(int step) { filled(100000, step); }
SITE static void turn_ring_over(int step) { free(ring[step % RING]), ring[step % RING] = filled(8000, step); }
/* Its blocks have the size of the steady leak's, and outlive any burst. */
SITE static void turn_queue_over(int step) { free(queue[step % QUEUE]), queue[step % QUEUE] = filled(3000, step); }

static void descend(int bits, unsigned turns);
SITE static void go_left(int bits, unsigned turns) { descend(bits, turns), sink = NULL; }
SITE static void go_right(int bits, unsigned turns) { descend(bits, turns), sink = &path; }

SITE static void descend(int bits, unsigned turns)
{
    if (bits)
        (turns & 1 ? go_left : go_right)(bits - 1, turns >> 1);
    else
        free(sink = malloc(path % 64 ? 16 + path % 900 : 3000));
}

static void work(int step, int scratch_blocks)
{
    for (int pair = 0; pair < scratch_blocks; pair++)
        descend(stack_bits, ++path);
    turn_queue_over(step);
    if (leak)
        steady_leak(step), varied_leak(step);
    for (int block = 0; block < empty; block++)
        empty_leak();
    if (rare && step % rare == rare / 3)
        rare_leak(step);
}

static void start_worker(int scratch_blocks, int pause)
{
    if (fork())
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int step = 0;; step++)
        work(step, scratch_blocks), usleep(pause);
}

int main(int argc, char **argv)
{
    for (char **word = argv + 1; word < argv + argc; word++) {
        leak |= !strcmp(*word, "leak");
        sscanf(*word, "rare=%d", &rare), sscanf(*word, "pairs=%d", &pairs), sscanf(*word, "pause=%d", &pause_for);
        sscanf(*word, "spin=%d", &spin), sscanf(*word, "live=%d", &live), sscanf(*word, "stack_bits=%d", &stack_bits);
        sscanf(*word, "empty=%d", &empty), sscanf(*word, "processes=%d", &processes), sscanf(*word, "fork_at=%d", &fork_at);
    }
    for (int process = 1; process < processes; process++)
        start_worker(pairs / 100, WORKER_PAUSE);
    for (int block = 0; block < live; block++)
        sink = malloc(24 + block % 8 * 20);
    for (int step = 0; step < RING; step++)
        turn_ring_over(step), turn_queue_over(step);
    say_and_wait("ready");
    for (int step = 0;; step++) {
        work(step, pairs), turn_ring_over(step);
        for (volatile int turn = 0; turn < spin * 1000; turn++)
            continue;
        if (step == fork_at)
            start_worker(100000, 0);
        printf("step %d\n", step), fflush(stdout);
        usleep(pause_for);
    }
}
