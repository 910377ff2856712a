"""Random results, indices and shapes."""

import math

import numpy as np
from checks import assert_same_values
from samples import sample

import lowprec as lp

SIZES = [0, 1, 1, 2, 3, 16, 32, 37, 64, 128, 160]


def draw_result(rng, name, sizes=SIZES):
    """Of any rank, axis and layout; perhaps a stack, and perhaps transposed."""
    while math.prod(shape := tuple(rng.choice(sizes, rng.integers(1, 4)).tolist())) > 30000:
        pass
    is_square = "x" in name.partition("-")[2] and "1x" not in name
    axis = -int(rng.integers(1, min(len(shape), 2 if is_square else 3) + 1))
    options = {"axis": axis, "scale_layout": str(rng.choice(["compact", "gemm"]))}
    qs = [lp.quantize(sample(shape, seed=n) * 3**n, name, **options) for n in range(2)]
    q = qs[0]
    if rng.random() < 0.5 and not (is_square and len(shape) == 1):
        q = lp.stack(qs)
        assert_same_values(q.dequantize(), np.stack([each.dequantize() for each in qs]))
    if rng.random() < 0.3 and q.ndim > 1 and axis >= -2:
        assert_same_values(q.mT.dequantize(), q.dequantize().swapaxes(-1, -2))
        q = q.mT
    return q


def draw_key(rng, shape):
    def item(size):
        ends = [None, None, 0, 1, 16, 32, 128, -32, size, 999]
        if size and rng.random() < 0.25:
            return int(rng.integers(-size, size))
        if size and rng.random() < 0.15:
            count = 3 if size >= 3 else 1  # With no repeats, of which a GPU may write any.
            own = [(), (count,), (count,), (count, 1), (0, 1, 1)][rng.integers(5)]
            places = rng.permutation(size)[: math.prod(own)]
            return (places - size * rng.integers(2, size=len(places))).reshape(own)
        step = [2, -1, -3, *[None] * 12][rng.integers(15)]
        return slice(ends[rng.integers(len(ends))], ends[rng.integers(len(ends))], step)

    items = [item(size) for size in shape]
    if rng.random() < 0.2:
        items.insert(rng.integers(len(items) + 1), None)
    start, stop = sorted(rng.integers(0, len(items) + 1, 2))
    return (*items[:start], ..., *items[stop:]) if rng.random() < 0.6 else tuple(items[:stop])


def draw_shape(rng, shape):
    """The same values, with a factor moved between neighbours or an axis added or merged."""
    shape = list(shape)
    for _ in range(rng.integers(1, 3)):
        at, factor = int(rng.integers(len(shape))), int(rng.choice([1, 2, 4, 32]))
        if rng.random() < 0.5 and shape[at] % factor == 0:
            shape[at : at + 1] = rng.permutation([factor, shape[at] // factor]).tolist()
        else:
            shape[at : at + 2] = [math.prod(shape[at : at + 2])]
    return tuple(shape)
