"""`fused.gated` and `fused.rms_norm` give what `quantize` does for the tensor in between."""

import exact_fusions as exact
import ml_dtypes
import numpy as np
import pytest
from backends import host
from checks import Poisoned, assert_same_values
from exact_fusions import FORMULAS, assert_same, inputs
from samples import FORMATS, RAGGED, sample

import lowprec as lp
from lowprec import fused

DTYPES = ["float16", "bfloat16", "float32"]
LOSSLESS = "int8-g8-asym"  # The offset of a block of equal values is that value.


def check_both_functions(backend, format, shape=RAGGED, dtype="bfloat16", both=False, **options):
    gate, up, x, residual, weight = on_host = inputs(shape, dtype)
    quantize = lp.quantize_both if both else lp.quantize
    steps = exact.gated(gate, up), exact.rms_norm(x, weight), exact.rms_norm(x + residual, weight)
    wanted = [quantize(values, format, **options) for values in steps]
    gate, up, x, residual, weight = map(backend.array, on_host)
    options["both"] = both
    assert_same(fused.gated(gate, up, format, **options), wanted[0])
    assert_same(fused.rms_norm(x, weight, format, **options), wanted[1])
    result, summed = fused.rms_norm(x, weight, format, residual=residual, **options)
    assert_same(result, wanted[2])
    assert_same_values(summed, on_host[2] + on_host[3])
    assert backend.holds(summed)


@pytest.mark.parametrize("name", [*FORMATS, "nf4", "int3-g24", "nvfp4-had16", "int4-g32-had128"])
def test_every_kind_of_format(backend, name):
    check_both_functions(backend, name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["fp8-1x128", "fp8-row", "mxfp4"])
def test_rows_as_a_large_model_has_them(backend, large_walks, name, dtype):
    check_both_functions(backend, name, (5, 8192), dtype)


@pytest.mark.parametrize("shape", [(1,), (9, 1), (2, 20001), (0, 8), (8, 0), (2, 3, 48)], ids=str)
@pytest.mark.parametrize("name", ["fp8", "fp8-row"])
def test_any_row_length(backend, name, shape):
    check_both_functions(backend, name, shape)


@pytest.mark.parametrize(
    "options",
    [
        {"both": True, "scale_layout": "gemm"},
        {"axis": -2},
        {"axis": 0},
        {"batch_dims": 1},
        {"amax": 3.0},
        {"search": True},
        {"rounding": "stochastic", "seed": 5},
    ],
    ids=lambda options: "-".join(map(str, next(iter(options.items())))),
)
def test_the_options_of_quantize(backend, options):
    check_both_functions(backend, "nvfp4", (3, 35, 48), **options)


def test_every_framework(any_backend):
    check_both_functions(any_backend, "fp8-1x128")
    check_both_functions(any_backend, "nvfp4", (3, 35, 48), both=True, scale_layout="gemm")


def test_gate_and_up_as_the_halves_of_one_array(any_backend):
    gate, up, *_ = inputs((37, 256))
    joined = any_backend.array(np.concatenate([gate, up], -1))
    result = fused.gated(joined[:, :256], joined[:, 256:], "fp8-1x128")
    assert_same(result, lp.quantize(exact.gated(gate, up), "fp8-1x128"))


def test_each_array_has_its_own_strides(backend):
    gate, up, x, residual, weight = inputs()
    stepped = backend.array(weight.repeat(2).astype(np.float32))[::2]
    for turns in (True, False), (False, True):

        def laid_out(*arrays, turns=turns):
            pairs = zip(arrays, turns, strict=True)
            return [backend.array(a.T).T if turn else backend.array(a) for a, turn in pairs]

        result = fused.gated(*laid_out(gate, up), "mxfp8")
        assert_same(result, lp.quantize(exact.gated(gate, up), "mxfp8"))
        first, second = laid_out(x, residual)
        result = fused.rms_norm(first, stepped, "mxfp8")
        assert_same(result, lp.quantize(exact.rms_norm(x, weight), "mxfp8"))
        result, _ = fused.rms_norm(first, stepped, "mxfp8", residual=second)
        assert_same(result, lp.quantize(exact.rms_norm(x + residual, weight), "mxfp8"))


