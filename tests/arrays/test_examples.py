"""The examples of results as arrays, at small sizes. Each prints a row for every format."""

import importlib.util

import pytest
from processes import ROOT, run_python

pytestmark = pytest.mark.slow


def run(name, *arguments):
    """By format: the megabytes, and the last figure."""
    rows = map(str.split, run_python(ROOT / "examples" / name, *arguments).splitlines())
    return {row[0]: (float(row[3]), float(row[-1])) for row in rows}


def test_search_recalls_as_much_as_faiss_in_a_quarter_of_the_memory():
    rows = run("search.py", "--count=20000")
    (dense, _), (size, recall) = rows["float32"], rows["int8-row"]
    assert size < 0.26 * dense and recall > 0.97 and rows["int4-g32-fp16"][1] > 0.85
    if importlib.util.find_spec("faiss"):
        assert recall > rows["faiss-8bit"][1] - 0.02


def test_decoding_with_a_packed_cache_stays_near_the_dense_one():
    pytest.importorskip("torch")
    dense, fp8, int4 = run("kv_cache.py", "--prompt=250", "--steps=3").values()
    assert int4[0] < fp8[0] < 0.55 * dense[0] and 0 < fp8[1] < 0.05 < int4[1] < 0.16


def test_adam_trains_in_fp8_and_diverges_in_int8():
    plain, fp8, int8 = run("adam_8bit.py", "--steps=100").values()
    assert fp8[0] < 0.27 * plain[0] and fp8[1] < 1.05 * plain[1]
    assert not int8[1] < 10 * plain[1]  # It may be NaN.
