"""Parts, transposes, reshapes and stacks of results dequantize as those of their values do."""

import copy
import itertools
import math

import numpy as np
import pytest
from backends import host
from checks import assert_same_fields, assert_same_values, fields_of, moved, rebuilt
from samples import FORMATS, sample

import lowprec as lp

NAMES = [*FORMATS, "int4-row-asym", "fp8-32x32"]
SIZES = [0, 1, 1, 2, 3, 16, 32, 37, 64, 128, 160]


def draw_result(rng, name):
    """Of any rank, axis and layout; perhaps a stack, and perhaps transposed."""
    while math.prod(shape := tuple(rng.choice(SIZES, rng.integers(1, 4)).tolist())) > 30000:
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
            return rng.integers(-size, size, [(), (3,), (2, 1), (0, 1, 1)][rng.integers(4)])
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


def check_derived(q, derive, is_copy=False):
    """It is right or refused, and if `out=` takes it, that changes exactly those values of q."""
    values = q.dequantize()
    try:
        part = derive(q)
    except ValueError as error:
        reasons = "good cut", "dequantize first", "cannot take shape", "last two axes"
        assert any(words in str(error) for words in reasons)
        return False
    assert (part.format, part.scale_layout) == (q.format, q.scale_layout)
    assert_same_values(rebuilt(part).dequantize(), derive(values), f"{q!r} to {part!r}")
    if part._is_writable:
        part.data[...] //= 2
        for name in fields_of(part).keys() - {"data"}:
            getattr(part, name)[...] //= 2
        if not is_copy:
            derive(values)[...] = part.dequantize()
        assert_same_values(q.dequantize(), values, f"{q!r} written through {part!r}")
    return True


@pytest.mark.parametrize("name", NAMES)
def test_parts_and_reshapes_are_right_or_refused(name):
    rng, indexed, reshaped = np.random.default_rng(0), 0, 0
    for _ in range(60):
        q = draw_result(rng, name)
        for _ in range(2):
            key, shape = draw_key(rng, q.shape), draw_shape(rng, q.shape)
            reshaped += check_derived(q, lambda a, shape=shape: a.reshape(shape))
            indexed += check_derived(q, lambda a, key=key: a[key], np.ndarray in map(type, key))
    assert min(indexed, reshaped) > 40


@pytest.mark.parametrize(
    ("name", "layout"), [("nvfp4", "gemm"), ("int4-g32-asym", "compact"), ("fp8", "compact")]
)
def test_every_framework_gives_the_same_fields(any_backend, name, layout, tmp_path):
    def derive(qs):
        q = lp.stack(qs)
        parts = [q, q[1], q[-1, 3], q[:, 2:9, 32:], q[:0], q.mT, q[0].T[32:], *q]
        return [*parts, q.reshape(-1, 64), q.mT.reshape(2, 2, 32, 10), q.reshape(2, 5, 128)]

    qs = [lp.quantize(sample((10, 64), seed=n), name, scale_layout=layout) for n in range(2)]
    results = derive([moved(q, any_backend) for q in qs])
    lp.save(tmp_path / "parts", {f"{n:02}": q for n, q in enumerate(results)})
    for q, loaded, wanted in zip(
        results, lp.load(tmp_path / "parts").values(), derive(qs), strict=True
    ):
        assert any_backend.holds(q.data)
        assert repr(q) == repr(loaded) == repr(wanted)
        assert_same_fields(q, wanted)
        assert_same_fields(loaded, wanted)
    assert_same_values(results[3].dequantize(), lp.stack(qs).dequantize()[:, 2:9, 32:])


@pytest.mark.parametrize("layout", ["compact", "gemm"])
@pytest.mark.parametrize("name", ["int4-g32-asym", "fp8-1x128", "fp8-128x128", "mxfp6"])
def test_a_part_has_the_bytes_of_quantizing_that_part(backend, name, layout):
    x = sample((2, 300, 260))
    for axis, key in itertools.product((-1, -2), [np.s_[1, 128:], np.s_[..., :128, 128:]]):
        options = {"axis": axis, "scale_layout": layout}
        q = lp.quantize(backend.array(x), name, **options)
        assert_same_fields(q[key], lp.quantize(x[key], name, **options))


def test_memory_is_shared_where_fields_stay_contiguous():
    q = lp.quantize(sample((3, 8, 64)), "nvfp4")
    for part in (q[1], q[1:], q[1, 2:4], q[1, 2, 16:], q.mT, q.reshape(-1, 16), q.reshape(-1)):
        for name in ("data", "scale", "global_scale"):
            assert np.shares_memory(getattr(part, name), getattr(q, name))


def test_a_transpose_is_kept_and_already_checked():
    q = lp.quantize(sample(), "int4")
    assert q.T is q.mT
    assert (q.T.shape, q.T.axis, q.T.T.axis) == (q.shape[::-1], -2, -1)
    assert q.T._placement == rebuilt(q.T)._placed()


