"""Flax models: swapped for training, packed, saved and restored."""

import functools

import numpy as np
import pytest
from jax_helpers import assert_same, host_mesh, platform_devices, run_and_watch, values
from processes import ROOT, run_python

import lowprec as lp

jax, nnx = pytest.importorskip("jax"), pytest.importorskip("flax.nnx")
linen, lpj = pytest.importorskip("flax.linen"), pytest.importorskip("lowprec.jax")
jnp = jax.numpy
X = np.random.default_rng(1).standard_normal((2, 16, 64)).astype("float32")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    with jax.default_device(platform_devices(request.param)[0]):
        yield


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(4, 64, decode=False, rngs=rngs)
        self.up = nnx.Einsum("...d,gdf->...fg", (2, 64, 32), (32, 2), rngs=rngs)
        self.down = nnx.Linear(32, 64, bias_init=nnx.initializers.ones, rngs=rngs)

    def __call__(self, x):
        x += self.attention(x)
        return x + self.down(self.up(x).prod(-1))


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs.params()))

    def __call__(self, x):
        return nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            x, self.blocks
        )


def new(kind=Block, seed=0):
    return kind(nnx.Rngs(seed))


run = nnx.jit(lambda model, x: model(x))
gradients = nnx.jit(nnx.grad(lambda model, x: jnp.square(model(x)).mean()))


def error(actual, expected):
    own, wanted = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (actual, expected)
    )
    return np.linalg.norm(own - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("kind", "recipe"), [(Block, "fp8-blockwise"), (Stack, "fp8-delayed"), (Block, "fp8-delayed")]
)
def test_a_swapped_model_follows_the_dense_one(device, kind, recipe):
    dense, model = new(kind), lpj.swap_linear(new(kind), recipe)
    expected = gradients(dense, X)
    for _ in range(2):
        found = gradients(model, X)
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        assert 0.01 < error(found, expected) < 0.25


def test_delayed_scales_come_from_the_latest_calls_and_never_saturate(device):
    dense = nnx.Linear(64, 32, use_bias=False, rngs=nnx.Rngs(0))
    model = lpj.swap_linear(nnx.clone(dense), "fp8-delayed")
    for size in (1e-6, 1):
        assert error(run(model, size * X), dense(size * X)) < 0.06
    gradients(model, X / 2)
    history = np.asarray(model.dot_general.history[...])
    np.testing.assert_allclose(history[0, :4], abs(X).max() * np.float32([0.5, 1, 1e-6, 0]), 1e-6)
    assert error(run(model, 1e-6 * X), dense(1e-6 * X)) > 0.3  # The history sets its scale.
    assert error(jax.jit(lambda x: model(x))(1e-6 * X), dense(1e-6 * X)) < 0.06
    assert not np.isfinite(run(model, np.where(X > 2, np.inf, X))).all()
    assert error(run(model, X), dense(X)) < 0.06
    model.eval()
    before = model.dot_general.history[...]
    assert error(run(model, 1e-6 * X), dense(1e-6 * X)) < 0.06
    assert_same(model.dot_general.history[...], before)
    lpj.swap_linear(model, "mxfp8")
    assert len(jax.tree.leaves(model)) == 1


def test_mapped_calls_share_a_history():
    P, mesh = jax.sharding.PartitionSpec, host_mesh("Auto", a=2, b=2)
    specs = {"mesh": mesh, "in_specs": (P(), P("a")), "out_specs": P("a")}
    for transform, options in ((nnx.vmap, {"in_axes": (None, 0)}), (nnx.shard_map, specs)):
        dense = nnx.Linear(64, 32, rngs=nnx.Rngs(0))
        model = lpj.swap_linear(nnx.clone(dense), "fp8-delayed")
        y = nnx.jit(transform(lambda model, x: model(x), **options))(model, X)
        assert error(y, dense(X)) < 0.06
        (history,) = jax.tree.leaves(nnx.state(model, lpj.History))
        assert np.asarray(history)[0, :2].tolist() == [abs(X).max(), 0]


def test_layers_that_would_change_their_meaning_are_refused():
    rngs = nnx.Rngs(0)
    own = nnx.Linear(64, 8, dot_general=lambda *a, **k: 2 * jax.lax.dot_general(*a, **k), rngs=rngs)
    with pytest.raises(ValueError, match="its own dot_general"):
        lpj.swap_linear(own)
    with pytest.raises(ValueError, match="changed at each call"):
        lpj.quantize_model(nnx.SpectralNorm(nnx.Linear(64, 8, rngs=rngs), rngs=rngs), "int8")


def test_a_kernel_with_elided_dimensions_is_packed():
    dense = nnx.Einsum("...td,...df->...tf", (2, 64, 8), rngs=nnx.Rngs(0))
    assert 0 < error(lpj.quantize_model(nnx.clone(dense), "int8")(X), dense(X)) < 0.02


