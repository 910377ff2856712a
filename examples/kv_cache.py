"""Decode with a key-value cache in FP8 and in 4 bits, beside a dense one.

python examples/kv_cache.py [--prompt 8192] [--steps 32]
"""

import argparse
import statistics
import time

import torch

import lowprec as lp

BATCH, HEADS, QUERIES, WIDTH = 2, 8, 4, 128  # Each head of the cache serves four queries.
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--prompt", type=int, default=8192)
parser.add_argument("--steps", type=int, default=32)
arguments = parser.parse_args()
prompt, length = arguments.prompt, arguments.prompt + arguments.steps
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

torch.manual_seed(0)  # These stand for a model's projections.
keys, values = torch.randn(2, BATCH, HEADS, length, WIDTH, device=device, dtype=dtype)
queries = torch.randn(arguments.steps, BATCH, HEADS, QUERIES, WIDTH, device=device, dtype=dtype)


def step(key_cache, value_cache, t):
    """Store token t and attend to all so far. It is the same for dense and packed caches."""
    key_cache[:, :, t] = keys[:, :, t]
    value_cache[:, :, t] = values[:, :, t]
    scores = (queries[t - prompt] * WIDTH**-0.5) @ key_cache[:, :, : t + 1].mT
    return scores.softmax(-1) @ value_cache[:, :, : t + 1]


def decode(caches):
    for cache, source in zip(caches, (keys, values), strict=True):
        cache[:, :, :prompt] = source[:, :, :prompt]
    outputs, seconds = [], []
    for t in range(prompt, length):
        start = time.perf_counter()
        outputs.append(step(*caches, t).float().cpu())
        seconds.append(time.perf_counter() - start)
    return torch.stack(outputs), statistics.median(seconds) * 1e3


exact = None
for name in (None, "fp8-row", "int4-g32-fp16"):
    caches = [
        lp.zeros(keys.shape, name, like=keys) if name else torch.zeros_like(keys) for _ in range(2)
    ]
    outputs, milliseconds = decode(caches)
    exact = outputs if exact is None else exact
    error, megabytes = (outputs - exact).norm() / exact.norm(), 2 * caches[0].nbytes / 1e6
    print(f"{name or 'dense':14} {milliseconds:7.2f} ms {megabytes:7.1f} MB  error {error:.3f}")
