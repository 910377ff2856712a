"""What the tests of JAX share."""

import re

import numpy as np
import pytest

import lowprec as lp

jax = pytest.importorskip("jax")
P = jax.sharding.PartitionSpec
FIELDS = ("data", "scale", "offset", "global_scale")


def platform_devices(platform):
    if platform == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    return jax.devices(platform)


def values(*shape, dtype="float32"):
    """Each entry along the first axis has its own magnitude, so that mixing them up shows."""
    rng = np.random.default_rng(0)
    sizes = np.arange(1, shape[0] + 1).reshape(-1, *[1] * (len(shape) - 1))
    return (rng.standard_normal(shape) * sizes).astype(dtype)


def contents(result):
    """Everything that a result holds, in a form that `==` compares bit by bit."""
    if result is None:
        return None
    if isinstance(result, lp.QuantizedArray):
        return repr(result), [contents(getattr(result, name)) for name in FIELDS]
    if isinstance(result, lp.QuantizedPair | tuple | list):
        return [contents(part) for part in result]
    array = np.asarray(result)
    return array.dtype.name, array.shape, array.tobytes()


def assert_same(actual, expected):
    same = contents(actual) == contents(expected)  # Kept from pytest, whose diff of bytes is slow.
    assert same, f"{actual!r} differs from {expected!r}"


def every_verb(x, format, **options):
    q = lp.quantize(x, format, **options)
    results = [q, q.dequantize(), lp.fake_quantize(x, format, **options)]
    if x.ndim > 1 and "axis" not in options:
        results.append(lp.quantize_both(x, format, **options))
    return results


def sharded(x, mesh, *spec):
    return jax.device_put(x, jax.sharding.NamedSharding(mesh, P(*spec)))


def host_mesh(axis_type, **sizes):
    """Four host devices. An axis type of "Mixed" makes the first axis explicit."""
    names = {"Mixed": ["Explicit", "Auto"]}.get(axis_type, [axis_type] * len(sizes))
    types = tuple(getattr(jax.sharding.AxisType, name) for name in names)
    devices = np.reshape(jax.devices("cpu")[:4], list(sizes.values()))
    return jax.sharding.Mesh(devices, tuple(sizes), axis_types=types)


def run_and_watch(function, *arguments):
    """The results, and the types of what the program sends between devices, reductions aside."""
    program = jax.jit(function).lower(*arguments).compile()
    moves = r"(?:all-gather|all-to-all|collective-permute|collective-broadcast)(?:-start)?\("
    sent = re.findall(rf"= (\(?\w+\[[\d,]*\])[^=]* {moves}", program.as_text())
    return program(*arguments), set(sent)