def assert_near(got, wanted, dtype, slack=0):
    """Within the last place of a 16-bit float, or the last few of float32."""
    got, wanted, limits = host(got).ravel(), host(wanted).ravel(), ml_dtypes.finfo(dtype)
    allowed = np.abs(wanted) * max(float(limits.eps), 2**-20) + slack
    allowed += max(float(limits.smallest_subnormal), 2**-126)
    is_finite = np.isfinite(wanted)
    assert np.isnan(got[~is_finite]).all()
    assert (np.abs(got - wanted)[is_finite] <= allowed[is_finite]).all()
    is_normal = is_finite & (np.abs(got) >= 2**-126)  # PyTorch may flush the others.
    assert dtype == "float32" or (got == wanted)[is_normal].mean() > 0.97


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", FORMULAS)
@np.errstate(all="ignore")
def test_every_gate_is_activated_as_in_pytorch(backend, activation, dtype):
    torch = pytest.importorskip("torch")
    gates = np.arange(1 << 16, dtype=np.uint16).view(dtype.replace("float32", "bfloat16"))
    gates = gates.astype(np.float32)
    gates = gates[~(np.abs(gates) > 1e12)]  # Beyond, PyTorch's vector and scalar code disagree.
    tensor, functions = torch.from_numpy(gates).to(getattr(torch, dtype)), torch.nn.functional
    if activation == "silu":
        wanted, cancelled = functions.silu(tensor), 0
    else:  # Where 1 + erf cancels, so do the digits that would hide the error of erf.
        wanted = functions.gelu(tensor, approximate="tanh" if "tanh" in activation else "none")
        cancelled = np.abs(gates) * 2**-21
    gate = gates.astype(dtype).repeat(8)
    gate, up = backend.array(gate), backend.array(np.ones_like(gate))
    result = fused.gated(gate, up, LOSSLESS, activation=activation)
    assert_near(result.offset, wanted.float(), dtype, cancelled)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_norm_is_that_of_pytorch(backend, dtype):
    torch = pytest.importorskip("torch")
    shapes = (40, 300), (40, 300), (300,)
    arrays = [sample(shape, dtype, seed).repeat(8, -1) for seed, shape in enumerate(shapes)]
    x, residual, weight = (
        torch.from_numpy(array.astype(np.float32)).to(getattr(torch, dtype)) for array in arrays
    )
    wanted = torch.nn.functional.rms_norm(x + residual, (2400,), weight, 0.25)
    arrays = list(map(backend.array, arrays))
    result, summed = fused.rms_norm(arrays[0], arrays[2], LOSSLESS, eps=0.25, residual=arrays[1])
    assert_near(result.offset, wanted[:, ::8].float(), dtype)
    assert_same_values(summed, x + residual)


@pytest.mark.parametrize("both", [False, True])
def test_a_nan_spoils_only_its_row_and_padding_spoils_nothing(backend, both):
    *_, x, _, weight = inputs()
    options = {"eps": 0, "both": both, "scale_layout": "gemm"}
    quantize = lp.quantize_both if both else lp.quantize
    for name, first in ("nvfp4", 1), ("mxfp8", np.nan):
        x[0, 0] = first
        result = fused.rms_norm(backend.array(x), backend.array(weight), name, **options)
        assert_same(result, quantize(exact.rms_norm(x, weight, 0), name, scale_layout="gemm"))
        assert np.isfinite(host(result.dequantize("float32"))[1:]).all()


