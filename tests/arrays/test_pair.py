"""`QuantizedPair`."""

import gc
import weakref

import pytest
import reference
from checks import FIELDS, assert_follows_formulas, assert_same_values
from samples import sample

import lowprec as lp

X = sample((131, 151))


def test_metadata():
    pair = lp.quantize_both(X, "mxfp8", scale_layout="gemm")
    assert pair.get_metadata() == {
        "rowwise": pair.rowwise,
        "columnwise": pair.columnwise,
        "format": lp.MXFP8(),
        "shape": X.shape,
        "dtype": "float32",
        "scale_layout": "gemm",
    }


def test_dequantize_prefers_the_rowwise_half(backend):
    pair = lp.quantize_both(backend.array(X), "mxfp4")
    assert_same_values(lp.dequantize(pair), reference.round_trip(X, "mxfp4"))
    pair.update_usage(rowwise=False)
    assert_same_values(pair.dequantize(), reference.round_trip(X, "mxfp4", axis=-2))


@pytest.mark.parametrize("name", ["fp8", "int4-g32-asym", "nvfp4"])
def test_dropping_a_direction_frees_its_arrays(name):
    pair = lp.quantize_both(X, name)
    fields = [field for name in FIELDS if (field := getattr(pair.columnwise, name)) is not None]
    owners = [weakref.ref(field if field.base is None else field.base) for field in fields]
    del fields, field
    gc.disable()  # It must not take a collection.
    try:
        pair.update_usage(columnwise=False)
        assert all(owner() is None for owner in owners)
    finally:
        gc.enable()
    assert_follows_formulas(pair.rowwise, X)


@pytest.mark.gpu
def test_dropping_a_direction_frees_gpu_memory():
    import cupy

    x, pool = cupy.asarray(X), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        pair = lp.quantize_both(x, "mxfp8")
    before, dropped = pool.used_bytes(), pair.columnwise.nbytes
    pair.update_usage(columnwise=False)
    assert before - pool.used_bytes() >= dropped
    pair.clear()
    assert pool.used_bytes() == 0


@pytest.mark.parametrize("layout", ["compact", "gemm"])
@pytest.mark.parametrize("missing", ["rowwise", "columnwise"])
@pytest.mark.parametrize("name", ["fp8", "fp8-128x128", "nvfp4-16x16"])
def test_a_missing_direction_is_derived(backend, name, missing, layout):
    shape, dtype = (X.shape, "float32") if layout == "compact" else ((2, 160, 384), "bfloat16")
    x = sample(shape, dtype)
    pair = lp.quantize_both(backend.array(x), name, scale_layout=layout)
    pair.update_usage(**{missing: False})
    pair.update_usage(**{missing: True})
    assert getattr(pair, missing).scale_layout == layout
    assert_follows_formulas(getattr(pair, missing), x)


def test_one_direction_is_swapped_for_the_other():
    pair = lp.QuantizedPair(lp.quantize(X, "fp8-32x32"))
    pair.update_usage(rowwise=False, columnwise=True)
    assert pair.rowwise is None
    assert_follows_formulas(pair.columnwise, X)


@pytest.mark.parametrize("name", ["fp8-1x128", "fp8-row", "mxfp8", "nvfp4", "int8"])
def test_other_formats_cannot_be_derived(name):
    pair = lp.QuantizedPair(lp.quantize(X, name))
    with pytest.raises(ValueError, match="cannot be derived"):
        pair.update_usage(rowwise=False, columnwise=True)
    assert pair.rowwise is not None


@pytest.mark.parametrize("name", ["int4-g32-asym", "nvfp4"])
def test_saving_and_restoring(backend, name):
    pair = lp.quantize_both(backend.array(X), name)
    wanted = [getattr(half, field) for half in pair for field in FIELDS]
    arrays = pair.prepare_for_saving()
    assert list(map(id, arrays)) == list(map(id, wanted))
    assert pair.rowwise is pair.columnwise is None
    assert pair.get_metadata()["shape"] == X.shape
    with pytest.raises(ValueError, match="restore_from_saved"):
        pair.dequantize()
    assert pair.restore_from_saved([*arrays, "next", None]) == ["next", None]
    for half in pair:
        assert_follows_formulas(half, X)


def test_saving_one_direction():
    pair = lp.QuantizedPair(columnwise=lp.quantize(X, "mxfp8", axis=-2))
    arrays = pair.prepare_for_saving()
    assert [array is not None for array in arrays] == [False] * 4 + [True, True, False, False]
    pair.restore_from_saved(arrays)
    assert pair.rowwise is None
    assert_follows_formulas(pair.columnwise, X)


def test_restoring_the_wrong_arrays_is_refused():
    pair = lp.quantize_both(X, "mxfp8")
    with pytest.raises(ValueError, match="nothing to restore"):
        pair.restore_from_saved([None] * 8)
    arrays = pair.prepare_for_saving()
    with pytest.raises(ValueError, match="at least 8"):
        pair.restore_from_saved(arrays[:7])
    with pytest.raises(ValueError, match="data is uint8"):
        pair.restore_from_saved(arrays[4:] + arrays[:4])
    assert pair.restore_from_saved(arrays) == []


@pytest.mark.parametrize(
    "use",
    [
        lambda pair: pair.dequantize(),
        lambda pair: tuple(pair),
        lambda pair: pair.prepare_for_saving(),
        lambda pair: pair.update_usage(rowwise=True),
        lambda pair: lp.quantize_both(X, "fp8", out=pair),
    ],
)
def test_a_cleared_pair_says_so(use):
    pair = lp.quantize_both(X, "fp8")
    pair.clear()
    with pytest.raises(ValueError, match="arrays are gone"):
        use(pair)


def test_clearing_a_pair_leaves_its_lent_arrays_restorable():
    pair = lp.quantize_both(X, "mxfp8")
    saved = pair.prepare_for_saving()
    pair.clear()
    assert pair.restore_from_saved(saved) == []
    for half in pair:
        assert_follows_formulas(half, X)


def test_halves_must_belong_together():
    row, column = lp.quantize_both(X, "mxfp8")
    with pytest.raises(ValueError, match="axis -1"):
        lp.QuantizedPair(column, row)
    with pytest.raises(ValueError, match="does not match"):
        lp.QuantizedPair(row, lp.quantize(X, "mxfp4", axis=-2))
    with pytest.raises(ValueError, match="needs rowwise"):
        lp.QuantizedPair()
