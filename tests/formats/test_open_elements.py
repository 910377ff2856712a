"""Elements beyond the standard floats: against gfloat and bitsandbytes, and newly declared ones."""

import dataclasses
import os

import numpy as np
import pytest
import reference
from backends import NUMPY, host
from checks import assert_round_trip_follows_formulas, assert_same_fields, assert_same_values
from exact_products import assert_product
from samples import sample

import lowprec as lp
from lowprec.core.elements import ELEMENTS, FloatElement, TableElement

SPLITS = [f"mxfp{bits}-e{e}m{bits - 1 - e}-floor" for bits in (4, 6, 8) for e in range(bits)]


@pytest.fixture
def gfloat():
    if not os.environ.get("CI"):
        pytest.importorskip("gfloat")
    import gfloat.formats

    return gfloat


def described(gfloat, format):
    if isinstance(format, lp.MXINT8):
        return gfloat.formats.format_info_ocp_int8
    if standard := getattr(gfloat.formats, f"format_info_ocp_{format.element}", None):
        return standard
    e, m = int(format.element[1]), int(format.element[3])
    settings = {"is_signed": True, "has_nz": True, "has_subnormals": True, "num_high_nans": 0}
    bias, domain = 2 ** (e - 1) - 1 if e else 0, gfloat.Domain.Finite
    return gfloat.FormatInfo(
        "split", 1 + e + m, m + 1, bias=bias, domain=domain, is_twos_complement=False, **settings
    )


@pytest.mark.parametrize("name", [*SPLITS, "mxint8"])
def test_every_code_and_tie_against_gfloat(backend, gfloat, name):
    format = lp.Format.parse(name)
    info = described(gfloat, format)
    codes = (np.arange(256) % 2**info.k).astype(np.uint8).reshape(8, 32)
    data = reference.pack(codes, info.k).view(np.int8 if name == "mxint8" else np.uint8)
    fields = {"data": backend.array(data), "scale": backend.array(np.full((8, 1), 127, np.uint8))}
    q = lp.QuantizedArray(**fields, format=format, shape=(8, 32), dtype="float32")
    levels = np.float32([gfloat.decode_float(info, int(code)).fval for code in codes.flat])
    assert_same_values(host(q.dequantize()).ravel(), np.clip(levels, -reference.MAX, reference.MAX))

    grid = np.unique(levels[np.isfinite(levels)])
    marks = np.concatenate([grid, (grid[:-1] + grid[1:]) / 2, grid[[0, -1]] * 3])
    x = np.resize([marks, np.nextafter(marks, -np.inf), np.nextafter(marks, np.inf)], (64, 32))
    got = lp.fake_quantize(
        backend.array(x), format, scale=backend.array(np.full((64, 1), 127, "u1"))
    )
    wanted = [gfloat.round_float(info, float(value), sat=True) for value in x.flat]
    assert host(got).ravel().tolist() == wanted


def test_mxint8_blocks_against_gfloat(gfloat):
    x, info = sample((20, 32)), gfloat.formats.format_info_mxint8
    wanted = [
        gfloat.quantize_block(info, row.astype(float), gfloat.compute_scale_amax) for row in x
    ]
    assert np.array_equal(lp.fake_quantize(x, "mxint8"), wanted)


def test_nf4_has_the_levels_of_bitsandbytes(backend):
    q = lp.quantize(backend.array(reference.NF4_LEVELS * 4), "nf4")
    assert reference.unpack(host(q.data), 4, 16).tolist() == list(range(16))
    assert host(q.scale).tolist() == [4]
    assert_same_values(q.dequantize(), reference.NF4_LEVELS * 4)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("shape", [(37, 151), (32, 256)], ids=str)
