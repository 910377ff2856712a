"""Jitted Flax models beside bfloat16: training GELU MLPs, and a chain of packed layers."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import lowprec as lp
import lowprec.jax as lpj

HIDDEN, INNER, BLOCKS, TOKENS = 4096, 14336, 4, 8192
CHAIN, ROWS = 32, 8
ROUNDS = 7
RECIPES = {"fp8-current": 1.45, "fp8-delayed": 1.45, "fp8-blockwise": 1.3}
PACKED = {"int4": 1.7, "nvfp4": None}
PEER = "jax.numpy FP8"
TOLERANCE = 0.15  # Of the norm. FP8 moves these gradients by about 0.06 of it.


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    """Drawn in bfloat16, weights would have few values, whose rounding errors would add up."""
    layer = nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)
    layer.kernel = nnx.Param(layer.kernel[...].astype(jnp.bfloat16))
    return layer


class Mlps(nnx.Module):
    def __init__(self) -> None:
        rngs = nnx.Rngs(0)
        self.ups = nnx.List([_linear(HIDDEN, INNER, rngs) for _ in range(BLOCKS)])
        self.downs = nnx.List([_linear(INNER, HIDDEN, rngs) for _ in range(BLOCKS)])

    def __call__(self, x: jax.Array) -> jax.Array:
        for up, down in zip(self.ups, self.downs, strict=True):
            x += down(jax.nn.gelu(up(x)))
        return x


def _cast(x: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    scale = jnp.abs(x).max().astype(jnp.float32) / float(jnp.finfo(dtype).max)
    return (x / scale).astype(dtype), scale


def _scaled(a: Any, b: Any, summed: tuple[int, int]) -> jax.Array:
    """Given the codes themselves, XLA uses the FP8 tensor cores."""
    numbers = (summed[:1], summed[1:]), ((), ())
    product = jax.lax.dot_general(a[0], b[0], numbers, preferred_element_type=jnp.bfloat16)
    return product * (a[1] * b[1]).astype(jnp.bfloat16)


def _plain_forward(x: jax.Array, w: jax.Array) -> tuple[jax.Array, Any]:
    saved = _cast(x, jnp.float8_e4m3fn), _cast(w, jnp.float8_e4m3fn)
    return _scaled(*saved, (1, 0)), saved


def _plain_backward(saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, w), cast = saved, _cast(dy, jnp.float8_e5m2)
    return _scaled(cast, w, (1, 1)), _scaled(x, cast, (0, 0))


_plain_fp8 = jax.custom_vjp(lambda x, w: _plain_forward(x, w)[0])
_plain_fp8.defvjp(_plain_forward, _plain_backward)


def training_step(recipe: str | None) -> Callable[[], Any]:
    """It gives the gradients."""
    model = Mlps()
    if recipe == PEER:
        for layer in (*model.ups, *model.downs):
            layer.dot_general = lambda x, w, *_, **__: _plain_fp8(x, w)
    elif recipe:
        lpj.swap_linear(model, recipe)
    graph, state = nnx.split(model)
    x = jax.random.normal(jax.random.key(0), (TOKENS, HIDDEN)).astype(jnp.bfloat16)

    def loss(model: Mlps, x: jax.Array) -> jax.Array:
        return jnp.square(model(x).astype(jnp.float32)).mean()

    @jax.jit
    def compiled(state: Any, x: jax.Array) -> Any:
        model = nnx.merge(graph, state)
        return nnx.grad(loss)(model, x), nnx.state(model, nnx.Not(nnx.Param))

    def step() -> Any:
        nonlocal state
        gradients, changed = compiled(state, x)
        state = nnx.merge_state(state, changed)
        return gradients

    return step


def chain_step(format: str | None, is_packed: bool = True) -> Callable[[], Any]:
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*[_linear(HIDDEN, HIDDEN, rngs) for _ in range(CHAIN)])
    if format and is_packed:
        lpj.quantize_model(model, format)
    elif format:
        model = jax.tree.map(lambda kernel: lp.fake_quantize(kernel, format, axis=0), model)
    leaves, tree = jax.tree.flatten(model)
    x = jax.random.normal(jax.random.key(0), (ROWS, HIDDEN), jnp.bfloat16)
    return functools.partial(jax.jit(lambda x, *leaves: tree.unflatten(leaves)(x)), x, *leaves)


def milliseconds(step: Callable[[], Any], count: int) -> float:
    jax.block_until_ready(step())
    start = time.perf_counter()
    for _ in range(count):
        result = step()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) * 1e3 / count


def measure(steps: dict[Any, Callable[[], Any]], count: int) -> dict[Any, float]:
    """In turns, so that all meet the same clocks."""
    rounds = [[milliseconds(step, count) for step in steps.values()] for _ in range(ROUNDS)]
    return dict(zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _error(name: str, *steps: Callable[[], Any]) -> float:
    own, dense = (jax.tree.leaves(step())[0].astype(jnp.float32) for step in steps)
    if not (error := float(jnp.linalg.norm(own - dense) / jnp.linalg.norm(dense))) < TOLERANCE:
        raise RuntimeError(f"{name} is {error:.3f} of its norm away from the dense model's")
    return error


def _compared(job: str, make: Callable, targets: dict[str, Any], count: int) -> Iterator[dict]:
    steps = {name: make(name) for name in (None, *targets)}
    dense = {name: chain_step(name, False) if name in PACKED else steps[None] for name in targets}
    errors = {name: _error(name, steps[name], dense.pop(name)) for name in targets}
    times = measure(steps, count)
    for name, target in targets.items():
        ratio = times[None] / times[name]
        row = {"ms": times[name], "bfloat16 ms": times[None], "speed-up": ratio}
        goal = {"target": str(target), "met": ratio >= target} if target else {}
        yield {"job": f"{job} {name}", **row, "error": errors[name], **goal}


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    recipes = {**RECIPES, **({PEER: None} if with_peers else {})}
    jobs = ("jax train", training_step, recipes, 5), ("jax chain", chain_step, PACKED, 200)
    for job, make, targets, count in jobs:
        if chosen := {name: own for name, own in targets.items() if wanted(f"{job} {name}")}:
            yield from _compared(job, make, chosen, count)
