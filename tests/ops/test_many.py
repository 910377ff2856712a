"""`quantize_many`."""

import numpy as np
import pytest
from backends import host
from checks import Poisoned, assert_follows_formulas
from samples import FEW_FORMATS, FORMATS, sample

import lowprec as lp


@pytest.mark.parametrize("name", FORMATS)
def test_neighbours_do_not_affect_each_other(backend, name):
    sizes = [(128, 1), (0, 1), (128, 1e4), (96, 1e-4)]
    xs = [(sample((rows, 256), seed=rows) * size).astype("bfloat16") for rows, size in sizes]
    results = lp.quantize_many(map(backend.array, xs), name)
    for q, x in zip(results, xs, strict=True):
        assert_follows_formulas(q, x)


@pytest.mark.parametrize("name", FEW_FORMATS)
def test_both_directions_into_out(backend, name):
    xs = [sample(shape) for shape in [(37, 151), (131, 5), (0, 7)]]
    outputs, options = Poisoned(backend), {"both": True, "scale_layout": "gemm"}
    out = [outputs.like(pair) for pair in lp.quantize_many(xs, name, **options)]
    assert lp.quantize_many(map(backend.array, xs), name, **options, out=out) == out
    for pair, x in zip(out, xs, strict=True):
        for half in pair:
            assert_follows_formulas(half, x)
    outputs.assert_margins_untouched()


def test_a_mixture_of_formats_dtypes_and_shapes(any_backend):
    xs = [sample(), sample((45,), "float16"), sample((2, 5, 64), "bfloat16"), sample(seed=1)]
    names, amaxes = ["nvfp4", "int8", "mxfp4", "nvfp4"], [None, None, None, 3.0]
    results = lp.quantize_many(map(any_backend.array, xs), names, amax=amaxes)
    for q, x, name, amax in zip(results, xs, names, amaxes, strict=True):
        assert str(q.format) == name
        assert_follows_formulas(q, x, amax)


def test_more_tensors_than_one_launch_holds(backend):
    xs = [sample((3 + 2 * (index % 5), 151), seed=index) for index in range(300)]
    for q, x in zip(lp.quantize_many(map(backend.array, xs), "nvfp4"), xs, strict=True):
        assert_follows_formulas(q, x)


def test_each_tensor_may_have_its_own_delayed_scaling(backend):
    xs = [sample(seed=seed) for seed in range(3)]
    scalings = [lp.DelayedScaling(history=1) for _ in xs]
    lp.quantize_many(map(backend.array, xs), scalings)
    for scaling in scalings:
        scaling.update()
    for q, x, scaling in zip(
        lp.quantize_many(map(backend.array, xs), scalings), xs, scalings, strict=True
    ):
        assert host(scaling.amax_history).tolist() == [np.abs(x).max()]
        assert_follows_formulas(q, x)


def test_an_empty_list():
    assert lp.quantize_many([], "fp8") == []
    assert lp.quantize_many([], [], both=True, out=[]) == []
