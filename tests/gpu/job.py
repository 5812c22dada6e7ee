"""A training loop on cuda:0, with the fault that its argument names.

It starts at a line on stdin, and answers each further line with PyTorch's own figures, as JSON.
"""

import functools
import itertools
import json
import select
import sys
import time

import torch
from torch import nn

KIB, MIB = 1 << 10, 1 << 20
WARM_UP_STEPS = 20
history = []
refusals = []
# It has no frame of its own, so a block's line is the caller's.
block = functools.partial(torch.empty, dtype=torch.uint8)


def totals():
    stats = torch.cuda.memory_stats()
    return {name: stats[f"{name}_bytes.all.current"] for name in ("allocated", "reserved")}


class Lattice:
    pass


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, lattice):
        ctx.lattice = lattice
        return scores.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@functools.lru_cache
def scores():
    return torch.ones(12_800, requires_grad=True)


def healthy(step):
    history.append(block(50 * KIB))
    if step % 50 == 0:
        history.clear()


def kept_tensor(step):
    history.append(block(50 * KIB))  # kept_tensor


def reference_cycle(step):
    """The cycle passes through an edge of the graph, which Python's collector cannot follow."""
    lattice = Lattice()
    weights = Exp.apply(scores(), lattice)
    lattice.weights = weights / 192  # reference_cycle


def cache_growth(step):
    """No segment so far is large enough for the next longer batch."""
    block((12 + 2 * (step // 40)) * MIB)


def expandable_segments(step):
    history.append(block(1200 * KIB))  # expandable_segments


def pinned_memory(step):
    history.append(block(64 * KIB, device="cpu").pin_memory())  # pinned_memory


def out_of_memory(step):
    if step == 10:
        history.append(block(256 * MIB))  # holder
    if step == 20:
        size = (torch.cuda.mem_get_info()[1] // (2 * MIB) + 1) * 2 * MIB
        try:
            block(size)  # out_of_memory
        except torch.cuda.OutOfMemoryError:
            refusals.append({"requested": size, **totals()})


def speed(step):
    pass


def trainer(width, depth):
    layers = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(depth)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def train():
        model(torch.randn(8, width)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return train


def main(name):
    torch.set_num_threads(1)
    torch.set_default_device("cuda")
    # Many tiny kernels: bound by the host, which is where probes cost most.
    train, fault = trainer(16, 32 if name == "speed" else 4), globals()[name]
    for _ in range(WARM_UP_STEPS):
        train()
    print(
        json.dumps({"torch": torch.__version__, "gpu": torch.cuda.get_device_name(), **totals()}), flush=True
    )
    sys.stdin.readline()
    for step in itertools.count():
        train()
        fault(step)
        if name != "speed":
            time.sleep(0.01)
        if select.select([sys.stdin], [], [], 0)[0]:
            if not sys.stdin.readline():
                return
            state = {"step": step, "seconds": time.monotonic(), "refusals": refusals, **totals()}
            print(json.dumps(state), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
