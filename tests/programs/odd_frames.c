/* Allocates under frames that are unusual or made up. */
#include "handshake.h"
#include <signal.h>

static void *volatile kept;

SITE static void under_endless_rule(void)
{
    /* The caller's stack pointer is the result of an expression that jumps back to its own start. */
    asm(".cfi_remember_state\n.cfi_escape 0x0f, 3, 0x2f, 0xfd, 0xff");
    kept = malloc(1000);
    asm(".cfi_restore_state");
}

SITE static void in_realigned_frame(int bytes)
{
    char aligned[64] __attribute__((aligned(64))), variable[bytes];
    kept = aligned, kept = variable, kept = malloc(2000);
}

SITE static void in_handler(int) { kept = malloc(3000); }
SITE static void signal_oneself(void) { signal(SIGUSR1, in_handler), raise(SIGUSR1); }

int main(int argc, char **argv)
{
    say_and_wait("ready");
    under_endless_rule(), in_realigned_frame(argc * 100), signal_oneself();
    say_and_wait("done");
}
