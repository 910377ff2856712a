"""More than 2**31 elements, where 32-bit indexing wraps."""

import importlib
import os

import numpy as np
import pytest
import reference
from backends import host, overwrite
from checks import assert_same_bits, assert_same_values
from samples import sample

import lowprec as lp

pytestmark = pytest.mark.huge

COLUMNS, TAIL_ROWS = 2048, 32
ROWS = 2**31 // COLUMNS + TAIL_ROWS  # 2**31 + 65536 elements.


def test_the_tail_equals_that_slice_quantized_alone(backend):
    """One test, so that parallel workers do not each hold gigabytes."""
    if not backend.on_gpu and os.environ.get("LOWPREC_HUGE") != "1":
        pytest.skip("it takes minutes on the CPU; set LOWPREC_HUGE=1")
    xp = importlib.import_module(backend.framework)
    x = xp.zeros((ROWS, COLUMNS), np.uint16).view("bfloat16")
    tail = sample((TAIL_ROWS, COLUMNS), "bfloat16")
    overwrite(x[-TAIL_ROWS:], tail)
    assert host(lp.amax(x)) == np.abs(tail).max()

    def check_values(y, name, axis):
        label = f"{name} along {axis}"
        assert_same_values(y[-TAIL_ROWS:], reference.round_trip(tail, name, axis), label)
        assert not host(y[:TAIL_ROWS]).any(), label

    def check(q):
        wanted = reference.quantize(tail, q.format, q.axis)
        for name in ("data", "scale"):
            field, label = getattr(q, name), f"{name} of {q!r}"
            if q.axis == -1:
                assert_same_bits(field[-TAIL_ROWS:] if field.ndim else field, wanted[name], label)
                continue
            for row in (0, COLUMNS // 2, COLUMNS - 1):
                assert_same_bits(field[row, -wanted[name].shape[1] :], wanted[name][row], label)
        check_values(q.dequantize(), q.format, q.axis)

    for name, axis in [("int8", -1), ("fp8", -1), ("nvfp4", -1), ("mxfp8", -2)]:
        check(lp.quantize(x, name, axis=axis))
    for half in lp.quantize_both(x, "mxfp4"):
        check(half)
    check_values(lp.fake_quantize(x, "mxfp8"), "mxfp8", -1)

    one_row = lp.quantize(x.reshape(-1), "mxfp8").dequantize()
    check_values(one_row.reshape(x.shape), "mxfp8", -1)
    if backend.on_gpu:
        del x, one_row, half
        xp.get_default_memory_pool().free_all_blocks()
