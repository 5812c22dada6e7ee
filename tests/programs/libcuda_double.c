/* A test double of libcuda, with two devices of 24 GiB. It needs no GPU and proves nothing about one. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, DEVICES = 2, MOST_BLOCKS = 1 << 14, PITCH = 512 };
typedef uint64_t address;
static const size_t CAPACITY = 24ul << 30;

/* While this is set, every call that allocates or frees fails with it. */
int forced_status;

static struct block { address start; size_t bytes; int device; } blocks[MOST_BLOCKS];
static int count;
static size_t used[DEVICES + 1];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* A context is its device plus one, and a multiple of 16 more. */
static __thread uintptr_t contexts[8] = {1};
static __thread int depth;
#define DEVICE ((int)(contexts[depth] % 16) - 1)
#define HOST DEVICES

/* First fit, so that addresses are used again. The low ones come first, since the oldest calls have 32 bits. */
static int take(address *start, size_t bytes, int device)
{
    if (forced_status)
        return forced_status;
    pthread_mutex_lock(&lock);
    int has_room = bytes <= CAPACITY - used[device] && count < MOST_BLOCKS, index = 0;
    if (has_room) {
        address at = 1 << 20;
        if (device == HOST)
            at = (address)mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        for (; index < count && blocks[index].start < at + bytes; index++)
            if (device != HOST)
                at = blocks[index].start + blocks[index].bytes;
        for (int later = count++; later > index; later--)
            blocks[later] = blocks[later - 1];
        blocks[index] = (struct block){at, bytes, device};
        used[device] += bytes, *start = at;
    }
    pthread_mutex_unlock(&lock);
    return has_room ? SUCCESS : OUT_OF_MEMORY;
}

static int give_back(address start)
{
    if (forced_status)
        return forced_status;
    pthread_mutex_lock(&lock);
    int index = 0;
    while (index < count && blocks[index].start != start)
        index++;
    int is_known = index < count;
    if (is_known) {
        used[blocks[index].device] -= blocks[index].bytes;
        if (blocks[index].device == HOST)
            munmap((void *)start, blocks[index].bytes);
        for (count--; index < count; index++)
            blocks[index] = blocks[index + 1];
    }
    pthread_mutex_unlock(&lock);
    return is_known ? SUCCESS : INVALID_VALUE;
}

#define ALLOCATES(name, device) int name(address *start, size_t bytes) { return take(start, bytes, device); }
#define FREES(name) int name(address start) { return give_back(start); }
#define DOES_NOTHING(name) int name(void) { return forced_status; }

ALLOCATES(cuMemAlloc_v2, DEVICE)
ALLOCATES(cuMemAllocManaged, DEVICE)
ALLOCATES(cuMemAllocAsync, DEVICE)
ALLOCATES(cuMemAllocAsync_ptsz, DEVICE)
ALLOCATES(cuMemAllocFromPoolAsync, DEVICE)
ALLOCATES(cuMemAllocFromPoolAsync_ptsz, DEVICE)
ALLOCATES(cuMemAllocHost_v2, HOST)
ALLOCATES(cuMemHostAlloc, HOST)
FREES(cuMemFree_v2)
FREES(cuMemFreeAsync)
FREES(cuMemFreeAsync_ptsz)
FREES(cuMemFreeHost)
DOES_NOTHING(cuMemHostRegister)
DOES_NOTHING(cuMemHostRegister_v2)
DOES_NOTHING(cuMemHostUnregister)
DOES_NOTHING(cuMemUnmap)

int cuMemAllocPitch_v2(address *start, size_t *pitch, size_t width, size_t height)
{
    *pitch = (width + PITCH - 1) / PITCH * PITCH;
    return cuMemAlloc_v2(start, *pitch * height);
}

int cuMemAlloc(unsigned *start, unsigned bytes)
{
    address wide = *start;
    int status = cuMemAlloc_v2(&wide, bytes);
    return *start = wide, status;
}

int cuMemAllocPitch(unsigned *start, unsigned *pitch, unsigned width, unsigned height)
{
    *pitch = (width + PITCH - 1) / PITCH * PITCH;
    return cuMemAlloc(start, *pitch * height);
}

int cuMemAllocHost(address *start, unsigned bytes) { return cuMemAllocHost_v2(start, bytes); }
int cuMemFree(unsigned start) { return cuMemFree_v2(start); }

struct properties { int type, handle_types, location_type, location_id; };
static address last_handle, last_mapped;

int cuMemCreate(address *handle, size_t bytes, const struct properties *properties)
{
    return forced_status ? forced_status : bytes > CAPACITY ? OUT_OF_MEMORY : (*handle = ++last_handle, SUCCESS);
}

int cuMemMap(address start, size_t bytes, size_t offset, address handle) { return last_mapped = handle, forced_status; }
/* It knows only the latest mapping. */
int cuMemRetainAllocationHandle(address *handle) { return *handle = last_mapped, forced_status; }
DOES_NOTHING(cuMemRelease)

int cuDevicePrimaryCtxRetain(uintptr_t *context, int device)
{
    return device >= DEVICES ? INVALID_VALUE : (*context = device + 1, SUCCESS);
}

int cuCtxSetCurrent(uintptr_t context) { return contexts[depth] = context, SUCCESS; }
int cuCtxPushCurrent_v2(uintptr_t context) { return contexts[++depth] = context, SUCCESS; }
int cuCtxPopCurrent_v2(uintptr_t *context) { return *context = contexts[depth--], SUCCESS; }
int cuCtxPushCurrent(uintptr_t context) { return cuCtxPushCurrent_v2(context); }
int cuCtxPopCurrent(uintptr_t *context) { return cuCtxPopCurrent_v2(context); }

static int create(uintptr_t *context, int device)
{
    static uintptr_t made;
    return cuCtxPushCurrent_v2(*context = device + 1 + 16 * ++made);
}

int cuCtxCreate(uintptr_t *context, unsigned flags, int device) { return create(context, device); }
int cuCtxCreate_v2(uintptr_t *context, unsigned flags, int device) { return create(context, device); }
int cuCtxCreate_v3(uintptr_t *context, void *list, int length, unsigned flags, int device) { return create(context, device); }
int cuCtxCreate_v4(uintptr_t *context, void *list, unsigned flags, int device) { return create(context, device); }
