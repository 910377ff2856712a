"""Formats and inputs that tests share. Sharing them also keeps the number of kernels down."""

import ml_dtypes
import numpy as np

DTYPES = ["float16", "bfloat16", "float32", "float64"]
RAGGED = (37, 151)  # No block size divides either, and rows are misaligned.

FEW_FORMATS = ["int4-g32-asym", "fp8-1x128", "mxfp6", "nvfp4"]
GEMM_FORMATS = ["fp8-1x128", "fp8-128x128", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "nvfp4-16x16"]
# One of each kind of element, block and scale.
FORMATS = ["int8", "int4-g32-asym", "fp8", "fp8-row", *GEMM_FORMATS]
EVERY_RULE = [
    *FORMATS,
    *("int4", "int8-g8-asym", "int8-row", "int4-row-asym", "int8-g24", "int4-g96-asym-zp"),
    *("int8-zp", "int4-deepspeed", "int8-asym-deepspeed", "int8-integer", "int4-g16-integer"),
    *("int8-fp16", "int4-bf16", "int4-asym-fp16", "int4-g32-zp-bf16", "int8-g64-zp-fp16"),
    *("fp8-e5m2", "fp8-pow2", "fp8-e5m2-row-eps0.5", "fp8-1x8", "fp8-1x40-pow2"),
    *("fp8-32x32-eps1e-12", "fp8-e5m2-64x64-pow2"),
    *("mxfp8-floor", "mxfp8-e5m2", "mxfp8-e5m2-even", "mxfp6-ceil", "mxfp6-e3m2"),
    *("mxfp6-e3m2-rceil", "mxfp4-floor", "mxfp4-ceil", "mxfp4-rceil"),
    *("int3-g24", "int8-tensor", "nf4", "mxint8", "mxfp4-e3m0", "nvfp4-had16"),
]


def sample(shape=RAGGED, dtype="float32", seed=0):
    """Values whose magnitudes vary along every axis, so that a misplaced scale shows."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape)
    for axis, size in enumerate(shape):
        x *= 2.0 ** rng.uniform(-2, 2, (size,) + (1,) * (len(shape) - 1 - axis))
    return x.astype(dtype)


VALUE_KINDS = ["normal", "scaled", "any bits", "ties", "shifted", "tiny", "extreme", "constant"]


@np.errstate(all="ignore")
def awkward(rng, shape, dtype, kind, finite=True):
    """Values of one of VALUE_KINDS, with zeros and the dtype's limits strewn among some."""
    dtype = np.dtype(dtype)
    limits = ml_dtypes.finfo("float32" if dtype == "float64" else dtype)
    top, tiny = float(limits.max), float(limits.smallest_subnormal)
    if kind == "any bits":
        x = rng.integers(0, 256, (*shape, limits.bits // 8), np.uint8).view(limits.dtype)[..., 0]
        x = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
    elif kind == "ties":
        x = rng.integers(-24, 25, shape) * 2.0 ** int(rng.integers(-6, 4))
    elif kind == "constant":
        x = np.full(shape, rng.choice([0, -0.0, 1, -3.3, top, tiny]))
    else:
        x = rng.standard_normal(shape)
        if kind == "scaled":
            x *= 2.0 ** rng.uniform(limits.minexp, limits.maxexp, (*shape[:-1], 1))
        x = {"shifted": x - 18, "tiny": x * tiny * 300, "extreme": x * top / 2}.get(kind, x)
    x = np.clip(x, -top, top)
    specials = [0.0, -0.0, tiny, -tiny, top, -top] if rng.random() < 0.3 else []
    if not finite:
        specials += [np.nan, -np.nan, np.inf, -np.inf, 1e300]
    if specials and x.size:
        x.flat[rng.integers(0, x.size, 3)] = rng.choice(specials, 3)
    return x.astype(dtype)
