"""Two ranks with loader workers average their parameters every 20 steps, and keep each buffer.

With `bounded`, they keep only the last four.
"""

from __future__ import annotations

import collections
import itertools
import multiprocessing
import os
import sys
import tempfile

import torch  # type: ignore[import-not-found]

RANKS, SYNC_EVERY = 2, 20


def average(model: torch.nn.Module, kept: collections.deque[torch.Tensor]) -> None:
    flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.distributed.all_reduce(flat)
    torch.nn.utils.vector_to_parameters(flat / RANKS, model.parameters())
    kept.append(flat)


def train(rank: int, rendezvous: str) -> None:
    torch.set_num_threads(1)
    noise = torch.randn(1, 256).expand(10**9, 256)
    loader = torch.utils.data.DataLoader(noise, batch_size=128, num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    kept: collections.deque[torch.Tensor] = collections.deque(maxlen=4 if "bounded" in sys.argv else None)
    for step, batch in zip(itertools.count(1), batches):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        if step % SYNC_EVERY == 0:
            average(model, kept)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.get_context("fork").Process(target=train, args=(1, f"{folder}/rendezvous")).start()
        train(0, f"{folder}/rendezvous")
