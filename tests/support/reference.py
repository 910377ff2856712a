"""The formulas of docs/formats.md, written out plainly and sharing no code with lowprec.

Every operation is one float32 operation. The standard elements are rounded by ml_dtypes.
"""

import functools

import ml_dtypes
import numpy as np

import lowprec as lp

f32 = np.float32
MAX = np.finfo(f32).max
ELEMENTS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
MX = (lp.MXFP8, lp.MXFP6, lp.MXFP4, lp.MXINT8)
# bitsandbytes 0.51's, by their bits.
NF4_LEVELS = np.frombuffer(
    bytes.fromhex(
        "bf800000 bf3239b1 bf066b30 beca32a0 be91a24d be3d353f bdba7871 00000000 "
        "3da2faff 3e24cae3 3e7c04dd 3ead033a 3ee1a4b8 3f1007ab 3f3913b3 3f800000"
    ),
    ">f4",
).astype(f32)


def parse(format):
    return lp.Format.parse(format) if isinstance(format, str) else format


def element_of(format):
    if isinstance(format, lp.Int):
        return f"int{format.bits}"
    return {lp.NVFP4: "e2m1", lp.MXINT8: "mxint8", lp.NF4: "nf4"}.get(
        type(format)
    ) or format.element


@functools.cache
def levels(element):
    """What each code is worth."""
    if element == "nf4":
        return NF4_LEVELS
    if "int" in element:
        half = 2 ** (int(element[-1]) - 1)
        return (np.roll(np.arange(-half, half), half) / (64 if element == "mxint8" else 1)).astype(
            f32
        )
    e, m = int(element[1]), int(element[3])
    if element in ELEMENTS:
        return np.arange(2 ** (1 + e + m), dtype=np.uint8).view(ELEMENTS[element]).astype(f32)
    exponent, mantissa = np.divmod(np.arange(2 ** (e + m)), 2**m)
    bias = 2 ** (e - 1) - 1 if e else 0
    magnitudes = ((exponent > 0) + mantissa / 2**m) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(f32)


def bits_of(format):
    return len(levels(element_of(format))).bit_length() - 1


def block_of(format):
    """(rows, columns), "row" or "tensor"."""
    if isinstance(format, lp.Int | lp.NF4):
        return format.group_size if isinstance(format.group_size, str) else (1, format.group_size)
    return (1, 32) if isinstance(format, MX) else format.block


def is_square(format):
    block = block_of(parse(format))
    return isinstance(block, tuple) and block[0] > 1


def takes_amax(format):
    return isinstance(parse(format), lp.NVFP4) or block_of(parse(format)) == "tensor"


def largest(element):
    return levels(element)[np.isfinite(levels(element))].max()