@pytest.mark.parametrize(
    ("name", "derive", "error", "message"),
    [
        ("mxfp4", lambda q: q[:, 30:70], ValueError, "cuts a block.*nearest good cut is 32:64"),
        ("mxfp4", lambda q: q[:, :150], ValueError, "nearest good cut is 0:151"),
        ("mxfp4", lambda q: q[:, 40], ValueError, "drop axis 1.*nearest good cut is 32:64"),
        ("int4-row", lambda q: q[:, 3:8], ValueError, "cuts a byte.*4:8"),
        ("fp8-32x32", lambda q: q[:30], ValueError, "cuts a block.*0:32"),
        ("fp8-32x32", lambda q: q[3], ValueError, "square blocks.*0:32"),
        ("fp8", lambda q: q[0, 0], ValueError, "one value"),
        ("mxfp4", lambda q: q[:, ::2], ValueError, "a step on axis 1 cuts a block"),
        ("int4-row", lambda q: q[:, [0, 1]], ValueError, "an array on axis 1 cuts a byte"),
        ("fp8-32x32", lambda q: q[[0]], ValueError, "an array on axis 0 cuts a block"),
        ("fp8-32x32", lambda q: q[:, None], ValueError, "last two axes"),
        ("fp8-row", lambda q: q[[0], [1]], ValueError, "must stay a row"),
        ("fp8", lambda q: lp.stack([q, q])[:, 0, 0], ValueError, "different tensor-wide"),
        ("fp8", lambda q: q[::0], ValueError, "step 0"),
        ("fp8", lambda q: q[[0, 1], [0, 1, 2]], IndexError, "do not broadcast"),
        ("fp8", lambda q: q[:0][[0]], IndexError, "out of range"),
        ("fp8", lambda q: q[37], IndexError, "out of range"),
        ("fp8", lambda q: q[0, 0, 0], IndexError, "too many"),
        ("fp8", lambda q: q[..., ...], IndexError, "only one"),
        ("fp8", lambda q: q[1.0], TypeError, "float"),
        ("fp8", lambda q: q[True], TypeError, "bool"),
        ("fp8", lambda q: q[np.ones(37, bool)], TypeError, "For a mask"),
        ("fp8", lambda q: q[np.array([1.0])], TypeError, "float64"),
        ("fp8", lambda q: q[np.array(1) :], TypeError, "arange"),
        ("fp8", lambda q: q[0].T, ValueError, "for matrices"),
        ("fp8", lambda q: q[0].mT, ValueError, "two axes"),
        ("fp8", lambda q: q.T.reshape(151, 37, 1).mT, ValueError, "one of the last two"),
        ("fp8", lambda q: q.reshape(-1, -1), ValueError, "5587 values"),
        ("fp8", lambda q: q.reshape(-1, 2), ValueError, "5587 values"),
        ("fp8", lambda q: q.reshape(37.0, 151), TypeError, "integers"),
        ("mxfp4", lambda q: q.reshape(-1), ValueError, "multiples of 32"),
        ("mxfp4", lambda q: q.T.reshape(-1), ValueError, "along no axis"),
        ("fp8-row", lambda q: q.reshape(-1), ValueError, "must stay a row"),
        ("fp8", lambda q: lp.stack([q, q]).reshape(-1), ValueError, "different tensor-wide"),
        ("fp8", lambda q: lp.stack([q, q[1:]]), ValueError, r"qs\[1\] has shape"),
        ("fp8", lambda q: lp.stack([q, q.dequantize()]), TypeError, r"qs\[1\] is of type"),
        ("fp8", lambda q: lp.stack([]), ValueError, "empty"),
        ("fp8", lp.concatenate, TypeError, "list of results"),
        (
            "fp8-32x32",
            lambda q: lp.stack([lp.quantize(np.ones(8), q.format)]),
            ValueError,
            "square",
        ),
    ],
)
def test_refusals_give_the_reason(name, derive, error, message):
    with pytest.raises(error, match=message):
        derive(lp.quantize(sample(), name))


def test_a_part_is_written_in_place_or_refused(backend):
    x = backend.array(sample((4, 64)))
    q = lp.quantize(backend.array(np.zeros((4, 64), "float32")), "mxfp4")
    lp.quantize(x[:2], "mxfp4", out=q[:2])
    lp.quantize_many([x[2], x[3]], "mxfp4", out=list(q[2:]))
    assert_same_fields(q, lp.quantize(host(x), "mxfp4"))
    copied, sharing = q[:, :32], lp.quantize(x, "fp8")[:2]
    for part in (copied, copied.T, copied[0], sharing, q.with_scale_layout("gemm")[:2]):
        values, options = part.dequantize(), {"axis": part.axis, "scale_layout": part.scale_layout}
        with pytest.raises(ValueError, match="leave that result wrong"):
            lp.quantize(values, part.format, out=part, **options)
        with pytest.raises(ValueError, match="leave that result wrong"):
            lp.quantize_many([values], part.format, out=[part], **options)


@pytest.mark.parametrize(
    "take", [lambda q: q[:64], lambda q: q[:, :32], lambda q: q.reshape(128, 128)]
)
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "fp8", "int8-g32"])
def test_a_part_follows_its_source_wholly_or_not_at_all(name, take):
    x = sample((256, 64))
    q = lp.quantize(x, name, scale_layout="gemm")
    part = take(q)
    before = part.dequantize()
    lp.quantize(-100 * x, name, scale_layout="gemm", out=q)
    assert any(np.array_equal(part.dequantize(), y) for y in (before, take(q).dequantize()))


@pytest.mark.parametrize(
    "again", [copy.copy, lambda q: q.to("cpu"), lambda q: q.with_scale_layout("compact")]
)
def test_a_part_that_shares_a_scale_stays_unwritable(again):
    x = sample((4, 64))
    with pytest.raises(ValueError, match="out"):
        lp.quantize(x[:2], "nvfp4", out=again(lp.quantize(x, "nvfp4")[:2]))


def test_part_of_an_empty_result(any_backend):
    q = lp.quantize(any_backend.array(sample((4, 0, 64))), "mxfp4")
    assert q[1].dequantize().shape == (0, 64)
