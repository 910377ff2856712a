"""A seeded fuzzer of a dense x by packed weights, against the float64 product of their values.

Each setup fixes all that a kernel depends on, its tiling included, and is tried a few times.
"""

import numpy as np
import pytest
from backends import CUPY, NUMPY
from checks import FIELDS, Poisoned, assert_same_values
from exact_products import assert_product
from fuzzing import BROADCASTS, draw_ends, draw_format, pick, placed, placed_fields
from samples import DTYPES, awkward

import lowprec as lp
from lowprec.core.elements import E2M1, E4M3, E5M2, IntElement
from lowprec.kernels.planning import products

SHARDS, SETUPS, CASES = 48, 8, 3
LENGTHS = [32, 96, 128, 384, 512, 1024, 1056, 2176, 2880, 4096] * 2 + [1, 7, 72, 151, 1000, 1100]
USUAL_ELEMENTS = IntElement(4), IntElement(8), E2M1, E4M3, E5M2
PERSISTENT_FORMATS = ["int4", "int4-g16-bf16", "int4-row", "nf4", "mxfp4", "mxfp4-e3m0", "nvfp4"]
PERSISTENT_FORMATS += ["int4-tensor", "int4-g96", "nvfp4-16x16"]
PERSISTENT_FORMATS += ["int8-g96", "fp8", "fp8-128x128", "mxfp8", "mxint8"]
WEIGHT_KINDS = ["normal"] * 3 + ["scaled", "ties", "shifted", "tiny", "extreme"]


def draw_weights(rng, shape, dtype, format, options):
    """Also a factor for x that keeps the sums within float32."""
    kind = pick(rng, WEIGHT_KINDS)
    dtype = "float32" if dtype == "float64" else dtype
    values = awkward(rng, shape, dtype, kind, finite=rng.random() < 0.9).astype("float32") / 4
    if kind == "normal":
        values = np.clip(values, -8, 8) * np.float32(pick(rng, [0.02, 1, 30]))
    is_huge = np.abs(values[np.isfinite(values)]).max(initial=0) > 2.0**100
    if is_huge and format.hadamard:  # Sums of a run would overflow.
        values /= 2**20
    search = rng.random() < 0.3 and not format._scheme.is_per_tensor
    return lp.quantize(
        values.astype(dtype), format, search=search, **options
    ), 2.0**-14 if is_huge else 1


def try_setup(rng, backend, patch):
    format, length = draw_format(rng), pick(rng, LENGTHS)
    dtype = pick(rng, ["bfloat16"] * 7 + ["float16"] * 4 + ["float32"] * 3 + ["float64"])
    out_dtype, bias_dtype = pick(rng, ["float32", dtype, dtype, dtype, *DTYPES]), pick(rng, DTYPES)
    experts, has_bias = pick(rng, [(), (), (), (1,), (5,)]), rng.random() < 0.5
    x_leading, leading = ((), experts) if experts else pick(rng, BROADCASTS)
    options = {"axis": pick(rng, [-2, -2, -1]), "scale_layout": pick(rng, ["compact", "gemm"])}
    if leading and format._scheme.needs_tensor_amax:
        options["batch_dims"] = pick(rng, [0, 1])
    shifts = {name: int(rng.random() < 0.1) for name in (*FIELDS, "x", "out")}
    spare, ragged = pick(rng, [0, 0, 8, 4, 1]), rng.integers(2)
    offsets_dtype, bias_experts = pick(rng, [np.int32, np.int64]), pick(rng, [(), experts])
    turn, split, chosen = rng.integers(1 << 20), pick(rng, [1, 1, 2, 4]), []
    weights_dtype, row_unit, persistent = pick(rng, ["float32", dtype]), pick(rng, [4, 32]), []
    if is_persistent := rng.random() < 0.33:  # It takes only the usual cases.
        format = lp.Format.parse(pick(rng, PERSISTENT_FORMATS))
        options["axis"] = pick(rng, [-2, -1]) if format._scheme.element.bits == 4 else -2
        if options["axis"] == -1:
            row_unit, ragged = 32, 0
        dtype = out_dtype = weights_dtype = pick(rng, ["bfloat16", "float16"])
        length, spare = pick(rng, [32, 96, 200, 512, 1056]), pick(rng, [0, 8])
        shifts |= {"data": 0, "x": 0}
        if not format._scheme.needs_tensor_amax:
            options.pop("batch_dims", None)

    def choose(candidates, bits, sizes, gpu):
        chosen[:] = [candidates[turn % len(candidates)]]
        return chosen[0], split if gpu.has_warpgroups else 1

    def choose_persistent(candidates, sizes, gpu):
        persistent[:] = [candidates[turn % len(candidates)]]
        return persistent[0]

    patch.setattr(products.tilings, "choose", choose)
    patch.setattr(products.persistent, "choose", choose_persistent)
    patch.setattr(products, "FEWEST_PERSISTENT", 0 if is_persistent else 1 << 30)
    for _ in range(CASES if backend.on_gpu else 1):
        tokens = pick(rng, [2, 3, 8, 17, 64, 150])
        rows = pick(rng, [4, 16, 68, 228, 300]) // (3 if leading else 1)
        rows = rows // row_unit * row_unit + row_unit + ragged
        q, factor = draw_weights(rng, (*leading, length, rows), weights_dtype, format, options)
        q = placed_fields(backend, q, shifts)
        values = (rng.standard_normal((*x_leading, tokens, length)) * factor).astype(dtype)
        x, bias, offsets = placed(backend, values, shifts["x"], spare), None, None
        if has_bias:
            bias = backend.array(rng.standard_normal((*bias_experts, rows)).astype(bias_dtype))
        if experts:
            offsets = backend.array(draw_ends(rng, experts, tokens).astype(offsets_dtype))
        outputs = Poisoned(backend, shifts["out"])
        shape = (*(() if experts else np.broadcast_shapes(x_leading, leading)), tokens, rows)
        out, again = (outputs.like(np.empty(shape, out_dtype)) for _ in range(2))
        for each in (out, again):
            lp.matmul(x, q, bias=bias, offsets=offsets, out=each)
        # Only a 16-bit product of its own dtype may, and with few tokens not by the usual formats.
        rounds = dtype == out_dtype and dtype in ("bfloat16", "float16")
        if format.hadamard is None and format._scheme.element in USUAL_ELEMENTS:
            rounds &= bool(persistent) or any(own.arithmetic.scales_weights for own in chosen)
        label = f"{dtype} {x.shape} {x.strides} @ {q!r}, {[own[0] for own in chosen]} by {split}"
        label += f", or {[own[1] for own in persistent]}"
        assert_product(out, x, q, bias, offsets, rounds, label)
        assert_same_values(again, out, label)
        outputs.assert_margins_untouched()


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
def test_gpu(shard, kernel_patch, as_ptx):
    older = {5: "compute_80", 6: "compute_89", 7: "compute_75", 11: "compute_90"}.get(shard % 12)
    if older:
        as_ptx(older)
    for setup in range(SETUPS):
        try_setup(np.random.default_rng([shard, setup]), CUPY, kernel_patch)


@pytest.mark.parametrize("shard", range(SHARDS // 4))
def test_cpu(shard, kernel_patch):
    for setup in range(SETUPS):
        try_setup(np.random.default_rng([shard, setup]), NUMPY, kernel_patch)