def encode(values, element):
    if element in ELEMENTS:
        values = np.clip(values, -largest(element), largest(element))
        return values.astype(ELEMENTS[element]).view("u1")
    if element == "mxint8":
        return np.nan_to_num(np.clip(np.rint(values * 64), -128, 127)).astype("i1").view("u1")
    grid = levels(element)
    if element == "nf4":
        return np.searchsorted((grid[:-1] + grid[1:]) / 2, values).astype("u1")
    grid = grid[: len(grid) // 2]
    lower = np.clip(np.searchsorted(grid, abs(values)) - 1, 0, len(grid) - 2)
    middle = (grid[lower] + grid[lower + 1]) / 2
    goes_up = np.where(abs(values) == middle, lower % 2, abs(values) > middle)
    return (lower + goes_up + len(grid) * np.signbit(values)).astype("u1")


def decode(codes, element):
    return levels(element)[codes]


def rotate(x, run, inverse=False):
    """Along the last axis, in float32."""
    y, count = x.copy(), x.shape[-1] // run
    places = np.arange(run)
    signs = [(-1) ** ((0xD7E8 >> i % 16) + (0x48 >> i // 16)) for i in range(run)]
    factors = f32(signs) * f32(1 / np.sqrt(run))
    runs = x[..., : count * run].reshape(*x.shape[:-1], count, run)
    runs = runs if inverse else runs * factors
    for distance in 2 ** np.arange(run.bit_length() - 1):
        low, high = runs[..., places & ~distance], runs[..., places | distance]
        runs = np.where(places & distance, low - high, low + high)
    y[..., : count * run] = (runs * factors if inverse else runs).reshape(
        *x.shape[:-1], count * run
    )
    return y


def pack(codes, bits):
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    stream = stream.reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    return np.packbits(stream, axis=-1, bitorder="little")


def unpack(data, bits, count):
    stream = np.unpackbits(data.view(np.uint8), axis=-1, bitorder="little")[..., : count * bits]
    stream = stream.reshape(*data.shape[:-1], count, bits)
    return (stream << np.arange(bits, dtype=np.uint8)).sum(axis=-1, dtype=np.uint8)


def to_blocked(scale):
    *batch, rows, columns = scale.shape
    down, across = -(-rows // 128), -(-columns // 4)
    r, c = np.indices((rows, columns))
    place = (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    flat = np.zeros((*batch, down * across * 512), scale.dtype)
    flat[..., place] = scale
    return flat.reshape(*batch, 32 * down, 16 * across)


def _gemm_scale(scale, format, rows):
    block = block_of(format)
    if isinstance(format, lp.FP8):
        scale = scale.swapaxes(-1, -2) if block[0] == 1 else scale
        return np.pad(scale, [(0, 0)] * (scale.ndim - 1) + [(0, -scale.shape[-1] % 4)])
    return to_blocked(np.repeat(scale, block[0], axis=-2)[..., :rows, :])


def _per_block(function, x, block):
    """Reduce each block with np.maximum or np.minimum. A block of nothing gives 0."""
    if block == "tensor":
        return function.reduce(x, axis=None) if x.size else f32(0)
    if block == "row":
        if x.shape[-1] == 0:
            return np.zeros((*x.shape[:-1], 1), f32)
        return function.reduce(x, axis=-1, keepdims=True)
    for axis, size in zip((-2, -1), block, strict=True):
        x = function.reduceat(x, np.arange(0, x.shape[axis], size), axis=axis)
    return x


def _per_value(scale, block, shape):
    if isinstance(block, str):
        return np.broadcast_to(scale, shape)
    return scale[..., np.arange(shape[-2])[:, None] // block[0], np.arange(shape[-1]) // block[1]]


def _quotient(top, a):
    return np.where(a == 0, f32(1), np.minimum(f32(top) / a, MAX))


def _round_up(d, dtype):
    narrow = np.minimum(d, f32(ml_dtypes.finfo(dtype).max)).astype(dtype)
    is_short = (narrow.astype(f32) < d) & (narrow != ml_dtypes.finfo(dtype).max)
    return (narrow.view(np.uint16) + is_short).astype(np.uint16).view(dtype).astype(f32)


def _integers(x, format, a, spread):
    bits, block = bits_of(format), block_of(format)
    lo, hi = f32(-(2 ** (bits - 1))), f32(2 ** (bits - 1) - 1)
    low, high = _per_block(np.minimum, x, block) + 0, _per_block(np.maximum, x, block) + 0
    if format.rule == "zero_point":
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    half, mid = high * 0.5 - low * 0.5, high * 0.5 + low * 0.5
    c = z = offset = np.zeros_like(a)
    if format.rule == "integer":
        n = np.maximum(np.rint(a + 0.5), 1)
        s, d = hi / n, n / hi
    elif format.rule == "deepspeed":
        s = _quotient(-lo, a if format.symmetric else half)
        d = 1 / s
        if not format.symmetric:
            c = offset = mid
    else:
        d = a / hi if format.symmetric else half / (hi + 0.5)
        d = np.where(d > 0, np.maximum(d, f32(2.0**-126)), d)
        if format.scale_dtype != "float32":
            d = _round_up(d, np.dtype(format.scale_dtype))
        s = np.minimum(1 / d, MAX)
        if format.rule == "zero_point":
            z = np.clip(np.rint(lo - low * s), lo, hi)
            offset = 0 - z * d
        elif not format.symmetric:
            c = offset = mid + d * 0.5
    q = np.clip(np.rint((x - spread(c)) * spread(s)) + spread(z), lo, hi)
    broken = ~np.isfinite(a)
    fields = {"scale": np.where(broken, f32("nan"), d).astype(format.scale_dtype)}
    if not format.symmetric:
        fields["offset"] = np.where(broken, f32("nan"), offset)
    codes = np.nan_to_num(q).astype(np.int8).view(np.uint8) & (2**bits - 1)
    return codes, broken, fields


def _nf4(x, format, a, spread):
    d, broken = np.where(a > 0, np.maximum(a, f32(2.0**-126)), a), ~np.isfinite(a)
    codes = encode(x * spread(np.minimum(1 / d, MAX)), "nf4")
    return codes, broken, {"scale": np.where(broken, f32("nan"), d)}


def fp8_codes(x, element, s):
    return np.where(np.isnan(x), np.uint8(0x7F), encode(x * s, element))


def clear_mantissa(s):
    return (np.asarray(s, f32).view(np.uint32) & np.uint32(0xFF800000)).view(f32)


def _fp8(x, format, a, spread):
    s = _quotient(largest(format.element), np.maximum(a, f32(format.epsilon)))
    s = clear_mantissa(s) if format.power_of_two else s
    broken = ~np.isfinite(a)
    codes = fp8_codes(x, format.element, spread(s))
    return codes, broken, {"scale": np.where(broken, f32("nan"), 1 / s)}


def _mx(x, format, a, spread):
    element = element_of(format)
    top = int(largest(element).view(np.uint32))
    k = {
        "floor": 0,
        "ceil": 0x7FFFFF,
        "even": 2 ** (22 - (6 if element == "mxint8" else int(element[3]))),
        "rceil": 0x7FFFFF - (top & 0x7FFFFF),
    }[format.rule]
    e = np.clip(((a.view(np.uint32).astype(np.int64) + k) >> 23) - ((top >> 23) - 127), 0, 254)
    broken = ~np.isfinite(a)
    codes = encode(x * spread((2.0 ** (127 - e)).astype(f32)), element)
    return codes, broken, {"scale": np.where(broken, 255, e).astype(np.uint8)}


def _nvfp4(x, tensor_amax, a, spread):
    big_g = _quotient(2688, tensor_amax)
    g = np.where(np.isfinite(tensor_amax), 1 / big_g, f32("nan"))
    scale = encode(a * (big_g * f32(1 / 6)), "e4m3")
    d = decode(scale, "e4m3") * g
    broken = ~np.isfinite(a) | np.isnan(g)
    codes = encode(x * spread(np.minimum(1 / d, MAX)), "e2m1")
    return codes, broken, {"scale": np.where(broken, np.uint8(0x7F), scale), "global_scale": g}


@np.errstate(all="ignore")
def _quantize_matrices(x, format, amax):
    block = block_of(format)

    def spread(scale):
        return _per_value(scale, block, x.shape)

    tensor_amax = _per_block(np.maximum, abs(x), "tensor") if amax is None else abs(f32(amax))
    a = tensor_amax if block == "tensor" else _per_block(np.maximum, abs(x), block)
    if block == "tensor" and element_of(format) not in ELEMENTS and not np.isfinite(x).all():
        a = f32("nan")
    if isinstance(format, lp.NVFP4):
        codes, broken, fields = _nvfp4(x, tensor_amax, a, spread)
    else:
        rules = {lp.Int: _integers, MX: _mx, lp.FP8: _fp8, lp.NF4: _nf4}
        (rule,) = [rule for kind, rule in rules.items() if isinstance(format, kind)]
        codes, broken, fields = rule(x, format, a, spread)
    return np.where(spread(broken), np.uint8(0), codes), fields


@np.errstate(all="ignore")
def as_matrices(x, format, axis):
    """The values that get rounded."""
    matrices = np.atleast_2d(np.moveaxis(np.asarray(x), axis, -1)).astype(f32)
    run = parse(format).hadamard
    if not run:
        return matrices
    rotated = rotate(matrices, run)
    rounded = rotated.astype(x.dtype).astype(f32)
    return np.where(np.isinf(rounded) & (x.dtype == np.float16), rotated, rounded)


def quantize(x, format, axis=-1, scale_layout="compact", amax=None):
    """The fields of a result, by name."""
    format, matrices = parse(format), as_matrices(x, format, axis)
    codes, fields = _quantize_matrices(matrices, format, amax)
    data = pack(codes, bits_of(format))
    fields = {"data": data.view(np.int8) if "int8" in element_of(format) else data, **fields}
    has_blocks = not isinstance(block_of(format), str) and not isinstance(format, lp.Int | lp.NF4)
    is_gemm = scale_layout == "gemm" and has_blocks
    if is_gemm:
        fields["scale"] = _gemm_scale(fields["scale"], format, matrices.shape[-2])
    for name, field in fields.items():
        if x.ndim == 1 and field.ndim and not (is_gemm and name == "scale"):
            fields[name] = field[0]
    return {name: np.array(field, order="C") for name, field in fields.items()}


@np.errstate(all="ignore")
def round_trip(x, format, axis=-1, amax=None, dtype=None):
    """The values that quantizing and then dequantizing gives."""
    format, matrices = parse(format), as_matrices(x, format, axis)
    codes, fields = _quantize_matrices(matrices, format, amax)
    values = decode(codes, element_of(format))
    scale = fields["scale"]
    if isinstance(format, MX):
        d = np.where(scale == 255, np.nan, 2.0 ** (scale.astype(int) - 127)).astype(f32)
    elif isinstance(format, lp.NVFP4):
        d = decode(scale, "e4m3") * fields["global_scale"]
    else:
        d = scale.astype(f32)
    values = values * _per_value(d, block_of(format), values.shape)
    if "offset" in fields:
        values = values + _per_value(fields["offset"], block_of(format), values.shape)
    if format.hadamard:
        values = rotate(values, format.hadamard, inverse=True)
    dtype = np.dtype(dtype or x.dtype)
    limit = f32(min(float(MAX), float(ml_dtypes.finfo(dtype).max)))
    values = np.clip(values, -limit, limit).astype(dtype)
    return np.moveaxis(values.reshape(np.moveaxis(x, axis, -1).shape), -1, axis)
