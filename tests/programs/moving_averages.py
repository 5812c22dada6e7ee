"""Each layer's moving average chains every step's graph to the last: twelve chains, and many lines."""

import itertools
import sys
import time

import torch
from torch import nn

torch.set_num_threads(1)


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)
        self.register_buffer("average", torch.zeros(32))

    def forward(self, values):
        values = self.linear(values)
        middle = values.mean(0)
        self.average = torch.lerp(self.average, middle, 0.05)
        return (values - middle).tanh()


net = nn.Sequential(*(Centre() for _ in range(12)))
print("ready", flush=True)
sys.stdin.readline()
for step in itertools.count():
    net(torch.randn(64, 32)).square().mean().backward()
    print("step", step, flush=True)
    time.sleep(0.03)
