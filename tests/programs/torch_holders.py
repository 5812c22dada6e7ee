"""Three leaks of PyTorch's: a cycle through the graph, a graph that a buffer keeps, and shared memory."""

import itertools
import sys
import time

import torch
from torch import nn

torch.set_num_threads(1)


class Trellis:
    scores = None


class Remember(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, trellis):
        ctx.trellis = trellis
        return values + 1


class Smooth(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2048))
        self.register_buffer("trend", torch.zeros(2048))

    def to_graph(self):
        self.trend = self.trend * self.weight


def to_cycle(weight):
    trellis = Trellis()
    trellis.scores = Remember.apply(weight, trellis) - 1


def to_shared(masks):
    masks.append(torch.ones(4096).share_memory_())


def main():
    model, masks = Smooth(), []
    print("ready", flush=True)
    sys.stdin.readline()
    for step in itertools.count():
        model.to_graph()
        to_cycle(model.weight)
        if step % 4 == 0:
            to_shared(masks)
        print("step", step, flush=True)
        time.sleep(0.02)


main()
