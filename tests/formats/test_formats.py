"""Format classes and their names."""

import dataclasses
import pickle

import pytest
from checks import assert_follows_formulas, assert_same_values
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import EVERY_RULE, sample

import lowprec as lp

NAMED = [
    ("int8", lp.Int8(128, True, "standard", "float32"), 8.25),
    ("int8-row", lp.Int8("row"), 8),
    ("int4-g32-asym", lp.Int4(32, symmetric=False), 6),
    ("int4-deepspeed", lp.Int4(rule="deepspeed"), 4.25),
    ("int4-asym-zp-bf16", lp.Int4(128, False, "zero_point", "bfloat16"), 4.375),
    ("fp8", lp.FP8("e4m3", "tensor", False, 0.0), 8),
    ("fp8-e5m2", lp.FP8("e5m2"), 8),
    ("fp8-row", lp.FP8(block="row"), 8),
    ("fp8-1x128", lp.FP8(block=[1, 128]), 8.25),
    ("fp8-128x128-pow2", lp.FP8(block=(128, 128), power_of_two=True), 8 + 32 / 128**2),
    ("fp8-eps1e-12", lp.FP8(epsilon=1e-12), 8),
    ("mxfp8", lp.MXFP8("e4m3", "rceil"), 8.25),
    ("mxfp8-e5m2-floor", lp.MXFP8("e5m2", "floor"), 8.25),
    ("mxfp6", lp.MXFP6("e2m3", "even"), 6.25),
    ("mxfp6-e3m2", lp.MXFP6("e3m2"), 6.25),
    ("mxfp4", lp.MXFP4("even"), 4.25),
    ("mxfp4-floor", lp.MXFP4("floor"), 4.25),
    ("nvfp4", lp.NVFP4((1, 16)), 4.5),
    ("nvfp4-16x16", lp.NVFP4((16, 16)), 4 + 8 / 256),
]


@pytest.mark.parametrize(("name", "format", "bits"), NAMED, ids=[row[0] for row in NAMED])
def test_names_defaults_and_sizes(name, format, bits):
    assert str(format) == name
    assert lp.Format.parse(name) == format == pickle.loads(pickle.dumps(format))
    assert hash(lp.Format.parse(name)) == hash(format)
    assert format.bits_per_value == bits


def test_formats_are_frozen_and_distinct():
    assert len(set(map(lp.Format.parse, EVERY_RULE))) == len(EVERY_RULE)
    with pytest.raises(dataclasses.FrozenInstanceError):
        lp.FP8().block = "row"


def test_a_format_has_both_verbs():
    x, format = sample(), lp.MXFP4()
    q = format.quantize(x, axis=0)
    assert (q.format, q.axis) == (format, -2)
    assert_follows_formulas(q, x)
    assert_same_values(format.dequantize(q, "float16"), q.dequantize("float16"))
    with pytest.raises(ValueError, match="q is in mxfp4, not mxfp8"):
        lp.MXFP8().dequantize(q)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mxfp5", "Near names: .*mxfp4"),
        ("int4-asymm", "Near names: .*int4-asym"),
        ("", "the families are"),
        ("fp8-", "no modifier ''"),
        ("mxfp4-e4m3", "no modifier 'e4m3'"),
        ("fp8-row-1x128", "'row' and '1x128' conflict"),
        ("mxfp8-floor-ceil", "conflict"),
        ("int4-zp-deepspeed", "conflict"),
        ("int4-g12", "multiple of 8"),
        ("int4-g0", "multiple of 8"),
        ("int8-asym-integer", "needs symmetric=True"),
        ("int8-deepspeed-fp16", "keeps float32 scales"),
        ("fp8-16x16", "32, 64 or 128"),
        ("fp8-eps1e99", "finite float32"),
        ("nvfp4-1x32", r"\(1, 16\) or \(16, 16\)"),
        ("int4-g" + "8" * 5000, "characters long"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_name_says_why(name, message):
    with pytest.raises(ValueError, match=message):
        lp.Format.parse(name)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        (lp.Int4, {"group_size": True}),
        (lp.Int4, {"group_size": 32.0}),
        (lp.Int4, {"symmetric": "no"}),
        (lp.Int4, {"rule": "zero_point"}),
        (lp.Int8, {"scale_dtype": "float64"}),
        (lp.FP8, {"element": "e2m1"}),
        (lp.FP8, {"block": (128, 1)}),
        (lp.FP8, {"block": 128}),
        (lp.FP8, {"power_of_two": 1}),
        (lp.FP8, {"epsilon": -1}),
        (lp.FP8, {"epsilon": float("nan")}),
        (lp.MXFP6, {"element": "e4m3"}),
        (lp.MXFP4, {"rule": None}),
        (lp.NVFP4, {"block": "row"}),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(family, arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        family(**arguments)


@given(name=st.sampled_from(EVERY_RULE), data=st.data())
def test_modifiers_are_read_in_any_order_and_case(name, data):
    family, *words = name.replace("1e-12", "0.000000000001").split("-")
    shuffled = "-".join([family, *data.draw(st.permutations(words))])
    assert lp.Format.parse(shuffled.upper()) == lp.Format.parse(name)


@given(epsilon=st.floats(0, 2.0**127))
def test_any_epsilon_survives_its_name(epsilon):
    format = lp.FP8(epsilon=epsilon, power_of_two=True)
    assert lp.Format.parse(str(format)) == format


WORDS = st.one_of(
    st.sampled_from(sorted({word for name in EVERY_RULE for word in name.split("-")})),
    st.from_regex(r"g\d{1,20}|(1|\d{1,3})x\d{1,20}|eps[0-9.e+-]{0,8}", fullmatch=True),
    st.text(max_size=4),
)
FAMILIES = st.sampled_from(["int4", "int8", "fp8", "mxfp8", "mxfp6", "mxfp4", "nvfp4"])


@settings(max_examples=500)
@given(
    name=st.text()
    | st.builds(lambda a, b: "-".join([a, *b]), FAMILIES, st.lists(WORDS, max_size=3))
)
def test_any_name_works_or_gets_a_clear_error(name):
    try:
        format = lp.Format.parse(name)
    except ValueError as error:
        assert repr(name[:40])[1:-1] in str(error)
    else:
        assert lp.Format.parse(str(format)) == format
        x = sample((2, 9))
        assert_follows_formulas(format.quantize(x), x)
