"""Bytes recorded from TransformerEngine, torchao and DeepSpeed."""

import functools
import json

import numpy as np
import pytest
import safetensors.numpy
from backends import host
from checks import FIELDS, assert_same_bits, assert_same_fields, fields_of
from vectors import vector

import lowprec as lp

CASE_COUNT = 104


@functools.cache
def recorded():
    cases = json.loads(vector("peers.json").read_text())
    assert len(cases) == CASE_COUNT
    return cases, safetensors.numpy.load_file(vector("peers.safetensors"))


def assert_near_deepspeed(got, wanted, label):
    """DeepSpeed is built with approximate division."""
    assert got.keys() == wanted.keys(), label
    for name in wanted:
        assert (got[name].dtype, got[name].shape) == (wanted[name].dtype, wanted[name].shape), label
        if name == "data":
            assert np.mean(got[name] != wanted[name]) <= 0.001, label
        else:
            np.testing.assert_array_max_ulp(got[name], wanted[name], 4)


@pytest.mark.parametrize("index", range(CASE_COUNT))
def test_peer_vector(index, any_backend):
    cases, arrays = recorded()
    case = cases[index]
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in case["options"].items()}
    format = getattr(lp, case["format"])(**options)
    x = any_backend.array(arrays[f"input.{case['input']}"])
    wanted = {name: arrays[key] for name in FIELDS if (key := f"{case['id']}.{name}") in arrays}

    q = lp.quantize(x, format, axis=case["axis"])
    assert any_backend.holds(q.data)
    (assert_same_fields if case["exact"] else assert_near_deepspeed)(
        fields_of(q), wanted, str(case)
    )

    if (gemm_scale := arrays.get(f"{case['id']}.gemm_scale")) is not None:
        gemm = lp.quantize(x, format, axis=case["axis"], scale_layout="gemm")
        assert_same_fields(gemm, wanted | {"scale": gemm_scale}, f"gemm {case}")
        assert_same_bits(host(q.with_scale_layout("gemm").scale), gemm_scale, f"relaid {case}")
