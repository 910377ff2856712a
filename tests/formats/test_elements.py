"""Every code and every tie of each element type, against ml_dtypes."""

import numpy as np
import pytest
import reference
from backends import CUPY, OLDER_GPUS, host
from checks import assert_same_bits, assert_same_values

import lowprec as lp

# Under "floor", a block that holds the largest element has a scale of 1.
CARRIERS = {
    "e4m3": "mxfp8-floor",
    "e5m2": "mxfp8-e5m2-floor",
    "e2m3": "mxfp6-floor",
    "e3m2": "mxfp6-e3m2-floor",
    "e2m1": "mxfp4-floor",
}


def bits_of(element):
    return reference.bits_of(lp.Format.parse(CARRIERS[element]))


def codes_at_scale_one(backend, values, element, dtype="float32"):
    values = np.asarray(values, dtype)
    blocks = np.zeros((-(-len(values) // 31), 32), dtype)
    blocks[:, 0] = reference.largest(element)
    blocks[:, 1:].flat[: len(values)] = values
    q = lp.quantize(backend.array(blocks), CARRIERS[element])
    assert (host(q.scale) == 127).all()
    return reference.unpack(host(q.data), bits_of(element), 32)[:, 1:].ravel()[: len(values)]


def check_encoding(backend, element):
    grid = reference.decode(np.arange(2 ** (bits_of(element) - 1)), element)
    grid = grid[np.isfinite(grid)]
    next_binade = np.float32(2 ** np.ceil(np.log2(grid[-1])))
    marks = np.concatenate([grid, (grid[:-1] + grid[1:]) / 2])
    around = [marks, np.nextafter(marks, np.float32(0)), np.nextafter(marks, next_binade)]
    values = np.concatenate([*around, [np.nextafter(next_binade, np.float32(0))]])
    values = np.concatenate([values, -values])
    assert_same_bits(
        codes_at_scale_one(backend, values, element), reference.encode(values, element)
    )

    for dtype in ("bfloat16", "float16"):
        values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        with np.errstate(invalid="ignore"):
            values = values[np.abs(values.astype(np.float32)) < next_binade]
        wanted = reference.encode(values.astype(np.float32), element)
        assert_same_bits(codes_at_scale_one(backend, values, element, dtype), wanted, dtype)


def check_decoding(backend, element):
    codes = (np.arange(256) % 2 ** bits_of(element)).astype(np.uint8).reshape(8, 32)
    q = lp.QuantizedArray(
        data=backend.array(reference.pack(codes, bits_of(element))),
        scale=backend.array(np.full((8, 1), 127, np.uint8)),
        format=CARRIERS[element],
        shape=(8, 32),
        dtype="float32",
    )
    wanted = np.clip(reference.decode(codes, element), -reference.MAX, reference.MAX)
    assert_same_values(q.dequantize(), wanted)


@pytest.mark.parametrize("element", CARRIERS)
@pytest.mark.parametrize("check", [check_encoding, check_decoding])
def test_every_code_and_tie(backend, check, element):
    check(backend, element)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", OLDER_GPUS)
@pytest.mark.parametrize("element", CARRIERS)
def test_every_code_and_tie_on_older_gpus(as_ptx, architecture, element):
    as_ptx(architecture)
    check_encoding(CUPY, element)
    check_decoding(CUPY, element)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [None, "compute_80"])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp6", "mxfp6-e3m2", "mxfp4-e1m2", "mxint8"])
def test_every_bfloat16_under_every_mx_scale(as_ptx, architecture, name):
    if architecture:
        as_ptx(architecture)
    x = np.tile(np.arange(1 << 16, dtype=np.uint16), (255, 1)).view("bfloat16")
    scale = np.repeat(np.arange(255, dtype=np.uint8), 2048).reshape(255, 2048)
    got = lp.quantize(CUPY.array(x), name, scale=CUPY.array(scale))
    assert_same_bits(got.data, lp.quantize(x, name, scale=scale).data)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int2", "int4", "int5", "int8", "int4-asym-zp", "int8-asym-zp"])
def test_integers_beside_each_tie_and_far_out_of_range(name):
    halves = np.arange(-600, 601, dtype=np.float32) / 2
    near = [np.nextafter(halves, np.float32(side)) for side in (-999, 999)]
    far = np.float32([[1], [-1]]) * np.exp2(np.arange(-149, 128, dtype=np.float32))
    x = np.resize(np.concatenate([halves, *near, far.ravel()]), (4, 33 * 128))
    given = {"scale": np.ones((4, 33), np.float32)}
    if "zp" in name:
        given["offset"] = np.repeat(np.float32([[0], [3], [-2], [-200]]), 33, 1)
    got = lp.quantize(CUPY.array(x), name, **{key: CUPY.array(a) for key, a in given.items()})
    assert_same_bits(got.data, lp.quantize(x, name, **given).data)


def test_e2m1_ties_go_to_even(backend):
    codes = codes_at_scale_one(backend, [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], "e2m1")
    assert reference.decode(codes, "e2m1").tolist() == [0, 1, 1, 2, 2, 4, 4]


def test_e4m3_saturates(backend):
    x = backend.array(np.float32([464, 465, 1000, -1000]))
    assert host(lp.quantize(x, "fp8", amax=448).dequantize()).tolist() == [448, 448, 448, -448]


@pytest.mark.parametrize(("name", "hi"), [("int8-row", 127), ("int4-row", 7)])
def test_every_integer_and_tie(backend, name, hi):
    halves = np.arange(-2 * hi, 2 * hi + 1, dtype=np.float32) / 2
    q = lp.quantize(backend.array(halves), name)
    assert host(q.scale).tolist() == [1]
    assert host(q.dequantize()).tolist() == [round(value) for value in halves.tolist()]


def test_first_element_is_in_the_lowest_bits(backend):
    q = lp.quantize(backend.array(np.float32([1, -1, 7, -7, 2])), "int4-row")
    assert host(q.data).tolist() == [0xF1, 0x97, 0x02]
