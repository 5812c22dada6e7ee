"""Keeps 300 ints a step, while a ring of floats that was full from the start turns over."""

import itertools
import sys
import time

ring = [float(slot) for slot in range(1_000_000)]
kept = [None] * 3_000_000
print("ready", flush=True)
sys.stdin.read(1)
for step in itertools.count():
    for slot in range(step * 100, step * 100 + 100):
        ring[slot % len(ring)] = slot / 3
    kept[step * 300 : step * 300 + 300] = range(2**62 + step, 2**62 + step + 300)  # leak
    print("step", step, flush=True)
    time.sleep(0.01)
