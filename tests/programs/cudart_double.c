/* A test double of libcudart. It needs no GPU and proves nothing about one. */
#include <stdlib.h>
#include <sys/mman.h>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, MOST = 1 << 20 };

/* Where the last call was going to return to: a return probe replaces that address. */
void *last_return_address;
static void *volatile bookkeeping;
int refuse_frees;

int cudaMalloc(void **block, size_t bytes)
{
    last_return_address = __builtin_return_address(0);
    if (bytes > MOST)
        return OUT_OF_MEMORY;
    bookkeeping = malloc(24);
    *block = mmap(NULL, MOST, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return SUCCESS;
}

int cudaFree(void *block) { return refuse_frees || munmap(block, MOST) ? INVALID_VALUE : SUCCESS; }
