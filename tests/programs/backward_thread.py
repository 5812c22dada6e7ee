"""Keeps each gradient of a backward pass that runs, as on a GPU, in a thread without Python frames."""

import _thread
import itertools
import sys
import time

import torch

torch.set_num_threads(1)
kept = []
print("ready", flush=True)
sys.stdin.readline()
for step in itertools.count():
    weights = torch.ones(10_000, requires_grad=True)
    arguments = ((weights.tanh(),), (torch.ones(10_000),), False, False, (), True, True)
    _thread.start_new_thread(torch.autograd.Variable._execution_engine.run_backward, arguments)
    while weights.grad is None:
        time.sleep(0.02)
    kept.append(weights.grad)
    print("step", step, flush=True)
