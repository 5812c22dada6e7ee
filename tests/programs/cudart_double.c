/* A test double of libcudart, over the double of libcuda. It needs no GPU and proves nothing about one. */
#include <stdint.h>
#include <stdlib.h>

struct extent { size_t width, height, depth; };
struct pitched { void *start; size_t pitch, width, height; };

/* Where the last call was going to return to: a return probe replaces that address. */
void *last_return_address;
static void *volatile bookkeeping;

#define PASSES_ON(name, to) \
    int to(); \
    int name(void *first, size_t second, size_t third, size_t fourth) { return to(first, second, third, fourth); }

PASSES_ON(cudaMallocManaged, cuMemAllocManaged)
PASSES_ON(cudaMallocPitch, cuMemAllocPitch_v2)
PASSES_ON(cudaMallocAsync, cuMemAllocAsync)
PASSES_ON(cudaMallocAsync_ptsz, cuMemAllocAsync_ptsz)
PASSES_ON(cudaMallocFromPoolAsync, cuMemAllocFromPoolAsync)
PASSES_ON(cudaMallocFromPoolAsync_ptsz, cuMemAllocFromPoolAsync_ptsz)
PASSES_ON(cudaMallocHost, cuMemAllocHost_v2)
PASSES_ON(cudaHostAlloc, cuMemHostAlloc)
PASSES_ON(cudaHostRegister, cuMemHostRegister_v2)
PASSES_ON(cudaFree, cuMemFree_v2)
PASSES_ON(cudaFreeArray, cuMemFree_v2)
PASSES_ON(cudaFreeMipmappedArray, cuMemFree_v2)
PASSES_ON(cudaFreeAsync, cuMemFreeAsync)
PASSES_ON(cudaFreeAsync_ptsz, cuMemFreeAsync_ptsz)
PASSES_ON(cudaFreeHost, cuMemFreeHost)
PASSES_ON(cudaHostUnregister, cuMemHostUnregister)

int cuMemAlloc_v2(void *, size_t), cuDevicePrimaryCtxRetain(uintptr_t *, int), cuCtxSetCurrent(uintptr_t);

int cudaMalloc(void **block, size_t bytes)
{
    last_return_address = __builtin_return_address(0);
    int status = cuMemAlloc_v2(block, bytes);
    if (status == 0)
        bookkeeping = malloc(24);
    return status;
}

int cudaMalloc3D(struct pitched *block, struct extent extent)
{
    return cuMemAllocPitch_v2(&block->start, &block->pitch, extent.width, extent.height * extent.depth);
}

int cudaMallocArray(void **array) { return cuMemAlloc_v2(array, 1); }
int cudaMalloc3DArray(void **array) { return cuMemAlloc_v2(array, 1); }
int cudaMallocMipmappedArray(void **array) { return cuMemAlloc_v2(array, 1); }
int cudaDeviceReset(void) { return bookkeeping = NULL, 0; }

int cudaSetDevice(int device)
{
    uintptr_t context;
    int status = cuDevicePrimaryCtxRetain(&context, device);
    return status ? status : cuCtxSetCurrent(context);
}
