/* A test double of libc10_cuda: only its call for a segment, which memtrace knows by the library's name. */
#include <stddef.h>

int cudaMalloc(void **, size_t);

int take_segment(void **segment, size_t bytes) { return cudaMalloc(segment, bytes); }
