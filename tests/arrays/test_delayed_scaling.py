"""`DelayedScaling`."""

import copy
import json

import numpy as np
import pytest
import reference
from backends import host, overwrite
from checks import assert_same_fields, assert_same_values
from samples import sample

import lowprec as lp

f32 = np.float32


class Model:
    """The rule in the docstring of `DelayedScaling.update`."""

    def __init__(self, format, history, margin=0, algorithm="max"):
        self.format, self.margin, self.algorithm = lp.Format.parse(format), margin, algorithm
        self.s, self.h = f32(0), np.zeros(history, f32)

    def multiplier(self, a):
        top = reference.largest(self.format.element) * f32(2.0**-self.margin)
        s = np.clip(top / max(a, f32(self.format.epsilon)), f32(2.0**-126), reference.MAX)
        return reference.clear_mantissa(s) if self.format.power_of_two else s

    @np.errstate(all="ignore")
    def cast(self, x):
        self.h[0] = np.maximum(self.h[0], a := np.abs(x).max())
        if not self.s and not np.isfinite(a):
            return {"data": np.zeros(x.shape, np.uint8), "scale": f32("nan")}
        s = self.s or (self.multiplier(a) if a else f32(1))
        return {"data": reference.fp8_codes(x, self.format.element, s), "scale": 1 / s}

    @np.errstate(all="ignore")
    def update(self):
        if self.h[0] == 0:
            return
        a = self.h[np.isfinite(self.h)].max(initial=0) if self.algorithm == "max" else self.h[0]
        if np.isfinite(a) and a > 0:
            self.s = self.multiplier(a)
        self.h = np.roll(self.h, -1)
        self.h[0] = 0


@pytest.mark.parametrize(
    "arguments",
    [
        ("fp8", 3),
        ("fp8", 1),
        ("fp8", 1500, 2),
        ("fp8", 3, 0, "most_recent"),
        ("fp8-e5m2-pow2-eps0.01", 4, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("start", [[], [0, np.inf, 0, np.nan, 448]], ids=["at once", "late"])
def test_steps_follow_the_rule(backend, arguments, start):
    scaling, model = lp.DelayedScaling(*arguments), Model(*arguments)
    peaks = [*start, 1, 300, 0.02, np.inf, 0.5, np.nan, 0, 0, 0, 0, 1e-44, 1e-44, 3e38, 2]
    for step, peak in enumerate(peaks):
        x = sample(seed=step)
        x = (x / np.abs(x).max() * f32(peak if np.isfinite(peak) else 1)).astype(f32)
        x[-1, -1] = -peak
        for part in (x, x / 2):  # The smaller amax of a second cast must not replace the first.
            q = lp.quantize(backend.array(part), scaling)
            assert q.format == model.format
            assert_same_fields(q, model.cast(part), f"step {step}")
        assert_same_values(scaling.amax_history, model.h, f"history at step {step}")
        scaling.update()
        model.update()
        assert_same_values(scaling.scale, model.s, f"scale after step {step}")


@pytest.mark.parametrize("size", [1e-6, 1e4])
@pytest.mark.parametrize("shape", [(35, 131), (1100, 512)])
def test_a_cast_with_no_history_measures_its_own_input(backend, size, shape):
    x, scaling = backend.array(sample(shape) * f32(size)), lp.DelayedScaling()
    scaling.update()
    for part in (x, x[:9] / 100, x.T):
        assert_same_fields(lp.quantize(part, scaling), lp.quantize(part, "fp8"))
    for ours, current in zip(*(lp.quantize_both(x, f) for f in (scaling, "fp8")), strict=True):
        assert_same_fields(ours, current)
    assert_same_values(scaling.amax_history[0], lp.amax(x))


def test_a_state_that_is_reset_measures_again(backend):
    scaling, x = lp.DelayedScaling(history=3), backend.array(sample())
    # The second is what releases stored after a step that could set no scale.
    for first in (scaling.state_dict(), {"scale": 1.0, "amax_history": [2, 0, np.inf]}):
        for _ in range(3):
            host(lp.quantize(x, scaling).scale)
            scaling.update()
        scaling.load_state_dict(first)
        assert_same_fields(lp.quantize(x / 1e6, scaling), lp.quantize(x / 1e6, "fp8"))
    scaling.load_state_dict({"scale": 1.0, "amax_history": [0, 0, 448]})
    assert host(lp.quantize(x / 1e6, copy.deepcopy(scaling)).scale) == 1


def test_a_step_with_no_cast_forgets_nothing(backend):
    scaling, x = lp.DelayedScaling(history=3), backend.array(np.full(8, 896, f32))
    lp.quantize(x, scaling)
    for _ in range(5):
        scaling.update()
    lp.quantize(x / 100, scaling)
    scaling.update()
    assert host(scaling.scale) == 0.5


def test_an_earlier_result_outlives_updates(backend):
    scaling, x = lp.DelayedScaling(), backend.array(sample())
    q = lp.quantize(x, scaling)
    before = host(q.dequantize())
    scaling.update()
    lp.quantize(2 * x, scaling)
    scaling.update()
    assert host(scaling.scale) * host(q.scale) == pytest.approx(0.5)
    assert_same_values(q.dequantize(), before)


def test_it_is_accepted_by_every_verb(backend):
    x = sample()
    wanted = Model("fp8", 1).cast(x)
    scalings = [lp.DelayedScaling(history=1) for _ in range(3)]
    row, column = lp.quantize_both(backend.array(x), scalings[0])
    assert_same_fields(row, wanted)
    assert_same_fields(column, wanted | {"data": wanted["data"].T})
    assert_same_values(lp.fake_quantize(backend.array(x), scalings[1]), row.dequantize())
    whole, half = lp.quantize_many(map(backend.array, (x, x / 2)), scalings[2])
    assert_same_fields(whole, wanted)
    assert_same_fields(half, Model("fp8", 1).cast(x / 2))
    for scaling in scalings:
        assert host(scaling.amax_history).tolist() == [np.abs(x).max()]


def test_state_is_updated_in_place_and_can_be_all_reduced(backend):
    scaling = lp.DelayedScaling(history=2, like=backend.array(sample()))
    scale, history = scaling.scale, scaling.amax_history
    assert backend.holds(scale)
    overwrite(history[:1], 896)
    scaling.update()
    assert (host(scale), host(history).tolist()) == (0.5, [0, 896])


def test_state_saves_and_restores_exactly(backend):
    x, first = backend.array(sample()), lp.DelayedScaling(history=3)
    for _ in range(2):
        lp.quantize(x, first)
        first.update()
    saved = json.loads(json.dumps(first.state_dict()))
    for second in (lp.DelayedScaling(history=3), lp.DelayedScaling(history=3, like=x)):
        second.load_state_dict(saved)
        assert second.state_dict() == saved
        assert_same_fields(lp.quantize(x, second), lp.quantize(x, first))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "fp8-1x128"}, "per-tensor FP8"),
        ({"format": "nvfp4"}, "per-tensor FP8"),
        ({"history": 0}, "history is 0"),
        ({"margin": "1"}, "margin is '1'"),
        ({"algorithm": "mean"}, "'max' or 'most_recent'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        lp.DelayedScaling(**arguments)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"scale": 1.0}, "state_dict"),
        ({"scale": 0.0, "amax_history": [0, 0]}, "above 0"),
        ({"scale": 1.0, "amax_history": [0]}, "same history="),
    ],
)
def test_a_bad_state_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        lp.DelayedScaling(history=2).load_state_dict(state)
