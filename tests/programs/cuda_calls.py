"""Loads CUDA's libraries after the attach, and makes every call that memtrace probes, rightly and wrongly.

Each allocating call is made five times and fails twice more. Two blocks are freed, and one fails to be.
"""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

INVALID_VALUE, OUT_OF_MEMORY = 1, 2
called, kept = set(), []


class Extent(ctypes.Structure):
    _fields_ = [(name, c_size_t) for name in ("width", "height", "depth")]


def call(name, *arguments):
    called.add(name)
    function = getattr(runtime if name.startswith("cuda") else driver, name)
    return function(*(c_uint64(it) if isinstance(it, int) else it for it in arguments))


def failing(status, name, *arguments):
    if forced_status is not None:
        forced_status.value = status
        assert call(name, *arguments) == status, name
        forced_status.value = 0


def exercise(allocate, free, *arguments):
    blocks = []
    for _ in range(5):
        # The upper half stands for whatever follows a 32-bit address.
        out = (c_uint64 * 4)(0xBAD << 32)
        status = call(allocate, out, *arguments)
        assert (status == 0) == (forced_status is not None), (allocate, status)
        blocks.append(out[0])
    failing(INVALID_VALUE, allocate, out, *arguments)
    failing(INVALID_VALUE, allocate, out, *arguments)
    for block in blocks[:2]:
        call(free, block, 0)
    failing(INVALID_VALUE, free, blocks[2], 0)


def exercise_registering(register, unregister):
    buffers = [libc.malloc(1000) for _ in range(5)]
    for buffer in buffers:
        call(register, buffer, 1000, 0)
    failing(INVALID_VALUE, register, libc.malloc(1000), 1000, 0)
    for buffer in buffers[:2]:
        call(unregister, buffer)
    failing(INVALID_VALUE, unregister, buffers[2])


def every_allocation():
    for allocate, free in [
        ("cuMemAlloc", "cuMemFree"),
        ("cuMemAlloc_v2", "cuMemFree_v2"),
        ("cuMemAllocManaged", "cudaFree"),
        ("cuMemAllocAsync", "cuMemFreeAsync"),
        ("cuMemAllocAsync_ptsz", "cuMemFreeAsync_ptsz"),
        ("cuMemAllocFromPoolAsync", "cuMemFree_v2"),
        ("cuMemAllocFromPoolAsync_ptsz", "cuMemFreeAsync"),
        ("cuMemAllocHost", "cuMemFreeHost"),
        ("cuMemAllocHost_v2", "cuMemFreeHost"),
        ("cuMemHostAlloc", "cudaFreeHost"),
        ("cudaMalloc", "cudaFree"),
        ("cudaMallocManaged", "cudaFreeAsync"),
        ("cudaMallocAsync", "cudaFreeAsync"),
        ("cudaMallocAsync_ptsz", "cudaFreeAsync_ptsz"),
        ("cudaMallocFromPoolAsync", "cudaFree"),
        ("cudaMallocFromPoolAsync_ptsz", "cuMemFreeAsync"),
        ("cudaMallocHost", "cudaFreeHost"),
        ("cudaHostAlloc", "cuMemFreeHost"),
    ]:
        exercise(allocate, free, 1000, 0, 0)
    pitch, rgba = byref(c_size_t(0xBAD << 32)), (c_int * 5)(8, 8, 8, 8, 0)
    exercise("cuMemAllocPitch", "cuMemFree", pitch, 1000, 3, 4)
    exercise("cuMemAllocPitch_v2", "cuMemFree_v2", pitch, 1000, 3, 4)
    exercise("cudaMallocPitch", "cudaFree", pitch, 1000, 3)
    exercise("cudaMalloc3D", "cudaFree", Extent(1000, 3, 2))
    exercise("cudaMallocArray", "cudaFreeArray", rgba, 100, 0, 0)
    exercise("cudaMalloc3DArray", "cudaFreeArray", rgba, Extent(10, 20, 30), 0)
    exercise("cudaMallocMipmappedArray", "cudaFreeMipmappedArray", rgba, Extent(16, 8, 0), 3, 0)
    exercise("cuMemCreate", "cuMemRelease", 1000, (c_int * 8)(1, 0, 1, 1), 0)
    exercise_registering("cuMemHostRegister", "cuMemHostUnregister")
    exercise_registering("cuMemHostRegister_v2", "cuMemHostUnregister")
    exercise_registering("cudaHostRegister", "cudaHostUnregister")


def mapped(address, location=(1, 0)):
    handle = c_uint64()
    call("cuMemCreate", byref(handle), 4096, (c_int * 8)(1, 0, *location), 0)
    call("cuMemMap", address, 4096, 0, handle, 0)
    return handle


def released_but_mapped():
    call("cuMemRelease", mapped(1 << 40))
    failing(INVALID_VALUE, "cuMemUnmap", 1 << 40, 4096)


def unmapped_but_retained():
    handle = mapped(2 << 40)
    call("cuMemRetainAllocationHandle", byref(handle), 2 << 40)
    call("cuMemRelease", handle)
    call("cuMemUnmap", 2 << 40, 4096)


def released_and_unmapped():
    for index in range(3):
        call("cuMemRelease", mapped((3 << 40) + 4096 * index))
    call("cuMemUnmap", 3 << 40, 3 * 4096)


def created_on_the_host():
    mapped(4 << 40, (3, 0))


def on_zero():
    call("cuMemAlloc_v2", byref(c_void_p()), 10)


def on_one():
    call("cuMemAlloc_v2", byref(c_void_p()), 10)


def lost_in_a_reset():
    call("cudaSetDevice", 0)
    call("cudaMalloc", byref(c_void_p()), 10)
    call("cudaDeviceReset")


def every_choice_of_device():
    context = c_void_p()
    call("cudaSetDevice", 1)
    call("cudaSetDevice", 99)
    on_one()
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    on_one()
    call("cuCtxSetCurrent", context)
    on_zero()
    for create, *arguments in [("", 0), ("_v2", 0), ("_v3", 0, 0, 0), ("_v4", 0, 0)]:
        call("cuCtxCreate" + create, byref(context), *arguments, 1)
        on_one()
        call("cuCtxPopCurrent", byref(context))
        on_zero()
    for form in ["", "_v2"]:
        call("cuCtxPushCurrent" + form, context)
        on_one()
        call("cuCtxPopCurrent_v2", byref(context))
        on_zero()


def refused_and_retried():
    for _ in range(3):
        call("cudaMalloc", byref(c_void_p()), 30 << 30)


def refused_then_granted():
    failing(OUT_OF_MEMORY, "cudaHostAlloc", byref(block := c_void_p()), 4096, 0)
    call("cudaHostAlloc", byref(block), 4096, 0)
    call("cudaFreeHost", block)


def say_and_wait(word):
    print(word, flush=True)
    sys.stdin.readline()


libc = ctypes.CDLL(None)
libc.malloc.restype = c_void_p
say_and_wait("ready")
driver, runtime = (ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in sys.argv[1:])
forced_status = c_int.in_dll(driver, "forced_status") if hasattr(driver, "forced_status") else None
say_and_wait("loaded")
for part in [
    lost_in_a_reset,
    every_choice_of_device,
    every_allocation,
    released_but_mapped,
    unmapped_but_retained,
    released_and_unmapped,
    created_on_the_host,
    refused_and_retried,
    refused_then_granted,
]:
    part()
print(*called, sep="\n")
say_and_wait("done")
