"""Random formats, shapes, views and options, and the checks that the fuzzers make of them."""

import contextlib
import importlib
import math
import os
from dataclasses import dataclass, replace

import numpy as np
import pytest
import reference
from backends import CUPY, NUMPY, OLDER_GPUS, host
from checks import (
    Poisoned,
    assert_follows_formulas,
    assert_same_fields,
    assert_same_values,
    fields_of,
    rebuilt,
)
from cpus import on_reference
from samples import DTYPES, VALUE_KINDS, awkward

import lowprec as lp

SHARDS, CASES_PER_SETUP = 64, 16
CASES = int(os.environ.get("LOWPREC_FUZZ_CASES", 5120))
SETUPS = math.ceil(CASES / CASES_PER_SETUP)
VIEWS = ["contiguous"] * 5 + [
    "transposed",
    "stepped",
    "reversed",
    "broadcast",
    "cropped",
    "shifted",
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_format(rng):
    format = draw_unrotated(rng)
    with contextlib.suppress(ValueError):  # Not every block suits every run.
        return replace(format, hadamard=pick(rng, [None] * 9 + [16, 32, 64, 128]))
    return format


def draw_split(rng, bits, standard):
    exponent = rng.integers(bits)
    return pick(rng, standard) if rng.random() < 0.7 else f"e{exponent}m{bits - 1 - exponent}"


def draw_unrotated(rng):
    family = pick(rng, ["int"] * 8 + ["fp8"] * 6 + ["mx"] * 6 + ["nvfp4"] * 4 + ["nf4"])
    lengths = [8, 16, 24, 32, 64, 96, 128, 128, 136, 256, 512, 4096]
    if family == "nf4":
        return lp.NF4(pick(rng, [*lengths, "row"]))
    if family == "int":
        rule = pick(rng, ["standard", "standard", "zero_point", "deepspeed", "integer"])
        symmetric = {"zero_point": False, "integer": True}.get(rule, pick(rng, [True, False]))
        narrow = ["float16", "bfloat16"] if rule in ("standard", "zero_point") else []
        bits, dtype = pick(rng, [4, 8] * 3 + [2, 3, 5, 6, 7]), pick(rng, ["float32"] * 2 + narrow)
        whole = ["tensor"] * 3 * (symmetric and dtype == "float32")
        return lp.Int(bits, pick(rng, [*lengths, "row", *whole]), symmetric, rule, dtype)
    if family == "fp8":
        square = pick(rng, [32, 64, 128])
        block = pick(rng, ["tensor", "tensor", "row", (1, pick(rng, lengths)), (square, square)])
        element, epsilon = draw_split(rng, 8, ["e4m3", "e5m2"]), pick(rng, [0, 0, 0, 1e-12, 0.5])
        return lp.FP8(element, block, pick(rng, [True, False]), epsilon)
    if family == "mx":
        bits, standard = pick(rng, [(8, ["e4m3", "e5m2"]), (6, ["e2m3", "e3m2"]), (4, ["e2m1"])])
        name = f"mxfp{bits}-{draw_split(rng, bits, standard)}" if rng.random() < 0.9 else "mxint8"
        return lp.Format.parse(f"{name}-{pick(rng, ['floor', 'ceil', 'even', 'rceil'])}")
    return lp.NVFP4(pick(rng, [(1, 16), (16, 16)]))


@dataclass(frozen=True)
class Setup:
    format: lp.Format
    verb: str
    dtype: str
    restored_dtype: str
    rank: int
    axis: int
    view: str
    sizes: str  # "round" (multiples of 32), "eights" (odd multiples of 8) or "odd".
    longest: int  # The blocked axis is from half this long to this long.
    layout: str
    scaling: str  # "current", "delayed", "number", or the dtype of an amax array.
    seed: str | None
    out_shift: int | None
    noop: str | None
    choice: str  # How scales come: by "rule", "search", "weighted" search, or "given".
    batch_dims: int = 0

    @classmethod
    def draw(cls, rng):
        format = draw_format(rng)
        verb = pick(rng, ["quantize"] * 4 + ["both", "both", "fake", "fake", "many", "many both"])
        rank = pick(rng, [2, 2, 2, 3, 4] + [1] * ("both" not in verb))
        scalings = ["current"]
        takes_given = not (format.hadamard and "both" in verb)
        if reference.takes_amax(format) and takes_given:
            scalings += ["current", "number", pick(rng, DTYPES)]
            is_standard = reference.element_of(format) in ("e4m3", "e5m2") and not format.hadamard
            scalings += ["delayed"] * 2 * is_standard
        scaling, choices = pick(rng, scalings), ["rule"] * 5
        if reference.block_of(format) != "tensor":
            choices += ["search"] + ["search", "weighted", "given"] * ("both" not in verb)
        elif scaling == "current" and takes_given:
            choices += ["given"] * 3
        dtype = pick(rng, ["bfloat16", *DTYPES])
        out_shift = pick(rng, [None, None, 0, 0, 1])
        setup = cls(
            format,
            verb,
            dtype,
            pick(rng, [dtype, pick(rng, DTYPES)]),
            rank,
            -int(rng.integers(1, min(rank, 2 if reference.is_square(format) else 4) + 1)),
            pick(rng, VIEWS),
            pick(rng, ["round", "round", "eights", "odd", "odd"]),
            pick(
                rng,
                {1: [64, 512, 40000], 2: [64, 256, 256, 512, 4096], 3: [64, 256], 4: [64]}[rank],
            ),
            pick(rng, ["compact", "gemm"]),
            scaling,
            pick(rng, [None] * 4 + ["int", "state"]),
            out_shift,
            None if out_shift is None else pick(rng, [None] * 3 + ["bool", "int32", "float32"]),
            pick(rng, choices),
        )
        if not reference.takes_amax(format) or setup.scaling == "delayed":
            return setup
        spans_matrix = "both" in verb or reference.is_square(format)
        most = rank + min(-2 if spans_matrix else -1, -1 if "both" in verb else setup.axis)
        return replace(setup, batch_dims=pick(rng, range(max(most, 0) + 1)))

    def draw_shape(self, rng):
        def size(longest):
            count = int(rng.integers(longest // 2, longest))
            return {"round": count // 32 * 32 + 32, "eights": count // 16 * 16 + 8}.get(
                self.sizes, count | 1
            )

        shape = [pick(rng, [2, 3]) for _ in range(self.rank)]
        is_small = self.rank <= 3 and self.longest <= 256 and self.axis >= -2
        for axis in range(-min(self.rank, 2), 0):
            shape[axis] = size(pick(rng, [8, 32, 256 if is_small else 32]))
        shape[self.axis] = size(self.longest if self.axis >= -2 else 64)
        return tuple(shape)


@dataclass
class Input:
    """An array as it lies in memory, and the way to the strided view that gets quantized."""

    stored: np.ndarray
    shape: tuple
    view: str

    @staticmethod
    def stored_shape(shape, view):
        return {
            "transposed": (*shape[:-2], *shape[-2:][::-1]),
            "stepped": (*shape[:-1], shape[-1] * 2),
            "broadcast": (1, *shape[1:]),
            "cropped": (*shape[:-1], shape[-1] + 32),
            "shifted": (math.prod(shape) + 1,),
        }.get(view, shape)

    @classmethod
    def draw(cls, rng, setup):
        shape = setup.draw_shape(rng)
        stored_shape = cls.stored_shape(shape, setup.view)
        kind, finite = pick(rng, VALUE_KINDS), rng.random() < 0.75
        return cls(awkward(rng, stored_shape, setup.dtype, kind, finite), shape, setup.view)

    def on(self, backend):
        x = backend.array(self.stored)
        match self.view:
            case "transposed" if x.ndim > 1:
                return x.swapaxes(-1, -2)
            case "stepped":
                return x[..., ::2]
            case "reversed":
                return x[::-1]
            case "broadcast":
                return importlib.import_module(backend.framework).broadcast_to(x, self.shape)
            case "cropped":
                return x[..., : self.shape[-1]]
            case "shifted":
                return x[1:].reshape(self.shape)
        return x


class Case:
    def __init__(self, rng, setup):
        self.setup = setup
        count = pick(rng, [2, 3]) if "many" in setup.verb else 1
        self.inputs = [Input.draw(rng, setup) for _ in range(count)]
        self.amax = pick(rng, [0, 1e-40, 0.37, 2.5, 448, 6e4, math.inf, math.nan, rng.random()])
        self.multiplier = float(2 ** rng.uniform(-20, 20))
        self.past = pick(rng, [1, 0])  # With none, a delayed cast measures.
        self.seed, self.calls = (int(n) for n in rng.integers(0, 2**64, 2, np.uint64))
        self.skip = setup.noop is not None and rng.random() < 0.25
        if setup.scaling in DTYPES:
            self.amax = np.array(self.amax).astype(setup.scaling)
        self.arrays = [self.draw_arrays(rng, item) for item in self.inputs]

    def draw_arrays(self, rng, item):
        """The options that hold an array for each input."""
        setup = self.setup
        if setup.choice == "weighted":
            weights = rng.lognormal(0, 2, item.shape[setup.axis]) * (rng.random() < 0.95)
            return {"importance": weights.astype(setup.restored_dtype)}
        if setup.choice != "given":
            return {}
        with np.errstate(all="ignore"):
            like = (item.on(NUMPY) * pick(rng, [1, 0.7, -1.5])).astype(setup.dtype)
        if rng.random() < 0.3:
            like = awkward(rng, item.shape, setup.dtype, "any bits")
        axis = -1 if "both" in setup.verb else setup.axis
        q = lp.quantize(like, setup.format, axis=axis, batch_dims=setup.batch_dims)
        scale = q.scale if q.scale.dtype == np.uint8 or rng.random() < 0.8 else -q.scale
        return {"scale": scale} | ({} if q.offset is None else {"offset": q.offset})

    def amax_for(self, item):
        """An array has a different value for each stacked tensor."""
        if self.setup.scaling not in DTYPES or not self.setup.batch_dims:
            return self.amax
        stack = item.shape[: self.setup.batch_dims]
        factors = 1 / np.arange(1, math.prod(stack) + 1).reshape(stack)
        return (float(self.amax) * factors).astype(self.setup.scaling)

    def __str__(self):
        shapes = [item.shape for item in self.inputs]
        return f"{self.setup}, shapes {shapes}, amax {self.amax}, skip {self.skip}"

    def run(self, backend, outs=None):
        """The results, one for each input, and the state that they leave."""
        setup, options, states = self.setup, {"scale_layout": self.setup.layout}, []
        options["batch_dims"] = setup.batch_dims
        xs = [item.on(backend) for item in self.inputs]
        formats = [setup.format] * len(xs)
        options["search"] = setup.choice in ("search", "weighted")
        for name in self.arrays[0]:
            arrays = [backend.array(each[name]) for each in self.arrays]
            options[name] = arrays if "many" in setup.verb else arrays[0]
        if setup.scaling == "delayed":
            states = [lp.DelayedScaling(setup.format, history=2, like=x) for x in xs]
            formats = list(states)
            for state in states:
                scale = self.multiplier if self.past else 1
                state.load_state_dict({"scale": scale, "amax_history": [0.5, self.past]})
        elif setup.scaling != "current":
            amaxes = [self.amax_for(item) for item in self.inputs]
            amaxes = amaxes if setup.scaling == "number" else list(map(backend.array, amaxes))
            options["amax"] = amaxes if "many" in setup.verb else amaxes[0]
        if setup.seed:
            options |= {"rounding": "stochastic", "seed": self.seed}
        if setup.seed == "state":
            options["seed"] = lp.RandomState(0, like=xs[0])
            options["seed"].load_state_dict({"seed": self.seed, "calls": self.calls})
            states.append(options["seed"])
        if outs is not None:
            options["out"] = outs if "many" in setup.verb else outs[0]
            if setup.noop:
                options["noop"] = backend.array(np.array(self.skip, setup.noop))
        if "both" not in setup.verb:
            options["axis"] = setup.axis
        if "many" in setup.verb:
            results = lp.quantize_many(xs, formats, both="both" in setup.verb, **options)
        else:
            results = [self.call(backend, xs[0], formats[0], options)]
        return results, [state.state_dict() for state in states]

    def call(self, backend, x, format, options):
        verbs = {"quantize": lp.quantize, "both": lp.quantize_both, "fake": lp.fake_quantize}
        return verbs[self.setup.verb](x, format, **options)

    def run_as_drawn(self, backend):
        if self.setup.out_shift is None:
            return self.run(backend)
        outputs = Poisoned(backend, self.setup.out_shift)
        outcome = self.run(backend, [outputs.like(model) for model in self.run(NUMPY)[0]])
        outputs.assert_untouched() if self.skip else outputs.assert_margins_untouched()
        return outcome


def halves(result):
    return list(result) if isinstance(result, lp.QuantizedPair) else [result]


def check_against_reference(case, backend=CUPY):
    results, states = case.run_as_drawn(backend)
    with on_reference():
        wanted_results, wanted_states = case.run_as_drawn(NUMPY)
    assert repr(states) == repr(wanted_states)  # NaN equals NaN as text.
    if case.skip:
        return
    for result, wanted in zip(results, wanted_results, strict=True):
        if case.setup.verb == "fake":
            assert_same_values(result, wanted)
            continue
        for half, wanted_half in zip(halves(result), halves(wanted), strict=True):
            assert_same_fields(half, wanted_half, repr(half))
        dtype = case.setup.restored_dtype
        with on_reference():
            values = wanted_half.dequantize(dtype)
        assert_same_values(half.dequantize(dtype), values, "dequantized")


def check_cpu_against_formulas(case):
    setup, (results, _) = case.setup, case.run_as_drawn(NUMPY)
    if case.skip or setup.seed or setup.scaling == "delayed" or setup.choice != "rule":
        return
    for item, result in zip(case.inputs, results, strict=True):
        x, amax = host(item.on(NUMPY)), None if setup.scaling == "current" else case.amax_for(item)
        for index in np.ndindex(x.shape[: setup.batch_dims]):
            own = amax[index] if np.ndim(amax) else amax
            for half in halves(result):
                check_one_tensor(setup, half[index], x[index], own)


def check_one_tensor(setup, result, x, amax):
    if setup.verb == "fake":
        assert_same_values(result, reference.round_trip(x, setup.format, setup.axis, amax))
        return
    assert_follows_formulas(result, x, amax)
    wanted = reference.round_trip(x, setup.format, result.axis, amax, setup.restored_dtype)
    assert_same_values(result.dequantize(setup.restored_dtype), wanted, "dequantized")


def fuzz(check, shard, cases_per_setup):
    """Report the first failure of every setup, so that one run shows all that is wrong."""
    if shard >= SETUPS:
        pytest.skip("LOWPREC_FUZZ_CASES leaves this shard no cases")
    failures = []
    for number in range(shard, SETUPS, SHARDS):
        rng = np.random.default_rng(number)
        setup = Setup.draw(rng)
        for index in range(cases_per_setup):
            case = Case(rng, setup)
            try:
                check(case)
            except Exception as error:
                failures.append(f"case {number}.{index}: {case}\n{type(error).__name__}: {error}")
                break
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)


def vary_kernels(request, shard):
    """Small arrays take the paths of large ones too, and this GPU those of older ones."""
    if shard % 3:
        request.getfixturevalue("large_walks")
    if shard % 8 == 2:
        request.getfixturevalue("wide_indices")
    if shard % 4 == 3:
        request.getfixturevalue("as_ptx")(OLDER_GPUS[shard // 4 % len(OLDER_GPUS)])


# The leading dimensions of a and of b, in a product.
BROADCASTS = [((), ())] * 5 + [
    ((3,), ()),
    ((3,), (3,)),
    ((), (2,)),
    ((2, 1), (3,)),
    ((2, 2), (2, 1)),
]


def draw_ends(rng, shape, whole, unit=1):
    """Offsets, with empty groups, and now and then with ends out of range or out of order."""
    ends = rng.integers(-3, whole + 4, shape) // unit * unit
    ends[rng.random(shape) < 0.2] = ends[0]
    return np.sort(ends) if rng.random() < 0.8 else ends


def placed(backend, values, shift=0, spare=0):
    """At the end of its memory, `shift` elements off alignment, with `spare` after each row."""
    *leading, length = values.shape or (1,)
    wide = np.full((*leading, length + spare), np.nan if spare else 0, values.dtype)
    wide[..., :length] = values
    flat = backend.array(np.concatenate([np.zeros(shift, values.dtype), wide.reshape(-1)]))
    return (
        flat[shift:].reshape(wide.shape)[..., :length] if values.shape else flat[shift:].reshape(())
    )


def placed_fields(backend, q, shifts):
    return rebuilt(
        q, **{name: placed(backend, f, shifts[name]) for name, f in fields_of(q).items()}
    )
