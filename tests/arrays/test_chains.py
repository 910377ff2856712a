"""Random chains of array operations give what the same chain gives on the dequantized array.

A chain is drawn and checked in NumPy, step by step. Every other framework must then give its bytes.
"""

import collections
import zlib

import numpy as np
import pytest
from backends import CUPY, OTHERS
from checks import assert_same_fields, assert_same_values, fields_of, moved, rebuilt
from drawing import draw_key, draw_result, draw_shape
from samples import EVERY_RULE, sample

import lowprec as lp

NAMES = [*EVERY_RULE, "int4-tensor", "int8-row-had32", "nf4-row", "int5-g16-asym"]
SIZES = [1, 2, 3, 5, 16, 32, 37, 64, 128, 160]
REASONS = ("good cut", "dequantize first", "cannot take shape", "shares", "cuts a", "cut a")

# Each of these draws a function of a result and some arrays, the same for values, and the arrays.


def with_arrays(key):
    """The key's arrays, and a function that puts others in their places."""

    def rebuild(arrays):
        unused = iter(arrays)
        return tuple(next(unused) if isinstance(item, np.ndarray) else item for item in key)

    return rebuild, [item for item in key if isinstance(item, np.ndarray)]


def draw_common_key(rng, shape):
    """PyTorch orders the dimensions otherwise where arrays meet scalars, or `...` parts them."""
    while True:
        key = draw_key(rng, shape)
        ranks = [np.ndim(item) for item in key if isinstance(item, int | np.ndarray)]
        if not any(ranks) or (all(ranks) and (len(ranks) == 1 or not any(k is ... for k in key))):
            return key


def index(rng, q):
    key, arrays = with_arrays(draw_common_key(rng, q.shape))
    return lambda q, *own: q[key(own)], lambda values: values[key(arrays)], arrays


def reshape(rng, q):
    shape = draw_shape(rng, q.shape)
    return lambda q: q.reshape(shape), lambda values: values.reshape(shape), []


def transpose(rng, q):
    axes, pair = rng.permutation(q.ndim).tolist(), rng.integers(-q.ndim, q.ndim, 2).tolist()
    step = [lambda a: a.transpose(axes), lambda a: a.swapaxes(*pair)][rng.integers(2)]
    return step, step, []


def join(rng, q):
    axis, count = int(rng.integers(-q.ndim, q.ndim)), int(rng.choice([0, 16, 32, 128]))
    head = (*[slice(None)] * (axis % q.ndim), slice(count))
    return (
        lambda q: lp.concatenate([q[head], q.copy()], axis, check=False),
        lambda values: np.concatenate([values[head], values], axis),
        [],
    )


def put(q, key, x):
    """In place if that can be."""
    if type(q.data).__module__.startswith("jax") or not q._is_writable:
        return q.at[key].set(x)
    q[key] = x
    return q


def draw_write(rng, q):
    """A key, and values for it with their result, whose tensor-wide scales are the part's shape."""
    key = draw_common_key(rng, q.shape) if rng.random() < 0.8 else (int(rng.integers(len(q) or 1)),)
    part = q[key]
    shape = [1 if size and rng.random() < 0.1 else size for size in part.shape]
    x = sample(shape, seed=int(rng.integers(99))) * 5
    stored = np.moveaxis(np.broadcast_to(x, part.shape), part.axis, -1)
    rounded = lp.fake_quantize(stored, q.format, batch_dims=part._placed().stacked_dims)
    return key, x, np.moveaxis(rounded, -1, part.axis)


def assigned(values, key, part):
    values = values.copy()
    values[key] = part
    return values


def write_values(rng, q):
    plain, x, rounded = draw_write(rng, q)
    key, arrays = with_arrays(plain)
    return (
        lambda q, x, *own: put(q, key(own), x),
        lambda values: assigned(values, plain, rounded),
        [x, *arrays],
    )


def write_result(rng, q):
    """Other codes under the same scales, so that a tensor-wide one is no obstacle."""
    plain = draw_common_key(rng, q.shape)
    key, arrays = with_arrays(plain)
    other = rebuilt(q, data=q.data[::-1].copy() if q.ndim > 1 else q.data // 2)

    def step(q, data, *own):
        x = rebuilt(q, data=data)[key(own)]
        if q._header.scheme.tensor_wide_field and "Tracer" in type(data).__name__:
            return None  # Traced scales cannot be compared.
        return put(q, key(own), x)

    def on_values(values):
        return assigned(values, plain, other.dequantize()[plain])

    return step, on_values, [other.data, *arrays]


DRAWS = [index, index, reshape, transpose, join, write_values, write_values, write_result]


def draw_chain(rng, name, length, counts):
    """A first result, and steps that are right on it: each with its arrays and what it gives."""
    first = draw_result(rng, name, SIZES)
    q, steps = first.copy(), []
    while len(steps) < length and 0 < q.size < 100_000:
        draw, values, before = DRAWS[rng.integers(len(DRAWS))], q.dequantize(), fields_of(q)
        try:
            step, on_values, arrays = draw(rng, q)
            q = step(q, *arrays)
        except ValueError as error:
            assert any(words in str(error) for words in REASONS), error
            assert_same_fields(q, before, "after a refusal")
            continue
        except IndexError as error:
            assert "do not broadcast" in str(error)
            continue
        assert (q.format, q.scale_layout) == (first.format, first.scale_layout)
        assert_same_values(rebuilt(q).dequantize(), on_values(values), f"{draw.__name__} {q!r}")
        counts[draw] += q.size > 0
        steps.append((step, arrays, rebuilt(q).copy()))
    return first, steps


def seeded(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


@pytest.mark.parametrize("name", NAMES)
def test_chains_follow_the_dequantized_array(name):
    rng, counts = seeded(name), collections.Counter()
    for _ in range(20):
        draw_chain(rng, name, 6, counts)
    assert min(counts[draw] for draw in DRAWS) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "any_backend",
    [pytest.param(b, id=str(b), marks=[pytest.mark.gpu] * b.on_gpu) for b in (CUPY, *OTHERS)],
    indirect=True,
)
def test_every_framework_gives_the_same_chains(any_backend, name):
    rng, is_jax = seeded(name), any_backend.framework == "jax"
    for _ in range(1 if is_jax else 8):
        first, steps = draw_chain(rng, name, 4, collections.Counter())
        q = moved(first, any_backend)
        for step, arrays, wanted in steps:
            given = q, *map(any_backend.array, arrays)
            q = (is_jax and pytest.importorskip("jax").jit(step)(*given)) or step(*given)
            assert any_backend.holds(q.data) and repr(q) == repr(wanted)
            assert_same_fields(q, wanted, repr(wanted))
        assert_same_values(q.dequantize(), steps[-1][-1].dequantize())
