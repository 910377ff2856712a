"""Sharded arrays under jit, on four host devices, against the same calls on NumPy arrays."""

import dataclasses
import re

import numpy as np
import pytest
from jax_helpers import assert_same, every_verb, host_mesh, run_and_watch, sharded, values

import lowprec as lp
from lowprec import interop
from lowprec.core.operations import Quantize
from lowprec.jax.bridge import local
from lowprec.jax.bridge.cuts import cuts_of

jax = pytest.importorskip("jax")
P = jax.sharding.PartitionSpec
AB = ("a", "b")


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    return host_mesh(request.param, a=2, b=2)


@pytest.fixture
def shapes_run(monkeypatch):
    """The shapes of the tasks that reach the backend."""
    shapes, run = set(), local._on

    def noting(platform, step, inputs):
        shapes.add(step.shape)
        return run(platform, step, inputs)

    monkeypatch.setattr(local, "_on", noting)
    return shapes


@pytest.mark.parametrize(
    ("format", "shape", "spec", "options"),
    [
        ("mxfp4", (64, 64), ("b", "a"), {}),
        ("nvfp4", (2, 32, 24), (None, AB), {"axis": -1}),  # Rows end in half a block.
        ("nvfp4-16x16", (32, 64), ("a", "b"), {"amax": 3.0}),
        ("nvfp4-had32", (64, 64), ("a", "b"), {}),
        ("fp8", (4, 6, 8), ("a", None, "b"), {"batch_dims": 1}),
        ("int8-tensor", (8,), (AB,), {}),
        ("int4-g32-asym", (64, 3, 6), ("a", None, "b"), {"axis": 0, "search": True}),
        ("int8-row", (8, 20), ("b",), {"axis": -1}),
        ("mxfp8", (256, 40), ("a",), {"axis": -1, "scale_layout": "gemm"}),
        ("fp8-1x32", (64, 64), ("a", "b"), {"scale_layout": "gemm"}),
        ("fp8-32x32", (256, 256), ("a", "b"), {"scale_layout": "gemm"}),
    ],
)
def test_shards_are_quantized_where_they_lie(mesh, shapes_run, format, shape, spec, options):
    x = values(*shape, dtype="bfloat16")
    spread = sharded(x, mesh, *spec)
    results, sent = run_and_watch(lambda x: every_verb(x, format, **options), spread)
    jax.block_until_ready(results)
    assert not sent
    assert {tuple(sorted(own)) for own in shapes_run} == {
        tuple(sorted(spread.sharding.shard_shape(shape)))
    }
    assert all(own.sharding.is_equivalent_to(spread.sharding, x.ndim) for own in results[1:3])
    assert_same(results, every_verb(x, format, **options))


@pytest.mark.parametrize(
    ("format", "shape", "options"),
    [
        ("mxfp8", (32, 96), {}),
        ("int3-g32", (8, 72), {}),
        ("int8-row", (8, 8), {}),
        ("fp8-had16", (8, 16), {}),
        ("nvfp4", (64, 128), {"scale_layout": "gemm"}),
        ("fp8-1x32", (6, 64), {"scale_layout": "gemm", "axis": -1}),
        ("fp8-32x32", (64, 64), {"scale_layout": "gemm"}),
        ("nvfp4", (32, 32), {"rounding": "stochastic", "seed": 5}),
    ],
)
def test_shards_that_cannot_work_alone_give_the_same_bytes(mesh, format, shape, options):
    x = values(*shape)
    spread = sharded(x, mesh, "a", "b")
    results, sent = run_and_watch(lambda x: every_verb(x, format, **options), spread)
    assert sent
    assert_same(results, every_verb(x, format, **options))


