"""A new sequence length in every step fills oneDNN's cache of primitives, whose bound is lifted here."""

import itertools
import os
import time

import torch  # type: ignore[import-not-found]

os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = "1000000"
torch.set_num_threads(1)
convolution = torch.nn.Conv1d(16, 32, 5, padding=2)
for step in itertools.count():
    # 4093 is prime, so no length comes again before then.
    features = convolution(torch.randn(4, 16, 256 + step * 1543 % 4093))
    features.square().mean().backward()
    time.sleep(0.015)
