// A test double of PyTorch's CUDA cache, to be preloaded: it reports the real CPU tensors as if they were on cuda:0.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <malloc.h>
#include <mutex>
#include <new>

size_t double_allocated, double_reserved, double_capacity = 24ul << 30;

namespace c10 {

struct Device { int8_t type, index; };
void reportMemoryUsageToProfiler(void *block, int64_t bytes, size_t allocated, size_t reserved, Device device);
void reportOutOfMemoryToProfiler(int64_t bytes, size_t allocated, size_t reserved, Device device);

// A block begins with its size.
static const size_t HEADER = 64;

static void report(char *block, int64_t bytes)
{
    static std::mutex lock;
    std::lock_guard<std::mutex> guard(lock);
    double_reserved = std::max(double_reserved, double_allocated += bytes);
    reportMemoryUsageToProfiler(block, bytes, double_allocated, double_reserved, {1, 0});
}

void *alloc_cpu(size_t bytes)
{
    char *block = nullptr;
    if (bytes == 0)
        return nullptr;
    if (bytes > double_capacity || posix_memalign((void **)&block, HEADER, HEADER + bytes) != 0) {
        reportOutOfMemoryToProfiler(bytes, double_allocated, double_reserved, {1, 0});
        throw std::bad_alloc();
    }
    report(block, *(int64_t *)block = bytes);
    return block + HEADER;
}

void free_cpu(void *data)
{
    if (!data)
        return;
    char *block = (char *)data - HEADER;
    report(block, -*(int64_t *)block);
    free(block);
}

}
