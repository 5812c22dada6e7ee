"""Leaks in many ways at once. Each function that begins with `to_` leaks a block a step."""

import collections
import ctypes
import gc
import itertools
import sys
import threading
import time
import weakref

SECRET = "patient_smith"
INSIDE = 8192
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
in_global = []
nested = [[[[[[[[]]]]]]]]
by_key = {SECRET: {}}


class Log:
    shared = []  # noqa: RUF012

    def __init__(self):
        self.title = SECRET
        self.rows = []
        self.queue = collections.deque()
        self.recent = collections.deque(maxlen=250)
        self.seen = weakref.WeakSet()


class Slotted:
    __slots__ = ("members", "size")


class Record:
    def __init__(self, payload, other=None):
        self.payload = payload
        self.other = other


def to_local(kept):
    kept.append(bytearray(2001))


def to_global():
    in_global.append(bytearray(2002))


def to_attribute(log):
    log.rows.append(bytearray(2003))


def to_dict_value(step):
    by_key[SECRET][f"{SECRET}{step}"] = bytearray(2004)


def make_closure():
    memo = []

    def to_closure():
        memo.append(bytearray(2005))

    return to_closure


def to_class():
    Log.shared.append(bytearray(2006))


def to_deque(log):
    record = Record(bytearray(2007), log)
    log.recent.append(record)
    log.seen.add(record)
    log.queue.append(record)


def to_set(slotted):
    slotted.members.add(Record(bytearray(2008)))


def to_default(cache=[]):  # noqa: B006
    cache.append(bytearray(2009))


def to_generator():
    batches = []
    while True:
        batches.append(bytearray(2010))
        yield


def to_thread():
    inbox = []
    while True:
        inbox.append(bytearray(2011))
        time.sleep(0.005)


def far():
    return nested[0][0][0][0][0][0][0]


def to_paused_stack():
    far().append(bytearray(2020))
    yield


def to_ended_generator():
    block = bytearray(2021)
    far().append(block)
    yield


def to_raised_stack():
    far().append(bytearray(2022))
    raise ValueError


def to_live_stack():
    yield (bytearray(2023), (yield))


def keep_frames(frames):
    """Only the last holds its block. The others still point to theirs, from nearer than `nested` is."""
    frames += [to_paused_stack(), to_ended_generator(), to_live_stack()]
    next(frames[-3])
    list(frames[-2])
    next(frames[-1])
    try:
        to_raised_stack()
    except ValueError as error:
        frames.append(error.__traceback__.tb_next.tb_frame)


def to_traceback():
    batch = bytearray(2012)
    raise ValueError(len(batch))


def catch(errors):
    try:
        to_traceback()
    except ValueError as error:
        errors.append(error)


def to_chain(head):
    return Record(bytearray(2013), head)


def to_rebuilt_list(log):
    log.rebuilt = [*log.rebuilt, bytearray(2014)]


def to_cycle():
    first = Record(bytearray(2015))
    first.other = Record(None, first)


def to_nowhere():
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(bytearray(2016)))


def to_many_lists(lists, step):
    lists[step % len(lists)].append(bytearray(2017))


def to_short_deques(windows):
    # A deque never writes its first word, which is still a link of malloc's cache once the block is reused.
    collections.deque()
    items = [bytearray(2018)]
    windows.append(collections.deque(items))


def to_roomy_deque(queue):
    # When the deque needs a block of 528 bytes, the best fit is a chunk with 16 to spare.
    sizes = [528] * 100 + [544] * 60 if len(queue) % 64 == 32 else []
    blocks = [ctypes.c_void_p(libc.malloc(size)) for size in sizes]
    for hole in blocks[100::2]:
        libc.free(hole)
    queue.append(bytearray(2019))
    for block in blocks[:100] + blocks[101::2]:
        libc.free(block)


def to_fast_deque(queue):
    items = [bytearray(2024)] + [None] * 64
    queue.extend(items)


def to_stray_array(inside, step):
    block = bytearray(2025)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(block))
    ctypes.c_void_p.from_address(inside.value - INSIDE + step * 8).value = id(block)


def main(way):
    gc.disable()
    kept, errors, a, b, c, d, e, f, g = ([] for _ in range(9))
    log, slotted, remember, batches, head = Log(), Slotted(), make_closure(), to_generator(), None
    slotted.members, log.rebuilt = set(), []
    windows, roomy, fast = [], collections.deque(), collections.deque()
    frames = []
    # All that points to this array is what an earlier block in its place might have left.
    inside = ctypes.c_void_p(libc.malloc(100_000) + INSIDE)
    print("ready", flush=True)
    sys.stdin.readline()
    if way == "named":
        threading.Thread(target=to_thread, daemon=True).start()
    for step in itertools.count():
        if way == "named":
            to_local(kept)
            to_global()
            to_attribute(log)
            to_dict_value(step)
            remember()
            to_class()
            to_deque(log)
            to_set(slotted)
            to_default()
            next(batches)
            keep_frames(frames)
        else:
            catch(errors)
            head = to_chain(head)
            to_rebuilt_list(log)
            to_cycle()
            to_nowhere()
            to_many_lists((a, b, c, d, e, f, g), step)
            to_short_deques(windows)
            to_roomy_deque(roomy)
            to_fast_deque(fast)
            to_stray_array(inside, step)
        print("step", step, flush=True)
        time.sleep(0.005)


main(sys.argv[1])
