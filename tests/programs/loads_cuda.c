/* Loads the libraries named on its command line after the attach, and calls the last one's cudaMalloc. */
#define _GNU_SOURCE
#include "handshake.h"
#include <dlfcn.h>

static int (*cuda_malloc)(void **, size_t), (*cuda_free)(void *);
static void *block = &block;

SITE static void site_kept(void) { cuda_malloc(&block, 1000); }
SITE static void site_refused(void) { cuda_malloc(&block, 1ul << 50); }
SITE static void site_freed(void) { cuda_malloc(&block, 2000), cuda_free(block); }

int main(int argc, char **argv)
{
    void *library = NULL;
    say_and_wait("ready");
    for (int index = 1; index < argc; index++)
        CHECK(library = dlopen(argv[index], RTLD_NOW));
    cuda_malloc = dlsym(library, "cudaMalloc"), cuda_free = dlsym(library, "cudaFree");
    int *forced_status = dlsym(library, "forced_status");
    void **last_return_address = dlsym(library, "last_return_address");
    say_and_wait("loaded");
    for (int round = 0; round < 10; round++)
        site_freed(), site_kept(), site_refused();
    if (forced_status) {
        Dl_info found;
        *forced_status = 1;
        CHECK(cuda_free(block) != 0);
        puts(dladdr(*last_return_address, &found) ? "return address intact" : "return address replaced");
    }
    say_and_wait("done");
}
