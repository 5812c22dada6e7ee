"""Trains with a reentrant checkpoint, which runs a backward pass inside each backward pass."""

import itertools
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.set_num_threads(1)
first, second = nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 64), nn.Tanh())
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
history = []
for step in itertools.count():
    optimizer.zero_grad()
    errors = checkpoint(second, first(torch.randn(32, 64)), use_reentrant=True).square()
    errors.mean().backward()
    optimizer.step()
    history.append(errors.detach().flatten()[:1024].clone())  # leak
    if "leak" not in sys.argv:
        history.clear()
    print("ready" if step == 5 else f"step {step}", flush=True)
