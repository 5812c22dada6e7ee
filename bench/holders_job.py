"""A job with 1 GB of ballast and a small leak. The worker of a fork leaks, while it shares the ballast."""

import gc
import os
import random
import sys
import time
from collections.abc import Callable

STEPS = 1200


def buffers() -> object:
    return [bytearray(os.urandom(1 << 20)) for _ in range(1000)]


def records() -> object:
    return [{"id": 1000 + row, "text": str(row), "tags": [row * 0.5]} for row in range(2_500_000)]


def shuffled() -> object:
    """The worst case: each page of the list points to 512 others."""
    numbers = [row * 0.5 for row in range(25_000_000)]
    random.shuffle(numbers)
    return numbers


BALLASTS: dict[str, Callable[[], object]] = {
    "buffers": buffers,
    "records": records,
    "shuffled": shuffled,
    "forked": buffers,
}


def main(name: str) -> object:
    gc.disable()
    ballast, history = BALLASTS[name](), []
    if name == "forked" and os.fork():
        return os.wait()
    print(os.getpid(), flush=True)
    sys.stdin.readline()
    for step in range(STEPS):
        history.append(bytearray(5000))
        print("step", step, flush=True)
        time.sleep(0.01)
    print("done", flush=True)
    sys.stdin.read()
    return ballast


if __name__ == "__main__":
    main(sys.argv[1])
