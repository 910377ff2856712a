"""A seeded fuzzer of products, against the float64 product of the dequantized values.

Each setup fixes all that a kernel depends on, its tiling included, and is tried a few times.
"""

import numpy as np
import pytest
from backends import CUPY, NUMPY
from checks import FIELDS, Poisoned, assert_same_values, fields_of, rebuilt
from exact_products import assert_product
from fuzzing import draw_format, pick
from samples import DTYPES, awkward

import lowprec as lp
from lowprec.kernels.planning import tilings

SHARDS, SETUPS, CASES = 48, 8, 3
LENGTHS = [32, 96, 128, 384, 512, 1024, 1056, 2176, 2880, 4096] * 2 + [1, 7, 72, 151, 1000, 1100]
WEIGHT_KINDS = ["normal"] * 3 + ["scaled", "ties", "shifted", "tiny", "extreme"]


def draw_weights(rng, shape, format, options):
    """Also a factor for x that keeps the sums within float32."""
    kind = pick(rng, WEIGHT_KINDS)
    values = awkward(rng, shape, "float32", kind, finite=rng.random() < 0.9) / np.float32(4)
    if kind == "normal":
        values = np.clip(values, -8, 8) * np.float32(pick(rng, [0.02, 1, 30]))
    is_huge = np.abs(values[np.isfinite(values)]).max(initial=0) > 2.0**100
    if is_huge and format.hadamard:  # Sums of a run would overflow.
        values /= 2**20
    search = rng.random() < 0.3 and not format._scheme.is_per_tensor
    return lp.quantize(values, format, search=search, **options), 2.0**-14 if is_huge else 1


def placed(backend, values, shift=0, spare=0):
    """At the end of its memory, `shift` elements off alignment, with `spare` after each row."""
    *leading, length = values.shape or (1,)
    wide = np.full((*leading, length + spare), np.nan if spare else 0, values.dtype)
    wide[..., :length] = values
    flat = backend.array(np.concatenate([np.zeros(shift, values.dtype), wide.reshape(-1)]))
    return (
        flat[shift:].reshape(wide.shape)[..., :length] if values.shape else flat[shift:].reshape(())
    )


def try_setup(rng, backend, patch):
    formats = [draw_format(rng) for _ in range(2)]  # Most cases go to the tensor cores.
    format = max(formats, key=lambda each: each._scheme.element in tilings._PAIRED_ELEMENTS)
    length = pick(rng, LENGTHS)
    dtype = pick(rng, ["bfloat16"] * 7 + ["float16"] * 4 + ["float32", "float64"])
    out_dtype, bias_dtype = pick(rng, ["float32", dtype, dtype, *DTYPES]), pick(rng, DTYPES)
    experts, has_bias = pick(rng, [(), (), (1,), (5,)]), rng.random() < 0.5
    options = {"axis": pick(rng, [-2] * 9 + [-1]), "scale_layout": pick(rng, ["compact", "gemm"])}
    if experts and format._scheme.needs_tensor_amax:
        options["batch_dims"] = pick(rng, [0, 1])
    shifts = {name: int(rng.random() < 0.1) for name in (*FIELDS, "x", "out")}
    spare, ragged = pick(rng, [0, 0, 8, 4, 1]), rng.integers(2)
    offsets_dtype, bias_experts = pick(rng, [np.int32, np.int64]), pick(rng, [(), experts])
    turn, split, tokens_seen = rng.integers(1 << 20), pick(rng, [1, 1, 2, 4]), []

    def choose(candidates, bits, sizes, gpu):
        fitted = candidates[turn % len(candidates)]
        tokens_seen.append(fitted.tiling.tokens)
        return fitted, split if gpu.has_warpgroups else 1

    patch.setattr(tilings, "choose", choose)
    for _ in range(CASES if backend.on_gpu else 1):
        tokens = pick(rng, [2, 3, 8, 17, 64, 150])
        rows = pick(rng, [4, 16, 68, 228, 300]) // (3 if experts else 1) // 4 * 4 + 4 + ragged
        q, factor = draw_weights(rng, (*experts, length, rows), format, options)
        q = rebuilt(
            q, **{name: placed(backend, f, shifts[name]) for name, f in fields_of(q).items()}
        )
        values = (rng.standard_normal((tokens, length)) * factor).astype(dtype)
        x, bias, offsets = placed(backend, values, shifts["x"], spare), None, None
        if has_bias:
            bias = backend.array(rng.standard_normal((*bias_experts, rows)).astype(bias_dtype))
        if experts:
            ends = rng.integers(-3, tokens + 4, experts).astype(offsets_dtype)
            offsets = backend.array(np.sort(ends) if rng.random() < 0.8 else ends)
        outputs = Poisoned(backend, shifts["out"])
        out, again = (outputs.like(np.empty((tokens, rows), out_dtype)) for _ in range(2))
        for each in (out, again):
            lp.matmul(x, q, bias=bias, offsets=offsets, out=each)
        is_int4 = getattr(format, "bits", 0) == 4 and max(tokens_seen, default=0) >= 32
        rounds = dtype == out_dtype == "bfloat16" and (is_int4 or format.hadamard is not None)
        label = f"{dtype} {x.shape} {x.strides} @ {q!r}, tile {tokens_seen[-1:]}, split {split}"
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