def test_only_the_dimension_that_cuts_blocks_is_gathered(mesh, shapes_run):
    q = lp.quantize(sharded(values(8, 32), mesh, "a", "b"), "mxfp8")
    jax.block_until_ready(q)
    assert shapes_run == {(4, 32)}
    assert_same(q, lp.quantize(values(8, 32), "mxfp8"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_one_shards_odd_value_reaches_the_scale_of_all(dtype):
    def verbs(x):
        formats = ("nvfp4", "fp8", "int8-tensor")
        results = [lp.quantize(x, format) for format in formats]
        return results, lp.amax(x), lp.quantize(x, "int8-tensor", amax=2.0)

    mesh, compiled = host_mesh("Auto", a=4), jax.jit(verbs)
    for odd in (-np.nan, np.inf, -1e-39):
        x = np.zeros((4, 16), dtype)
        x[2, 3] = odd
        with jax.enable_x64(dtype == "float64"):
            assert_same(compiled(sharded(x, mesh, "a")), verbs(x))


def test_given_arrays_are_cut_with_the_values(mesh):
    def verbs(x, importance, amax):
        searched = lp.quantize(x, "int4-g32-asym", search=True, importance=importance)
        again = lp.quantize(x, searched.format, scale=searched.scale, offset=searched.offset)
        return (
            searched,
            again,
            lp.quantize(x, "nvfp4", amax=amax, batch_dims=1),
            lp.amax(x, hadamard=16),
        )

    x, others = values(4, 64), (np.abs(values(64)), np.float32([1, 2, 3, 4]))
    results, sent = run_and_watch(verbs, sharded(x, mesh, "a", "b"), *others)
    assert not sent
    assert_same(results, verbs(x, *others))


def test_vmap_scan_and_grad_leave_shards_in_place(mesh):
    def transformed(xs):
        qs = jax.vmap(lambda x: lp.quantize(x, "nvfp4"))(xs)
        gradient = jax.grad(lambda x: (lp.fake_quantize(x, "fp8") ** 2).sum())(xs)
        return qs, jax.lax.map(lp.dequantize, qs), gradient, jax.vmap(lp.amax)(xs)

    xs = values(3, 4, 32)
    with jax.set_mesh(mesh):
        results, sent = run_and_watch(transformed, sharded(xs, mesh, None, "a", "b"))
    q = lp.quantize(xs, "nvfp4", batch_dims=1)
    assert not sent
    assert_same(results, [q, q.dequantize(), 2 * lp.fake_quantize(xs, "fp8"), abs(xs).max((1, 2))])


def test_shardings_that_only_the_compiler_knows(shapes_run):
    """One traced step serves two shardings, of which one splits a mesh axis and one is uneven."""
    mesh = host_mesh("Auto", a=4)

    def verbs(x):
        def spread(x, *spec):
            return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P(*spec)))

        views = spread(x.reshape(24, 32), "a").reshape(2, 12, 32), spread(x, None, None, "a")
        uneven = spread(x.reshape(6, 128) * 2, "a")
        return [lp.quantize(own, "nvfp4") for own in (*views, uneven)]

    x = values(2, 12, 32)
    results = jax.block_until_ready(jax.jit(verbs)(x))
    assert (1, 6, 32) in shapes_run
    assert_same(results, [lp.quantize(own, "nvfp4") for own in (x, x, x.reshape(6, 128) * 2)])


def test_meshes_of_mixed_and_partly_manual_axes():
    x, mesh = values(32, 32), host_mesh("Mixed", a=2, b=2)
    results, sent = run_and_watch(lambda x: every_verb(x, "nvfp4"), sharded(x, mesh, "a", "b"))
    assert not sent
    assert_same(results, every_verb(x, "nvfp4"))
    for axis_type in ("Auto", "Explicit"):
        mesh = host_mesh(axis_type, a=2, b=2)
        specs = {"in_specs": P("a"), "out_specs": P("a"), "axis_names": {"a"}}
        mapped = jax.shard_map(lambda x: lp.fake_quantize(x, "int4-g16"), mesh=mesh, **specs)
        assert_same(jax.jit(mapped)(sharded(x, mesh, "a", "b")), lp.fake_quantize(x, "int4-g16"))


def test_a_program_may_have_two_meshes_or_an_abstract_one():
    def both(*xs):
        return [lp.quantize(x, "mxfp8") for x in xs]

    x, square, line = values(4, 64), host_mesh("Auto", a=2, b=2), host_mesh("Auto", c=4)
    assert_same(jax.jit(both)(sharded(x, square, "b", "a"), sharded(x, line, "c")), both(x, x))
    like = jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=jax.NamedSharding(line.abstract_mesh, P("c"))
    )
    lowered = jax.jit(both).trace(like).lower(lowering_platforms=("cpu",))
    assert lowered.out_info[0].shape == x.shape


def test_products_of_explicitly_sharded_results():
    mesh, format = host_mesh("Explicit", a=2, b=2), "mxfp8-had32"

    def products(x, w):
        q = lp.quantize(w, format)
        return x @ q.T, lp.quantize(x, format) @ q.T, lp.quantize(x, "fp8") @ w.T

    x, w = values(8, 64), values(16, 64)
    with jax.set_mesh(mesh):
        results = jax.jit(products)(sharded(x, mesh, "a", "b"), sharded(w, mesh, "a", "b"))
    for result, expected in zip(results, products(x, w), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-2)


def test_sharded_results_are_indexed_reshaped_and_joined(mesh):
    def parts(x, whole):
        q, turned = lp.quantize(x, "mxfp4"), lp.quantize(x, "fp8", axis=0)
        joined = lp.concatenate([q, lp.quantize(whole, "mxfp4")])
        return (
            q[1],
            q[1:4, 32:],
            q.reshape(-1, 32),
            q.T.reshape(2, 32, 8),
            turned.reshape(-1),
            joined,
        )

    x = values(8, 64)
    assert_same(jax.jit(parts)(sharded(x, mesh, "a", "b"), sharded(x, mesh)), parts(x, x))


def test_the_frameworks_own_product_takes_any_shardings(mesh):
    """The route that many tokens take on a GPU."""
    x, product = values(8, 8), interop.framework_named("jax").product
    spread = sharded(x, mesh, "a", "b"), sharded(x, mesh, "b", "a")
    np.testing.assert_allclose(product(*spread), x @ x, atol=1e-3)


