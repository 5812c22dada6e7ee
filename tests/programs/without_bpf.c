/* Runs its arguments as if the kernel had no bpf syscall. */
#include "seccomp.h"
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc > 1 && filter_syscall(SYS_bpf, SECCOMP_RET_ERRNO | ENOSYS))
        execv(argv[1], argv + 1);
    return 127;
}
