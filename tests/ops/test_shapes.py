"""Shapes, strides and addresses that other quantizers have got wrong."""

import importlib
import tracemalloc

import numpy as np
import pytest
import reference
from backends import host
from checks import (
    Poisoned,
    assert_follows_formulas,
    assert_round_trip_follows_formulas,
    assert_same_values,
    fields_of,
)
from samples import FEW_FORMATS, FORMATS, sample

import lowprec as lp

VIEWS = {
    "stepped": lambda xp, x: x[::2, ::3],
    "transposed": lambda xp, x: x.T,
    "reversed": lambda xp, x: x[::-1, ::-1],
    "broadcast rows": lambda xp, x: xp.broadcast_to(x[:1], x.shape),
    "broadcast columns": lambda xp, x: xp.broadcast_to(x[:, :1], x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", FEW_FORMATS)
def test_a_view_gives_the_bytes_of_a_copy(backend, name, view):
    x = sample((73, 151))
    strided = VIEWS[view](importlib.import_module(backend.framework), backend.array(x))
    for axis in (-1, -2):
        assert_follows_formulas(lp.quantize(strided, name, axis=axis), VIEWS[view](np, x))


def test_host_arrays_that_are_read_only_swapped_or_unaligned():
    x = sample()
    read_only = np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    for array in (read_only, unaligned, x.astype(">f4")):
        assert_round_trip_follows_formulas(lp.quantize(array, "nvfp4"), x)


@pytest.mark.parametrize("name", FORMATS)
def test_a_partial_block_ignores_what_follows_it(backend, name):
    x = sample((41, 161))
    x[37:], x[:, 151:] = 1e30, 1e30
    for axis in (-1, -2):
        q = lp.quantize(backend.array(x)[:37, :151], name, axis=axis)
        assert_follows_formulas(q, x[:37, :151])


@pytest.mark.parametrize(("width", "shift"), [(46, 0), (128, 1)])
@pytest.mark.parametrize("name", FEW_FORMATS)
def test_misaligned_input_and_out(backend, name, width, shift):
    flat = sample((9 * width + shift,), "bfloat16")
    x, on_device = (array[shift:].reshape(9, width) for array in (flat, backend.array(flat)))
    outputs = Poisoned(backend, shift=1)
    q = lp.quantize(on_device, name, out=outputs.like(lp.quantize(x, name)))
    assert_follows_formulas(q, x)
    assert_same_values(q.dequantize(out=outputs.like(x)), reference.round_trip(x, name))
    outputs.assert_margins_untouched()


@pytest.mark.parametrize("shape", [(0,), (0, 151), (37, 0), (0, 0), (0, 3, 5), (3, 0, 5)], ids=str)
@pytest.mark.parametrize("name", ["int4-row-asym", "fp8", "fp8-128x128", "mxfp6", "nvfp4"])
def test_empty(backend, name, shape):
    x = np.zeros(shape, np.float32)
    results = [lp.quantize(backend.array(x), name)]
    if len(shape) > 1:
        results += lp.quantize_both(backend.array(x), name, scale_layout="gemm")
    for q in results:
        assert_round_trip_follows_formulas(q, x)
    assert lp.fake_quantize(backend.array(x), name).shape == shape


@pytest.mark.parametrize("shape", [(1,), (151,), (1, 1), (151, 1), (2, 3, 5, 35)], ids=str)
@pytest.mark.parametrize("name", ["int4-g32-asym", "nvfp4-16x16"])
def test_one_element_to_four_dimensions(backend, name, shape):
    x = sample(shape)
    assert_round_trip_follows_formulas(lp.quantize(backend.array(x), name), x)


@pytest.mark.parametrize("shape", [(262141, 128), (128, 262141)], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_no_grid_dimension_overflows(backend, shape, axis):
    if not backend.on_gpu and axis == -2:
        pytest.skip("the CPU has no grid; the rowwise cases cover its chunks")
    tile = sample((1024, 128) if shape[1] == 128 else (128, 1024), "bfloat16")

    def tiled(array, like):
        repeats = [-(-wanted // size) for wanted, size in zip(like, array.shape, strict=True)]
        return np.tile(array, repeats)[: like[0], : like[1]]

    q = lp.quantize(backend.array(tiled(tile, shape)), "mxfp8-floor", axis=axis)
    whole = tuple(slice(size // 32 * 32) for size in shape)  # The last block differs from a tile's.
    wanted = tiled(reference.round_trip(tile, "mxfp8-floor", axis), shape)
    y = host(q.dequantize())
    assert np.array_equal(y[whole].view(np.uint16), wanted[whole].view(np.uint16))
    tail = tuple(slice(size // 1024 * 1024, None) for size in shape)
    assert_same_values(y[tail], reference.round_trip(tiled(tile, shape)[tail], "mxfp8-floor", axis))


@pytest.mark.parametrize(("name", "axis"), [("nvfp4", -1), ("int8-row", -2), ("fp8-128x128", -1)])
def test_the_cpu_needs_little_memory_beyond_input_and_output(name, axis):
    x = np.tile(sample((64, 4096), "bfloat16"), (64, 1))
    tracemalloc.start()
    try:
        q = lp.quantize(x, name, axis=axis)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - sum(field.nbytes for field in fields_of(q).values()) < 32 << 20
