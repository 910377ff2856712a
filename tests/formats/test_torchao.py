"""MX against torchao, on values clear of the corners where it departs from the formulas."""

import numpy as np
import pytest
from backends import Backend, host
from checks import assert_same_bits
from samples import sample

import lowprec as lp

torch = pytest.importorskip("torch")
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize(
    ("name", "element"),
    [
        ("mxfp8", torch.float8_e4m3fn),
        ("mxfp8-e5m2", torch.float8_e5m2),
        ("mxfp6", "fp6_e2m3"),
        ("mxfp6-e3m2", "fp6_e3m2"),
        ("mxfp4", torch.float4_e2m1fn_x2),
    ],
    ids=str,
)
def test_mx_matches_torchao(name, element, rule):
    x = sample((64, 256), "bfloat16", seed=3)
    theirs = mx.MXTensor.to_mx(
        Backend("torch", on_gpu=False).array(x), element, 32, mx.ScaleCalculationMode(rule)
    )
    ours = lp.quantize(x, f"{name}-{rule}")
    assert_same_bits(ours.scale, host(theirs.scale.view(torch.uint8)).reshape(64, 8))
    assert_same_bits(ours.dequantize(np.float32), theirs.dequantize(torch.float32))
    if not name.startswith("mxfp6"):  # torchao keeps six-bit codes one to a byte.
        assert_same_bits(ours.data, theirs.qdata.view(torch.uint8))
