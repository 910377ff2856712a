"""Parts, transposes, reshapes and stacks of results dequantize as those of their values do."""

import copy
import itertools

import numpy as np
import pytest
from backends import host
from checks import assert_same_fields, assert_same_values, fields_of, moved, peak_bytes, rebuilt
from drawing import draw_key, draw_result, draw_shape
from samples import FORMATS, sample

import lowprec as lp

NAMES = [*FORMATS, "int4-row-asym", "fp8-32x32"]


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
        ("fp8", lp.concatenate, TypeError, "list of quantized arrays"),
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
        with pytest.raises(ValueError, match="leave that array wrong"):
            lp.quantize(values, part.format, out=part, **options)
        with pytest.raises(ValueError, match="leave that array wrong"):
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


def dense(backend, q):
    return backend.array(q.to("numpy").dequantize())


@pytest.mark.parametrize(("name", "layout"), [("int4-g32-zp-bf16", "compact"), ("nvfp4", "gemm")])
def test_arrays_index_as_in_their_framework(any_backend, name, layout):
    q = lp.quantize(sample((3, 4, 5, 6, 64)), name, scale_layout=layout, batch_dims=2)
    q, (i, j, one) = moved(q, any_backend), map(any_backend.array, ([2, -1, 0], [[1], [0]], 1))
    values = dense(any_backend, q)
    keys = [np.s_[:, 0, :, i], np.s_[:, one, :, i], np.s_[:, i, 0, j], np.s_[:, i, None, j]]
    for key in [*keys, np.s_[:, :, i, ..., j, :], np.s_[..., np.array([5, 5]), 32:]]:
        assert_same_values(q[key].dequantize(), values[key], str(key))
    assert_same_values(q[[2, 0]].dequantize(), host(values)[[2, 0]])
    assert q[[]].shape == (0, 4, 5, 6, 64)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int32"])
def test_ids_may_be_any_integers_that_are_no_mask(any_backend, dtype):
    q = moved(lp.quantize(sample((300, 64)), "mxfp4", scale_layout="gemm"), any_backend)
    ids = np.array([127, 3, -100 if dtype[0] == "i" else 200], dtype)
    if (any_backend.framework, dtype) == ("torch", "uint8"):
        with pytest.raises(TypeError, match="For a mask"):
            q[any_backend.array(ids)]
    else:
        assert_same_values(q[any_backend.array(ids)].dequantize(), host(dense(any_backend, q))[ids])


@pytest.mark.parametrize("name", ["fp8-row", "mxfp4", "fp8-1x128"])
def test_an_index_out_of_range_behaves_as_in_its_framework(any_backend, name):
    """It also stays out of the padding of the GEMM layout."""
    if any_backend.framework == "torch" and any_backend.on_gpu:
        pytest.skip("PyTorch's assertion on the device ends the process's use of it")
    q = moved(lp.quantize(sample((5, 256)), name, scale_layout="gemm"), any_backend)
    x, before = lp.fake_quantize(sample((3, 256), seed=1), name), fields_of(q)
    for places in ([1, 5, 7], [-6, 0, 131]):
        ids, values = any_backend.array(places), dense(any_backend, q)
        new = lp.quantize(any_backend.array(x), name)
        if any_backend.framework in ("numpy", "torch"):
            with pytest.raises(IndexError):
                q[ids]
            with pytest.raises(IndexError):
                q[ids] = new
            assert_same_fields(q, before)
            continue
        assert_same_values(q[ids].dequantize(), values[ids])
        if any_backend.framework == "jax":
            values = values.at[ids].set(new.dequantize())
        else:
            values[ids] = new.dequantize()
        written = q.at[ids].set(new)
        assert_same_values(written.dequantize(), values)
        assert_same_fields(written, written.with_scale_layout("compact").with_scale_layout("gemm"))


@pytest.mark.parametrize("layout", ["compact", "gemm"])
def test_a_gather_and_a_write_take_memory_only_for_their_part(layout):
    table = lp.zeros((100_000, 256), "mxfp4", like=sample(), scale_layout=layout)
    ids, x = np.array([7, 99_999]), sample((2, 256))

    def use():
        table[ids] = x
        assert_same_values(table[ids].dequantize(), lp.fake_quantize(x, "mxfp4"))

    # The table that settles repeated ids is allocated, but only touched at those.
    assert peak_bytes(use) < 4 * len(table) + 50_000 < table.scale.nbytes


def test_transposes_share_memory_unless_storage_must_move():
    q = lp.quantize(sample((2, 3, 64)), "nvfp4", batch_dims=1)
    assert np.shares_memory(q.transpose(2, 0, 1).data, q.data) and q.transpose(2, 0, 1).axis == -3
    assert q.transpose().shape == q.transpose(None).shape == q.swapaxes(0, -1).shape == (64, 3, 2)
    assert q.transpose((1, 0, 2)).global_scale.shape == (3, 2)
    with pytest.raises(ValueError, match="each axis"):
        q.transpose(0, 0, 1)
    with pytest.raises(ValueError, match="out of range"):
        q.swapaxes(0, 3)
    with pytest.raises(ValueError, match="last two axes"):
        lp.quantize(sample((2, 32, 64)), "fp8-32x32").swapaxes(0, 1)
