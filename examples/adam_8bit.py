"""Train with Adam's moments in 8 bits, beside plain Adam and a choice of format that diverges.

python examples/adam_8bit.py [--steps 500]
"""

import argparse
import time

import numpy as np

import lowprec as lp

INPUTS, HIDDEN, OUTPUTS, BATCH = 512, 512, 128, 128
RATE, BETAS, EPSILON = 1e-3, (0.9, 0.999), 1e-8
# Integers round the small second moments of a block to zero, and Adam then divides by those.
FORMATS = {
    "float32": None,
    "fp8": ("fp8-1x128", "fp8-e5m2-1x128"),
    "int8": ("int8", "int8"),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
steps = parser.parse_args().steps


class Adam:
    def __init__(self, weight, formats):
        self.weight, self.count, self.noise = weight, 0, lp.RandomState(0)
        self.moments = [
            lp.zeros(weight.shape, name, like=weight) if name else np.zeros_like(weight)
            for name in formats or (None, None)
        ]

    def step(self, gradient):
        self.count += 1
        unbiased = []
        for moment, beta, new in zip(self.moments, BETAS, (gradient, gradient**2), strict=True):
            values = beta * np.asarray(moment) + (1 - beta) * new
            if isinstance(moment, lp.QuantizedArray):
                # Rounding to the nearest would lose every change of a thousandth.
                options = {"rounding": "stochastic", "seed": self.noise, "out": moment}
                lp.quantize(values, moment.format, **options)
            else:
                moment[...] = values
            unbiased.append(values / (1 - beta**self.count))
        self.weight -= RATE * unbiased[0] / (np.sqrt(unbiased[1]) + EPSILON)


def train(formats):
    """A network learns another's outputs. As with words, some inputs are common and most rare."""
    rng, losses = np.random.default_rng(0), []
    shapes = (HIDDEN, INPUTS), (OUTPUTS, HIDDEN)
    first, second, *teacher = (rng.standard_normal(n, np.float32) / 8 for n in shapes * 2)
    optimizers = Adam(first, formats), Adam(second, formats)
    frequencies, seconds = np.minimum(4 / np.arange(1, INPUTS + 1), 0.5), 0.0
    for _ in range(steps):
        x = (rng.random((BATCH, INPUTS)) < frequencies).astype(np.float32)
        hidden = np.maximum(x @ first.T, 0)
        error = hidden @ second.T - np.maximum(x @ teacher[0].T, 0) @ teacher[1].T
        losses.append(np.mean(error**2))
        gradients = ((error @ second) * (hidden > 0)).T @ x, error.T @ hidden
        start = time.perf_counter()
        for optimizer, gradient in zip(optimizers, gradients, strict=True):
            optimizer.step(gradient / error.size)
        seconds += time.perf_counter() - start
    nbytes = sum(moment.nbytes for own in optimizers for moment in own.moments)
    return seconds / steps * 1e3, nbytes / 1e6, np.mean(losses[-20:])


for name, formats in FORMATS.items():
    with np.errstate(all="ignore"):
        milliseconds, megabytes, loss = train(formats)
    print(f"{name:14} {milliseconds:7.2f} ms {megabytes:7.2f} MB  loss {loss:.4g}")
