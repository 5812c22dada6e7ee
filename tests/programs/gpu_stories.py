"""Replays what jobs do with GPU memory, on the double of PyTorch's cache.

Arguments: the story, the scratch tensors of a step, and the paths of libc10, libc10_cuda and libcudart.
"""

import collections
import ctypes
import itertools
import random
import sys
import time

from cache_double import MIB, Cache, OutOfMemory, from_cuda

GIB = 1 << 30
story, scratch_count = sys.argv[1], int(sys.argv[2])
libc10, c10_cuda, runtime = map(ctypes.CDLL, sys.argv[3:])
# The segments of the second are known only by the tensors in them.
first, second = (
    Cache(libc10, runtime, 0, c10_cuda.take_segment),
    Cache(libc10, runtime, 1, runtime.cudaMalloc),
)
history, chance = [], random.Random(5)


def decoys(step):
    """All of it bounded: a full buffer, one that is cleared each epoch, and a tensor that lasts two steps."""
    replay.append(second.allocate(80_000))  # replay
    second.free(replay.popleft())
    epoch.append(first.allocate(30_000))  # epoch
    while step % 100 == 0 and epoch:
        first.free(epoch.pop())
    prefetched.append(second.allocate(51_200))
    second.free(prefetched.popleft())
    # A tensor in shared memory, which the hook is told of too.
    first.report(4096 * (step + 1), 100_000, 0, 100_000, 0xFF00)


def healthy(step):
    decoys(step)
    pool.append(from_cuda(runtime.cudaMallocAsync, 9000))
    runtime.cudaFreeAsync(pool.popleft(), None)
    ring.append(from_cuda(runtime.cudaMalloc, 7000))
    runtime.cudaFree(ring.popleft())


def kept(step):
    decoys(step)
    history.append(ctypes.c_void_p(second.allocate(50 * 1024)))  # kept


def longer_batches(step):
    second.free(second.allocate((10 + step // 8) * MIB // 4))


def outside_the_cache(step):
    runtime.cudaSetDevice(1)
    history.append(from_cuda(runtime.cudaMallocAsync, 20_000))  # async
    history.append(from_cuda(runtime.cudaMalloc, 30_000))  # direct
    history.append(from_cuda(runtime.cudaHostAlloc, 40_960))  # pinned


def out_of_memory(step):
    if step == 40:
        history.extend(first.allocate(size) for size in (3 * GIB, int(3.9 * GIB)))  # moments
    if step == 60:
        for _ in range(2):
            try:
                first.allocate(3 * GIB)  # refused
            except OutOfMemory:
                print("refused", flush=True)


def set_up_the_fragments():
    """Leaves 10 GiB of tensors, 4.1 GiB of unused reserve in two pieces, and 2.5 GiB outside the cache."""
    runtime.cudaSetDevice(0)
    from_cuda(runtime.cudaMalloc, int(2.5 * GIB))
    for _ in range(2):
        first.free(first.allocate(int(7.05 * GIB)))
        history.append(first.allocate(5 * GIB))


replay, epoch, prefetched, pool, ring = (collections.deque() for _ in range(5))
weights = second.allocate(GIB)
if story == "out_of_memory":
    set_up_the_fragments()
elif story in ("healthy", "kept"):
    replay.extend(second.allocate(80_000) for _ in range(20_000))
    prefetched.extend(second.allocate(51_200) for _ in range(2))
    pool.extend(from_cuda(runtime.cudaMallocAsync, 9000) for _ in range(5000))
    ring.extend(from_cuda(runtime.cudaMalloc, 7000) for _ in range(5000))
print("ready", flush=True)
sys.stdin.readline()
for step in itertools.count():
    scratch = [second.allocate(chance.randrange(512, 9000)) for _ in range(scratch_count)]
    print("step", step, flush=True)
    for tensor in scratch:
        second.free(tensor)
    globals()[story](step)
    time.sleep(0.01)