def test_state_moves_on_as_it_does_in_quantize(backend):
    gate, up, *_ = inputs()
    arrays = list(map(backend.array, (gate, up)))
    ours, theirs = ((lp.DelayedScaling(), lp.RandomState(3)) for _ in range(2))
    for _ in range(2):
        result = fused.gated(*arrays, ours[0], rounding="stochastic", seed=ours[1])
        values = exact.gated(gate, up)
        assert_same(result, lp.quantize(values, theirs[0], rounding="stochastic", seed=theirs[1]))
        ours[0].update(), theirs[0].update()
    assert [repr(state.state_dict()) for state in ours] == [repr(s.state_dict()) for s in theirs]


def test_out_and_noop(backend):
    gate, up, *_ = inputs()
    wanted, outputs = lp.quantize_both(exact.gated(gate, up), "mxfp8"), Poisoned(backend)
    arrays, out = list(map(backend.array, (gate, up))), outputs.like(wanted)
    for noop in (True, backend.array(np.array(True))):
        assert fused.gated(*arrays, "mxfp8", both=True, out=out, noop=noop) is out
    outputs.assert_untouched()
    out.update_usage(rowwise=False)
    assert fused.gated(*arrays, "mxfp8", both=True, out=out) is out
    assert_same(out.columnwise, wanted.columnwise)
    outputs.assert_margins_untouched()


@pytest.mark.parametrize("into", [0, 1], ids=["x", "residual"])
@pytest.mark.parametrize("name", ["nvfp4", "fp8-128x128"])
def test_the_sum_can_replace_either_of_its_terms(backend, name, into):
    *_, x, residual, weight = inputs()
    wanted = lp.quantize(exact.rms_norm(x + residual, weight), name)
    terms = backend.array(x), backend.array(residual)
    out = Poisoned(backend).like(wanted), terms[into]
    returned = fused.rms_norm(terms[0], backend.array(weight), name, residual=terms[1], out=out)
    assert returned[0] is out[0] and returned[1] is out[1]
    assert_same(out[0], wanted)
    assert_same_values(out[1], x + residual)


X, WEIGHT = np.ones((4, 32), np.float32), np.ones(32, np.float32)
Q = lp.quantize(X, "fp8")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"up": X[:1]}, ValueError, r"up is float32 \(1, 32\); it must be float32 \(4, 32\)"),
        ({"up": X.astype("float16")}, ValueError, "up is float16"),
        ({"up": 2.0}, TypeError, "up is of type float"),
        ({"gate": X.astype("float64")}, TypeError, "gate is float64.*computes in float32"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"both": 1}, TypeError, "both is 1"),
        ({"both": True, "axis": 0}, TypeError, "both directions are always"),
        ({"both": True, "out": Q}, TypeError, "must be a QuantizedPair"),
        ({"layout": "gemm"}, TypeError, "layout is not an option.*scale_layout"),
        ({"noop": True}, ValueError, "noop needs out="),
    ],
)
def test_gated_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        fused.gated(**{"gate": X, "up": X, "format": "fp8"} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": WEIGHT[1:]}, ValueError, r"weight is float32 \(31,\).*\(32,\)"),
        ({"weight": WEIGHT.astype(int)}, ValueError, "weight is int"),
        ({"x": X[0, 0], "weight": WEIGHT[0]}, ValueError, "one or more dimensions"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"eps": float("nan")}, ValueError, "eps is nan"),
        ({"eps": None}, TypeError, "eps is None"),
        ({"residual": X[0]}, ValueError, r"residual is float32 \(32,\)"),
        ({"residual": X, "out": Q}, TypeError, "a QuantizedArray and an array"),
        ({"residual": X, "out": (Q, X.T)}, ValueError, r"the sum in out is float32 \(32, 4\)"),
        ({"residual": X, "out": (Q, X[::-1])}, ValueError, "out overlaps"),
        ({"weight": X[0], "residual": X, "out": (Q, X)}, ValueError, "out overlaps weight"),
        ({"residual": X, "out": (Q, X), "noop": True}, ValueError, "sum would be skipped"),
    ],
)
def test_rms_norm_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        fused.rms_norm(**{"x": X, "weight": WEIGHT, "format": "fp8"} | changes)
    assert (X == 1).all()
