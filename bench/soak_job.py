"""A healthy job for the soak. Its argument names the kind."""

import collections
import itertools
import json
import os
import random
import sys
import time
from collections.abc import Callable

STEP_SECONDS = 0.1


def training() -> Callable[[int], None]:
    import torch  # type: ignore[import-not-found]

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def step(_: int) -> None:
        optimizer.zero_grad()
        model(torch.randn(random.randrange(16, 64), 64)).square().mean().backward()
        optimizer.step()

    return step


def replay_buffer() -> Callable[[int], None]:
    buffer = collections.deque((bytes(20_000) for _ in range(500)), maxlen=500)
    return lambda _: buffer.append(os.urandom(20_000))


def epochs() -> Callable[[int], None]:
    records: list[object] = []

    def step(number: int) -> None:
        if number % 40 == 0:
            records.clear()
        records.extend(json.loads(json.dumps([{"loss": random.random(), "id": str(number)}] * 20)))
        records.append(os.urandom(300_000))

    return step


def workers() -> Callable[[int], None]:
    """Starts a worker each 1.8 s, which lives for as long."""

    def step(number: int) -> None:
        if number % 18 == 0:
            if number > 0:
                os.wait()
            if os.fork() == 0:
                batch = os.urandom(1_000_000)
                time.sleep(1.7)
                os._exit(0 if batch else 1)

    return step


def main() -> None:
    step = globals()[sys.argv[1]]()
    start = time.monotonic()
    for number in itertools.count():
        step(number)
        time.sleep(max(0.0, start + (number + 1) * STEP_SECONDS - time.monotonic()))


if __name__ == "__main__":
    main()