def test_an_unknown_operand_or_setting_is_not_cut():
    @dataclasses.dataclass(frozen=True, eq=False)
    class Normalizing(Quantize):
        epsilon: float = 1e-6

    settings = lp.MXFP8()._scheme, "float32", (-1,)
    assert cuts_of(Quantize(*settings), (4, 64), False).pieces == (4, 2)
    assert cuts_of(Quantize(*settings, given=(("bias", "float32"),)), (4, 64), False) is None
    assert cuts_of(Normalizing(*settings, epsilon=1.0), (4, 64), False) is None


def spread_weights(q, mesh, *spec):
    """A scale that has one entry along a dimension is not cut there."""

    def own(field):
        return sharded(field, mesh, *[a if n > 1 else None for a, n in zip(spec, field.shape)])  # noqa: B905

    return jax.tree.map(own, q)


@pytest.mark.parametrize("format", ["int4-g32-asym", "nvfp4", "fp8-row", "fp8-32x32"])
@pytest.mark.parametrize(
    ("of_x", "of_w", "shard"),
    [
        ((), (AB,), (8, 128, 32)),
        ((None, AB), (None, AB), (8, 32, 128)),
        (("a", "b"), (None, "b"), (4, 64, 128)),
        ((None, "a"), ("b", "a"), (8, 64, 64)),
    ],
)
def test_each_device_multiplies_its_shard(mesh, shapes_run, format, of_x, of_w, shard):
    x, bias, q = values(8, 128), values(128), lp.quantize(values(128, 128), format)
    arrays = sharded(x, mesh, *of_x), spread_weights(q, mesh, *of_w), sharded(bias, mesh)
    y, sent = run_and_watch(lambda x, q, bias: lp.matmul(x, q.T, bias=bias), *arrays)
    assert not sent and shapes_run == {shard}
    np.testing.assert_allclose(y, x @ q.dequantize().T + bias, rtol=1e-4, atol=0.05)


@pytest.mark.parametrize("of_w", [(AB,), (None, AB)])
def test_neither_pass_gathers_a_weight_that_is_cut_as_the_tokens_are(mesh, of_w):
    x, q = values(8, 128), lp.quantize(values(128, 128), "int4-g32")
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda x, q: jax.numpy.square(x @ q.T).sum())
        dx, sent = run_and_watch(gradient, sharded(x, mesh, AB), spread_weights(q, mesh, *of_w))
    assert not any("u8" in type for type in sent)
    expected = 2 * x @ q.dequantize().T @ q.dequantize()
    np.testing.assert_allclose(dx, expected, atol=1e-4 * abs(expected).max())


def test_sharded_experts_multiply_where_they_lie(mesh):
    x, q = values(8, 64), lp.quantize(values(3, 32, 64), "mxfp4")
    ends, bias = np.int32([2, 2, 7]), values(3, 32)

    def product(x, q):
        return lp.matmul(x, q.mT, bias=jax.numpy.asarray(bias), offsets=jax.numpy.asarray(ends))

    y, sent = run_and_watch(product, sharded(x, mesh), spread_weights(q, mesh, None, "a", "b"))
    assert not sent
    np.testing.assert_allclose(y, lp.matmul(x, q.mT, bias=bias, offsets=ends), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("format", ["int3-g32", "mxfp4"])
def test_a_row_parallel_shard_map(mesh, format):
    def product(x, q):
        return jax.lax.psum(x @ q.T, AB), q

    def run(x, q):
        specs = {"in_specs": P(None, AB), "out_specs": (P(), P(None, AB))}
        arrays = jax.device_put((x, q), jax.NamedSharding(mesh, P(None, AB)))
        return jax.jit(jax.shard_map(product, mesh=mesh, **specs))(*arrays)

    x, q = values(8, 128), lp.quantize(values(16, 128), format)
    y, again = run(x, q)
    assert_same(again, q)
    np.testing.assert_allclose(y, x @ q.T, rtol=1e-4, atol=1e-2)
    with pytest.raises(
        ValueError, match="cuts a block"
    ):  # The last block is short, so shards cut others.
        run(values(8, 96 + 8), lp.quantize(values(16, 96 + 8), "mxfp4"))


def test_the_compilation_cache_can_tell_sharded_formats_apart():
    """It may be told to ignore the one thing that JAX itself puts in for a partitioned step."""
    x = sharded(values(8, 64), host_mesh("Auto", a=4), "a")
    texts = [
        jax.jit(lambda x, f=f: lp.fake_quantize(x, f)).lower(x).as_text()
        for f in ("int4-g64", "nf4")
    ]
    first, second = (re.sub(r'backend_config = "\d+"', "", text) for text in texts)
    assert first != second


def test_one_device_compiles_no_more_than_the_call():
    text = jax.jit(lambda x: lp.quantize(x, "nvfp4")).lower(values(4, 64)).as_text()
    assert text.count("custom_call") == 1 and "reduce" not in text
