"""The fuzzer's formats through the two kernels that only GPTQ and rotated products launch."""

from dataclasses import replace

import numpy as np
import pytest
from backends import CUPY, NUMPY, host
from checks import assert_same_values, rounded_with_feedback
from fuzzing import VIEWS, Input, draw_format, pick, vary_kernels
from samples import DTYPES, VALUE_KINDS, awkward

import lowprec as lp

SHARDS, SETUPS = 16, 4
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("shard", range(SHARDS))]


def test_rounding_with_feedback(shard, request):
    vary_kernels(request, shard)
    for setup in range(SETUPS):
        rng = np.random.default_rng([shard, setup])
        shape = pick(rng, [1, 31, 70, 129]), pick(rng, [1, 40, 131, 520])
        kind = pick(rng, ["normal", "scaled", "ties", "shifted", "tiny"])
        w = awkward(rng, shape, "float32", kind, finite=rng.random() < 0.8)
        q = lp.quantize(w, replace(draw_format(rng), hadamard=None))
        columns = rng.permutation(shape[1])[: rng.integers(1, 129)]
        outcomes = (rounded_with_feedback(backend, w, q, columns) for backend in (CUPY, NUMPY))
        for got, wanted in zip(*outcomes, strict=True):
            np.testing.assert_array_equal(host(got), wanted, f"{q!r}, {kind}")


def test_the_amax_of_rotated_values(shard, request):
    vary_kernels(request, shard)
    for setup in range(SETUPS):
        rng = np.random.default_rng([shard, setup])
        shape, view = (pick(rng, [2, 35, 130]), int(rng.integers(1, 700))), pick(rng, VIEWS)
        stored_shape, dtype = Input.stored_shape(shape, view), pick(rng, DTYPES)
        stored = awkward(rng, stored_shape, dtype, pick(rng, VALUE_KINDS), rng.random() < 0.9)
        x, run = Input(stored, shape, view), pick(rng, [16, 32, 64, 128])
        got, wanted = (lp.amax(x.on(backend), hadamard=run) for backend in (CUPY, NUMPY))
        assert_same_values(got, wanted, f"{dtype} {shape}, {view}, had{run}")