def test_integers_of_every_width(backend, bits, shape):
    x = sample(shape, "bfloat16")
    for half in lp.quantize_both(backend.array(x), lp.Int(bits, 32)):
        assert half.data.shape[-1] == -(-x.shape[half.axis] * bits // 8)
        assert_round_trip_follows_formulas(half, x)


@pytest.mark.parametrize("name", ["nf4-row", "mxfp4-e3m0-ceil", "mxint8-ceil", "int3-row"])
def test_stochastic_rounding_is_unbiased(backend, name):
    row = np.float32([1, *np.linspace(-0.97, 0.97, 31)])
    x = backend.array(np.tile(row, (4000, 1)))
    restored = host(lp.fake_quantize(x, name, rounding="stochastic", seed=1))
    assert np.abs(restored.mean(0) - row).max() < 0.015
    assert len(np.unique(restored[:, 5])) == 2


def test_int_is_int4_and_int8():
    assert lp.Int(4) == lp.Int4() != lp.Int(3)
    assert len({lp.Int(8, 32, hadamard=16), lp.Int8(32, hadamard=16), lp.Int8(32)}) == 2
    assert lp.quantize(sample(), lp.Int(4), out=lp.quantize(sample(), "int4")).format == lp.Int4()
    assert type(lp.quantize(sample((3, 5)), lp.Int(8, 56)).format) is lp.Int8


@pytest.mark.parametrize("name", ["int4-g32", "int3", "fp8-row", "mxfp4-e3m0", "mxint8-had16"])
def test_formats_are_plain_dataclasses(name):
    format = lp.Format.parse(name)
    assert type(format)(*dataclasses.astuple(format)) == format
    assert type(format)(**dataclasses.asdict(format)) == format


def test_formats_are_made_inside_compiled_code():
    torch = pytest.importorskip("torch")

    def each(x):
        formats = lp.Int8(32), lp.Int(4, 32), lp.FP8("e5m2", "row"), lp.MXFP4("ceil"), lp.MXINT8()
        return [lp.fake_quantize(x, format) for format in formats]

    x = torch.from_numpy(sample())
    assert all(map(torch.equal, torch.compile(each, fullgraph=True, backend="eager")(x), each(x)))


@pytest.mark.parametrize("name", ["int8-tensor", "int3-tensor", "fp8-e3m4"])
def test_a_nan_that_no_code_can_hold_spoils_the_scale(backend, name):
    x = sample()
    x[5, 5] = np.nan
    for options in ({}, {"amax": 8}, {"scale": backend.array(np.float32(1))}):
        assert np.isnan(host(lp.fake_quantize(backend.array(x), name, **options))).all()


def test_a_tensor_wide_integer_is_cut_and_joined_between_bytes():
    q = lp.quantize(sample((24, 40)), "int3-tensor", axis=0)
    assert_same_fields(lp.concatenate([q[:8], q[8:]]), q)
    with pytest.raises(ValueError, match="cuts a byte"):
        lp.concatenate([q[:4], q[8:]])
    with pytest.raises(ValueError, match="cuts a byte"):
        lp.concatenate([lp.quantize(sample((4, 40)), q.format, axis=0, amax=1)] * 2)
    pair = lp.QuantizedPair(None, q)
    pair.update_usage(rowwise=True)
    assert_same_values(pair.rowwise.dequantize(), q.dequantize())


NEW_ELEMENTS = {
    "mxfp4-cubes": TableElement(tuple(float(n**3) / 8 for n in range(-7, 9))),
    "fp8-row-ieee3": FloatElement(3, 4, 15.5),  # With infinities and NaN.
}


@pytest.mark.parametrize("name", NEW_ELEMENTS)
def test_one_declaration_adds_an_element(backend, monkeypatch, tmp_path, name):
    monkeypatch.setitem(ELEMENTS, name.rpartition("-")[2], NEW_ELEMENTS[name])
    levels = np.arange(-7, 9) ** 3 / 8
    if name.startswith("fp8"):
        levels = np.arange(256, dtype=np.uint8).view("float8_e3m4").astype(float)
        levels = levels[np.isfinite(levels)]
    x = np.float32(np.random.default_rng(0).uniform(-1, 1, (40, 64)) * levels.max())
    x[:, ::32] = levels.max()  # Which makes each scale 1.
    q = lp.quantize(backend.array(x), name)
    assert np.array_equal(host(q.dequantize()), levels[np.abs(x[..., None] - levels).argmin(-1)])

    options = {"search": True, "rounding": "stochastic", "seed": 1, "scale_layout": "gemm"}
    pairs = (lp.quantize_both(on.array(x), f"{name}-had16", **options) for on in (backend, NUMPY))
    for half, wanted in zip(*pairs, strict=True):
        assert_same_fields(half, wanted)
    activations = backend.array(sample((3, 64), "bfloat16"))
    assert_product(activations @ q.T, activations, q.T, rounds=backend.on_gpu)
    lp.save(tmp_path / "new.safetensors", {"q": q})
    assert_same_fields(lp.load(tmp_path / "new.safetensors")["q"], q)


@pytest.mark.parametrize(
    "name", ["int5-row-zp", "nf4-g32-had32", "mxint8", "mxfp4-e3m0", "int8-tensor"]
)
def test_names_files_and_compiled_code(tmp_path, name):
    torch = pytest.importorskip("torch")
    format, x = lp.Format.parse(name), torch.from_numpy(sample())
    assert lp.Format.parse(str(format)) == eval(f"lp.{format!r}") == format
    for spelled in (name, format):
        torch.compiler.reset()
        q = torch.compile(lp.quantize, fullgraph=True, backend="aot_eager")(x, spelled)
        assert q.format == format
        assert_round_trip_follows_formulas(q, sample())
    lp.save(tmp_path / "q.safetensors", {"q": q})
    assert_round_trip_follows_formulas(lp.load(tmp_path / "q.safetensors")["q"], sample())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lp.Int(9), "from 2 to 8"),
        (lambda: lp.Format.parse("int"), "the families are"),
        (lambda: lp.Format.parse("mxfp4-e4m3"), "no modifier 'e4m3'"),
        (lambda: lp.Format.parse("int8-tensor-asym"), "one float32 scale and no offset"),
        (lambda: lp.NF4("tensor"), "multiple of 8, or 'row'"),
        (lambda: lp.DelayedScaling("int8-tensor"), "needs a code for NaN"),
        (lambda: lp.quantize(sample(), "mxfp8-e3m4").typed(), "no framework has a dtype"),
        (lambda: lp.quantize(sample(), "mxint8").typed(), "no framework has a dtype"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
