/* A small library with something for each reader of ELF files: allocators, an interpreter, a step, odd frames. */
#include <stddef.h>

__thread char *cache __attribute__((tls_model("initial-exec")));
long _PyRuntime[4], PyCode_Type[4], Py_Version = 0x030c0000;
void *elsewhere(void *, size_t), *memset(void *, int, size_t);

void *malloc(size_t bytes) { return cache ? cache : (char *)elsewhere(0, bytes) + 16; }
void *__libc_malloc(size_t bytes) __attribute__((alias("malloc")));
void *calloc(size_t count, size_t bytes) { return memset(malloc(count * bytes + 1), 0, bytes); }
void *realloc(void *block, size_t bytes) { return block ? elsewhere(block, bytes) : malloc(bytes); }
void free(void *block) { if (block) cache = elsewhere(block, 0); }
void je_sdallocx(void *block) { free(block); }
void *_PyEval_EvalFrameDefault(void *frame) { return frame ? realloc(frame, 8) : calloc(1, 1); }

void step(size_t bytes)
{
    char aligned[64] __attribute__((aligned(64))), variable[bytes];
    elsewhere(aligned, 1), elsewhere(variable, 2);
}
