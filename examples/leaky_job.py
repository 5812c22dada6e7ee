"""A stand-in for a training job that needs only Python. One of its three buffers is a leak."""

from __future__ import annotations

import collections
import itertools
import random
import time


def load_batch() -> bytearray:
    return bytearray(64_000)


def train_on(batch: bytearray) -> list[float]:
    time.sleep(0.01)
    return [random.random()] * (len(batch) // 10)


def main() -> None:
    replay: collections.deque[bytearray] = collections.deque(maxlen=200)
    this_epoch: list[list[float]] = []
    history: list[list[float]] = []
    for step in itertools.count():
        replay.append(load_batch())
        errors = train_on(random.choice(replay))
        this_epoch.append(errors)
        history.append(errors[:600])
        if step % 100 == 99:
            this_epoch.clear()
        print(f"step {step}", flush=True)


if __name__ == "__main__":
    main()