@pytest.mark.parametrize("kind", [Block, Stack])
def test_a_packed_model_computes_what_weight_only_training_did(device, kind):
    trained = lpj.swap_linear(new(kind), lpj.Recipe(None, "nvfp4", None))
    model = lpj.quantize_model(nnx.clone(trained), "nvfp4")
    assert error(run(model, X), run(trained, X)) < 5e-3 < error(run(model, X), run(new(kind), X))
    assert {path[-1] for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))} == {"bias"}
    assert_same(run(nnx.merge(*nnx.split(model)), X), run(model, X))
    of_x = [nnx.jit(nnx.grad(lambda m, x: m(x).sum(), argnums=1))(m, X) for m in (model, trained)]
    assert error(*of_x) < 5e-3


def test_patterns_choose_layers():
    model = lpj.quantize_model(
        new(), "int4", skip="attention.out", overrides={"up": "mxfp8"}, search=True
    )
    kernels = [
        layer.kernel[...] for layer in (model.attention.query, model.up, model.attention.out)
    ]
    assert [str(kernel.format) for kernel in kernels[:2]] == ["int4", "mxfp8"]
    assert isinstance(kernels[2], jax.Array)
    assert kernels[0].shape == kernels[1].shape == (64, 64)
    model = new()
    for call, kind, message in [
        (lambda: lpj.swap_linear(model, skip="head"), ValueError, "'head' matches no layer"),
        (
            lambda: lpj.quantize_model(model, "int4", overrides={"up": "bf16"}),
            ValueError,
            "skip it",
        ),
        (lambda: lpj.swap_linear(linen.Dense(3)), TypeError, "NNX module"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert_same(jax.tree.leaves(model), jax.tree.leaves(new()))


def test_a_sharded_model_is_packed_and_run_where_it_lies():
    mesh, P = host_mesh("Auto", a=4), jax.sharding.PartitionSpec
    model = nnx.Sequential(*[nnx.Linear(*s, rngs=nnx.Rngs(0)) for s in [(64, 128), (128, 64)]])
    expected = run(lpj.quantize_model(nnx.clone(model), "int4-g32"), X)
    for layer, spec in zip(model.layers, (P(None, "a"), P("a")), strict=True):
        layer.kernel.set_value(jax.device_put(layer.kernel[...], jax.NamedSharding(mesh, spec)))
    y, sent = run_and_watch(lambda model, x: model(x), lpj.quantize_model(model, "int4-g32"), X)
    assert not sent and error(y, expected) < 1e-5


def test_a_packed_state_is_saved_and_restored(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    model, checkpointer = lpj.quantize_model(new(), "int4-g64"), ocp.PyTreeCheckpointer()
    checkpointer.save(tmp_path / "state", nnx.state(model))
    other = lpj.quantize_model(new(seed=1), "int4-g64")
    nnx.update(other, checkpointer.restore(tmp_path / "state", nnx.state(other)))
    assert_same(run(other, X), run(model, X))
    with pytest.raises(ValueError, match="nf4"):
        checkpointer.restore(tmp_path / "state", nnx.state(lpj.quantize_model(new(), "nf4")))


def test_orbax_restores_what_was_saved_with_no_format(tmp_path):
    """Release 6fe8276 gave it the fields alone."""
    ocp = pytest.importorskip("orbax.checkpoint")
    q, checkpointer = lp.quantize(jnp.asarray(values(4, 64)), "nvfp4"), ocp.PyTreeCheckpointer()
    checkpointer.save(tmp_path / "old", {"w": {name: getattr(q, name) for name in q._header.names}})
    template = {"w": jax.tree.map(jnp.zeros_like, q)}
    restored = checkpointer.restore(tmp_path / "old", template, partial_restore=True)
    assert_same(restored["w"], q)


@pytest.mark.parametrize("name", ["Dense", "DenseGeneral"])
def test_a_linen_layer_takes_a_packed_kernel(device, name):
    from flax import serialization

    features = 32 if name == "Dense" else (4, 8)
    layer = functools.partial(getattr(linen, name), features, precision="highest")
    dense = layer().init(jax.random.key(0), X)["params"]
    q = lp.quantize(dense["kernel"], "int4-g32", axis=0)
    expected = layer().apply({"params": dense | {"kernel": q.dequantize()}}, X)
    variables = {"params": dense | {"kernel": lpj.PackedKernel(q)}}
    assert error(jax.jit(layer().apply)(variables, X), expected) < 1e-5
    quick = jax.jit(layer(dot_general=lpj.dot_general, promote_dtype=lpj.promote_dtype).apply)
    assert error(quick(variables, X), expected) < 1e-5
    assert "Dequantize" not in quick.lower(variables, X).as_text()

    stored = serialization.to_bytes(variables)
    restored = serialization.from_bytes(jax.tree.map(jnp.zeros_like, variables), stored)
    assert_same(quick(restored, X), quick(variables, X))
    other = lpj.PackedKernel(lp.quantize(dense["kernel"], "nf4-g32", axis=0))
    with pytest.raises(ValueError, match="was saved as int4"):
        serialization.from_bytes({"params": dense | {"kernel": other}}, stored)


@pytest.mark.slow
def test_the_example_trains_packs_saves_and_generates():
    *_, losses, text = run_python(str(ROOT / "examples" / "jax_transformer.py")).splitlines()
    trained, packed = (float(word) for word in losses.split() if word[0].isdigit())
    assert max(trained, packed) < 0.2
    assert text == "the quick brown fox jumps over the lazy dog. the"
