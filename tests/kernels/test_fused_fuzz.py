"""The fuzzer's formats, shapes, views and options through the fused functions, GPU against CPU."""

from dataclasses import replace

import numpy as np
import pytest
from backends import host
from checks import Poisoned, assert_same_values
from exact_fusions import FORMULAS, safe_gates, small_integers
from fuzzing import SETUPS, VIEWS, Case, Input, Setup, check_against_reference, pick, vary_kernels
from samples import DTYPES, sample

from lowprec import fused

SHARDS, CASES_PER_SETUP = 16, 3


def draw_setup(rng):
    while True:
        setup = Setup.draw(rng)
        if setup.verb in ("quantize", "both") and setup.dtype != "float64":
            break
    if rng.random() < 0.5 and setup.rank <= 2:  # Mostly as in a model, with rows of every size.
        setup = replace(setup, axis=-1, longest=pick(rng, [64, 1024, 4096, 16384, 20000]))
    return setup


class FusedCase(Case):
    def __init__(self, rng, setup, step, view, weight_dtype):
        """`view` is that of up, or of the residual."""
        super().__init__(rng, setup)
        (x,), self.step, self.sums = self.inputs, step, []
        make = safe_gates if step in FORMULAS else small_integers
        x.stored = make(rng, x.stored.shape, setup.dtype)
        if rng.random() < 0.2:
            x.stored.flat[rng.integers(x.stored.size)] = pick(rng, [np.nan, np.inf, -np.inf])
        shape = Input.stored_shape(x.shape, view)
        other = sample(shape, setup.dtype) if step in FORMULAS else make(rng, shape, setup.dtype)
        self.other = Input(other, x.shape, view)
        weight_view = view if view in ("stepped", "reversed", "shifted") else "contiguous"
        weight = sample(Input.stored_shape(x.shape[-1:], weight_view), weight_dtype)
        self.weight = Input(weight, x.shape[-1:], weight_view)

    def __str__(self):
        return f"{super().__str__()}, {self.step}, {self.other.view}, {self.weight.stored.dtype}"

    def call(self, backend, x, format, options):
        options = options | {"both": self.setup.verb == "both"}
        if self.step in FORMULAS:
            return fused.gated(x, self.other.on(backend), format, activation=self.step, **options)
        weight = self.weight.on(backend)
        if self.step == "norm" or self.setup.noop:
            return fused.rms_norm(x, weight, format, eps=0.0, **options)
        residual, outputs = self.other.on(backend), Poisoned(backend, self.setup.out_shift or 0)
        if "out" in options:
            in_place = self.other.view != "broadcast" and self.step == "residual in place"
            options["out"] = options["out"], residual if in_place else outputs.like(host(x))
        result, summed = fused.rms_norm(x, weight, format, residual=residual, **options)
        outputs.assert_margins_untouched()
        self.sums.append(summed)
        return result


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
def test_fused_on_the_gpu_against_the_cpu(shard, request):
    vary_kernels(request, shard)
    failures = []
    for number in range(shard, max(SETUPS // 2, SHARDS), SHARDS):
        rng = np.random.default_rng(number)
        setup = draw_setup(rng)
        step = pick(rng, [*FORMULAS, "norm", "norm", "residual", "residual in place"])
        view = pick(rng, [setup.view, setup.view, pick(rng, VIEWS)])
        weight_dtype = pick(rng, [setup.dtype, pick(rng, DTYPES)])
        for index in range(CASES_PER_SETUP):
            case = FusedCase(rng, setup, step, view, weight_dtype)
            try:
                check_against_reference(case)
                for summed in case.sums:
                    assert_same_values(summed, case.sums[-1], "the sum")
            except Exception as error:
                failures.append(f"case {number}.{index}: {case}\n{type(error).__name__}: {error}")
                break
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
