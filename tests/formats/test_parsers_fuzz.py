"""Whatever is given as a format, a pattern, an override or a recipe is read rightly, or refused."""

import dataclasses
import fnmatch
import itertools
import json
import re
import shlex
import warnings

import numpy as np
import pytest
from checkpoint_helpers import DOWN, OUT, PROJECTIONS, run, write_llama
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lowprec as lp
from lowprec import checkpoints
from lowprec.checkpoints import names
from lowprec.checkpoints.planning.request import DENSE_FORMATS, parse_request
from lowprec.formats.recipes import NAMED, Recipe, as_recipe

many = settings(max_examples=400)
HEADS = [f"int{bits}" for bits in range(1, 10)]
HEADS += ["fp8", "mxfp8", "mxfp6", "mxfp4", "mxint8", "nvfp4", "nf4", "bf16"]
WORDS = ["sym", "asym", "zp", "standard", "deepspeed", "integer", "fp32", "fp16", "bf16", "row"]
WORDS += ["tensor", "pow2", "floor", "ceil", "even", "rceil", "had16", "had32", "had128"]
WORDS += ["e4m3", "e5m2", "e3m4", "e2m3", "e3m2", "e2m1", "e3m0", "g32", "g64", "g128"]
WORDS += ["1x16", "16x16", "1x128", "128x128"]
# Words that a name leaves out, since they are some family's defaults.
DEFAULTS = {"sym", "standard", "fp32", "tensor", "e4m3", "e2m3", "e2m1", "g128", "g64", "1x16"}
DEFAULTS |= {"floor", "even", "rceil"}
NUMBERS = st.sampled_from([0, 1, 7, 8, 16, 24, 32, 256, 2**31, 2**48, 10**30]) | st.integers(0, 300)
NUMBERED = st.builds(str.format, st.sampled_from(["g{}", "had{}", "1x{}", "{0}x{0}"]), NUMBERS)
NUMBERED |= st.builds("eps{}e{:+}".format, NUMBERS, st.integers(-400, 400))
SPELLED = st.builds(
    lambda head, words: "-".join([head, *words]),
    st.sampled_from(HEADS),
    st.lists(st.sampled_from(WORDS) | NUMBERED, max_size=3),
)
ODD = st.sampled_from(
    [None, True, False, 0, -1, 16, 16.0, float("nan"), b"fp8", (), ["fp8"], {}, lp.FP8, np.ones(2)]
)


@st.composite
def damaged(draw, texts):
    text = draw(texts)
    start = draw(st.integers(0, len(text)))
    letters = st.sampled_from("-_ .=*e0\n\0\u0663\u212a\udc80") | st.characters()
    return (
        text[:start] + draw(st.text(letters, max_size=2)) + text[start + draw(st.integers(0, 1)) :]
    )


def read(function, *arguments, **options):
    """The result, or None after an error that says something."""
    try:
        return function(*arguments, **options)
    except (ValueError, TypeError) as error:
        assert len(str(error).split()) > 3
        return None


def test_every_word_of_a_name_counts_or_is_a_default():
    accepted = 0
    for head in HEADS:
        known = [word for word in WORDS if read(lp.Format.parse, f"{head}-{word}")]
        for words in itertools.combinations_with_replacement(known, 2):
            if format := read(lp.Format.parse, "-".join([head, *words])):
                accepted += 1
                first, *rest = str(format).split("-")
                assert first == head and set(words) - DEFAULTS <= set(rest) <= {*words, "asym"}
                assert lp.Format.parse("-".join([head, *words[::-1]]).upper()) == format
    assert accepted > 500


@many
@given(SPELLED | damaged(SPELLED) | st.text() | ODD)
@example("fp8-eps1e-400")
@example("int4-g" + "9" * 190)
def test_a_name_gives_a_format_that_works_or_is_refused(name):
    if format := read(lp.Format.parse, name):
        assert lp.Format.parse(str(format)) == format
        for number in re.findall(r"(?:g|had|x)([0-9]+)", name.lower().replace("mx", "")):
            assert str(int(number)) in repr(format)
        x = np.linspace(-1, 1, 256, dtype=np.float32).reshape(2, 128)
        assert np.isfinite(lp.fake_quantize(x, format)).all()


PARTS = st.sampled_from(["model", "layers", "0", "10", "mlp", "down_proj", "proj", "weight"])
NAMES = st.lists(PARTS, min_size=1, max_size=6).map(".".join)
PIECES = st.sampled_from([*"*?.[]!^-()|+\\$0=, ", "{9999999999}", "(?i)", "(?P<", "re:", "mlp"])
PATTERNS = st.builds(
    str.__add__, st.sampled_from(["", "re:"]), st.lists(PIECES | PARTS, max_size=6).map("".join)
)


