"""Keeps a block at each step until it gets a line."""

import itertools
import select
import sys
import time

history = []
print("ready", flush=True)
for step in itertools.count():
    if not select.select([sys.stdin], [], [], 0)[0]:
        history.append(bytes(5000))  # kept
    print("step", step, flush=True)
    time.sleep(0.02)
