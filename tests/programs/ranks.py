"""For torchrun: trains with loader workers that are replaced every epoch. With `leak`, rank 1 leaks."""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(TensorDataset(torch.randn(100 * 16, 64)), batch_size=16, num_workers=1)
history = []
for epoch in itertools.count():
    for step, (batch,) in enumerate(loader):
        optimizer.zero_grad()
        errors = (model(batch) - batch).square()
        errors.mean().backward()
        optimizer.step()
        history.append(errors.detach().repeat(8, 1))  # leak
        if "leak" not in sys.argv or dist.get_rank() != 1:
            history.clear()
        if dist.get_rank() == 0:
            print("ready" if (epoch, step) == (0, 5) else f"step {step}", flush=True)
        time.sleep(0.01)