@many
@given(NAMES, NAMES)
def test_a_plain_pattern_matches_whole_parts(pattern, name):
    wanted, parts = pattern.split("."), name.split(".")
    runs = [parts[start : start + len(wanted)] for start in range(len(parts))]
    assert names.matches(pattern, name) == (wanted in runs)


@many
@given(PATTERNS | damaged(PATTERNS) | st.text() | st.sampled_from([None, 0, b"mlp"]), NAMES)
@example("*a" * 40, "a" * 200)
@example("re:" + "(" * 5000, "mlp")
@example("re:(?a)(?u)", "mlp")
@pytest.mark.filterwarnings("ignore::FutureWarning")  # Python's, of sets such as "[[".
def test_a_pattern_is_refused_before_the_work_or_never(pattern, name):
    for skip, overrides in (([pattern], []), ([], [(pattern, "fp8")])):
        if read(parse_request, "int4", None, None, skip, overrides, False, None):
            if not pattern.startswith("re:") and fnmatch.fnmatchcase(name, pattern):
                assert names.matches(pattern, name)
            assert names.matches(pattern, name) in (True, False)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("parsers") / "llama")


# Servers join neither of these to another, so an override of one reaches no further.
ALONE = st.sampled_from(["down_proj", "o_proj", "re:.*(?=down)", "mlp.d*", "re:.*[.]o_"])
OVERRIDES = st.builds("{}={}".format, ALONE, st.sampled_from(["int8", "MXFP4", "nf4"]) | SPELLED)


@given(st.lists(OVERRIDES | damaged(OVERRIDES), max_size=2))
@example(["down_proj=int8", "re:.*(?=down)=nf4", "down_proj=mxfp4"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_command_follows_overrides_or_refuses_in_one_line(llama, texts):
    words = [f"--override={text}" for text in texts]
    options = shlex.split("--format int4 --target lowprec --dry-run --json --device cpu")
    outcome = run("convert", llama, llama.with_name("out"), *options, *words)
    if outcome.status:
        assert "error: " in outcome.err and outcome.out == "" and "Traceback" not in outcome.err
        return
    written = json.loads(outcome.out)
    pairs = [text.rsplit("=", 1) for text in texts]
    for name in (DOWN, OUT):
        asked = ["int4", *(format for pattern, format in pairs if names.matches(pattern, name))][-1]
        wanted = asked.lower() if asked.lower() in DENSE_FORMATS else str(lp.Format.parse(asked))
        assert written["overridden"].get(name, "int4") == wanted


@given(
    st.lists(ALONE | ODD, max_size=2) | ALONE | ODD,
    st.dictionaries(ALONE | st.none() | st.integers(), st.just("int8") | ODD, max_size=1) | ODD,
)
def test_the_function_names_the_argument_that_it_refuses(llama, skip, overrides):
    out, options = llama.with_name("out"), {"dry_run": True, "device": "cpu"}
    try:
        with warnings.catch_warnings(action="ignore"):
            written = checkpoints.convert(
                llama, out, "int4", skip=skip, overrides=overrides, **options
            )
    except (TypeError, ValueError) as error:
        assert re.search("skip|overrides|pattern|format", str(error))
    else:
        patterns = [skip] if isinstance(skip, str) else skip
        left = {name for name in PROJECTIONS for each in patterns if names.matches(each, name)}
        assert set(written["converted"]) == set(PROJECTIONS) - left


@given(st.sampled_from(list(NAMED)) | damaged(st.sampled_from(list(NAMED))) | SPELLED | ODD)
def test_a_recipe_is_known_by_its_exact_name(name):
    recipe = read(as_recipe, name)
    assert str(recipe) == name if isinstance(name, str) and name in NAMED else recipe is None


OPERANDS = st.sampled_from([None, "fp8", "fp8-e5m2", "fp8-e3m4", "nvfp4", "int4-g24", "fp8-had16"])
COUNTS = st.sampled_from([None, 16, 32, np.int64(16), 1024, 2**70])
FIELDS = st.fixed_dictionaries(
    dict.fromkeys(("input", "weight", "gradient"), OPERANDS),
    optional={"stochastic": st.booleans(), "hadamard": COUNTS, "history": COUNTS},
)
FIELD_NAMES = st.sampled_from([field.name for field in dataclasses.fields(Recipe)])


@many
@given(FIELDS, st.dictionaries(FIELD_NAMES, ODD | SPELLED, max_size=1))
def test_a_recipe_holds_what_it_was_given_or_is_refused(fields, changes):
    if recipe := read(Recipe, **fields | changes):
        for name, value in (fields | changes).items():
            wanted = lp.Format.parse(value) if isinstance(value, str) else value
            assert getattr(recipe, name) == wanted
        assert type(recipe.stochastic) is bool
        assert {type(recipe.hadamard), type(recipe.history)} <= {int, type(None)}
        again = NAMED.get(str(recipe)) or eval(str(recipe), {"Recipe": Recipe})
        assert again == recipe and hash(again) == hash(recipe)
