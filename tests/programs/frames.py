"""Keeps one block of a telling size at each marked line."""

import ctypes
import sys
import threading

# Calls through CDLL release the GIL.
libc = ctypes.CDLL(None)
kept = []


class Holder:
    def __init__(self):
        kept.append(bytearray(70_001))  # in_init


def with_the_gil():
    kept.append(bytearray(70_002))  # with_gil


def without_the_gil():
    libc.malloc(80_003)  # without_gil


def généré_数():
    kept.append(bytearray(70_004))  # in_generator
    yield


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
def compare(a, b):
    libc.malloc(80_005)  # in_callback
    return 0


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def in_a_native_thread(argument):
    libc.malloc(80_006)  # in_native_thread


def recurse(depth):
    return recurse(depth - 1) if depth else libc.malloc(80_007)  # deep


def main():
    print("ready", flush=True)
    sys.stdin.read(1)
    Holder()
    with_the_gil()  # calls_with_gil
    thread = threading.Thread(target=without_the_gil)
    thread.start()
    thread.join()
    list(généré_数())
    libc.qsort((ctypes.c_int * 2)(), 2, 4, compare)  # sorts
    handle = ctypes.c_void_p()
    libc.pthread_create(ctypes.byref(handle), None, in_a_native_thread, None)
    libc.pthread_join(handle, None)
    recurse(200)
    print("done", flush=True)
    sys.stdin.read(1)


main()
