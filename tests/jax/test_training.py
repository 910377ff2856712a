"""`dot_general` against PyTorch's `Linear`, and against the three products written out in NumPy."""

import dataclasses
import functools

import numpy as np
import pytest
from jax_helpers import assert_same, host_mesh, platform_devices, run_and_watch, sharded

import lowprec as lp
from lowprec import kernels
from lowprec.formats.recipes import NAMED, Recipe

jax = pytest.importorskip("jax")
lpj = pytest.importorskip("lowprec.jax")
jnp = jax.numpy
P = jax.sharding.PartitionSpec
NEAREST_NVFP4 = dataclasses.replace(NAMED["nvfp4"], stochastic=False)


@pytest.fixture(autouse=True)
def on_the_host():
    """A GPU's sums differ from program to program, and the noise would follow their last bits."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["simulated", "of codes"])
def either_way(request, monkeypatch):
    """The CPU's kernels multiply any two results, though not quickly."""
    monkeypatch.setattr(lpj.training, "has_quick_product", lambda *_: request.param == "of codes")
    lpj.training.apply.clear_cache()
    yield
    lpj.training.apply.clear_cache()


def random(*shapes, dtype="float32"):
    """Magnitudes vary along every axis, so that blocks along the wrong one show."""
    rng = np.random.default_rng(0)
    return [(rng.normal(size=s) * 2 ** rng.uniform(-3, 3, s)).astype(dtype) for s in shapes]


def linear(recipe, **options):
    """Of x `[..., K]` and w `[N, K]`."""

    def product(x, w):
        return lpj.dot_general(x, w, (((x.ndim - 1,), (1,)), ((), ())), recipe=recipe, **options)

    return product


def products(function, x, w, dy):
    y, transpose = jax.vjp(function, x, w)
    return y, *transpose(dy)


def reference(recipe, x, w, dy):
    """y, dx and dw of matrices."""

    def cast(array, format, axis, hadamard=None):
        if hadamard:
            format = dataclasses.replace(format, hadamard=hadamard)
        return np.float64(array if format is None else lp.fake_quantize(array, format, axis=axis))

    recipe = NAMED.get(recipe, recipe)
    input, weight, gradient, run = recipe.input, recipe.weight, recipe.gradient, recipe.hadamard
    again = 1 if gradient is None else 0
    return (
        cast(x, input, 1) @ cast(w, weight, 1).T,
        cast(dy, gradient, 1) @ cast(w, weight, again),
        cast(dy, gradient, 0, run).T @ cast(x, input, again, run),
    )


def assert_close(actual, expected, tolerance=1e-5):
    for own, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        own, wanted = np.asarray(own, np.float64), np.asarray(wanted, np.float64)
        assert own.shape == wanted.shape
        assert np.abs(own - wanted).max() <= tolerance * np.abs(wanted).max()


def test_the_default_recipe_is_that_of_pytorchs_linear():
    torch = pytest.importorskip("torch")
    import lowprec.torch as lpt

    x, w, dy = random((3, 50, 200), (140, 200), (3, 50, 140))
    layer, input = lpt.Linear(200, 140, bias=False), torch.tensor(x, requires_grad=True)
    layer.weight.data = torch.tensor(w)
    y = layer(input)
    y.backward(torch.tensor(dy))
    expected = [tensor.detach().numpy() for tensor in (y, input.grad, layer.weight.grad)]
    numbers = (((2,), (1,)), ((), ()))
    ours = products(lambda x, w: lpj.dot_general(x, w, numbers, "highest"), x, w, dy)
    assert_close(ours, expected)


@pytest.mark.parametrize(
    "recipe",
    [
        "fp8-blockwise",
        "fp8-current",
        "mxfp8",
        NEAREST_NVFP4,
        Recipe(None, "int4-g32", "fp8-row"),
        Recipe("int8-row", None, "mxfp8"),
        Recipe("mxfp4", "int4-g32-asym", None),
    ],
    ids=str,
)
def test_recipes(either_way, recipe):
    x, w, dy = random((40, 72), (48, 72), (40, 48))
    ours = products(linear(recipe), x, w, dy)
    assert_close(ours, reference(recipe, x, w, dy))


def test_weight_only_is_a_product_with_the_fake_quantized_weight():
    def by_hand(x, w):
        return jax.lax.dot_general(x, lp.fake_quantize(w, "nvfp4"), (((1,), (1,)), ((), ())))

    arrays = random((8, 64), (32, 64), (8, 32), dtype="bfloat16")
    ours = products(linear(lpj.Recipe(None, "nvfp4", None)), *arrays)
    assert_same(ours, products(by_hand, *arrays))


@pytest.mark.parametrize(
    ("recipe", "x_dims", "w_dims", "summed", "batch"),
    [
        (NEAREST_NVFP4, "sukl", "lnkm", "kl", ""),
        (Recipe("int8-row", "mxfp8", "fp8"), "sukl", "lnkm", "kl", ""),
        (NEAREST_NVFP4, "kbtj", "jmkb", "jk", "b"),
        (Recipe("int8-row", "fp8", "mxfp8"), "ctbl", "bclmn", "l", "bc"),
        (NEAREST_NVFP4, "l", "m", "", ""),
    ],
)
def test_any_dimension_numbers_are_a_stack_of_matrices(
    either_way, recipe, x_dims, w_dims, summed, batch
):
    sizes = {"b": 2, "c": 3, "s": 3, "t": 32, "u": 8, "j": 5, "k": 4, "l": 32, "m": 16, "n": 3}
    tokens, outputs = (
        "".join(d for d in own if d not in summed + batch) for own in (x_dims, w_dims)
    )
    dims = x_dims, w_dims, batch + tokens + outputs

    def stacked(array, own, rows, columns):
        shape = [int(np.prod([sizes[d] for d in part])) for part in (batch, rows, columns)]
        return np.einsum(f"{own}->{batch}{rows}{columns}", array).reshape(shape)

    arrays = x, w, dy = random(*[[sizes[d] for d in own] for own in dims])
    numbers = [[list(map(own.index, part)) for own in dims[:2]] for part in (summed, batch)]
    product = functools.partial(lpj.dot_general, dimension_numbers=numbers, recipe=recipe)
    y, dx, dw = products(product, x, w, dy)
    parts = (tokens, summed), (outputs, summed), (tokens, outputs)
    given, (dx, dw, y) = (
        [stacked(array, own, *part) for array, own, part in zip(three, dims, parts, strict=True)]
        for three in (arrays, (dx, dw, y))
    )
    for index, matrices in enumerate(zip(*given, strict=True)):
        assert_close([y[index], dx[index], dw[index]], reference(recipe, *matrices))


def test_dtypes_are_those_of_the_dense_product(either_way):
    x, w = random((32, 32), (32, 32), dtype="bfloat16")
    (dy,) = random((32, 32))
    ours = products(linear("mxfp8", preferred_element_type=jnp.float32), x, w, dy)
    assert [array.dtype.name for array in ours] == ["float32", "bfloat16", "bfloat16"]
    assert_close(ours, reference("mxfp8", x, w, dy), 2**-7)


def test_the_backward_products_keep_the_precision_of_the_forward_one():
    def layer(x, w):
        with jax.default_matmul_precision("highest"):
            return linear("mxfp8")(x, w)

    text = jax.jit(functools.partial(products, layer)).lower(*random(*[(32, 32)] * 3)).as_text()
    assert text.count("stablehlo.dot_general") == text.count("[HIGHEST, HIGHEST]") == 3


def test_no_tokens():
    y, dx, dw = products(linear("nvfp4"), *random((0, 32), (16, 32), (0, 16)))
    assert (y.shape, dx.shape, dw.shape) == ((0, 16), (0, 32), (16, 32)) and not dw.any()


def test_the_input_is_saved_quantized():
    x, w = random((64, 32), (16, 32))
    _, transpose = jax.vjp(linear("mxfp8"), x, w)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(transpose)) < w.nbytes + x.nbytes / 3


def test_transformations(either_way):
    layer = linear("nvfp4")
    x, ws = random((32, 32), (3, 32, 32))

    def unrolled(x, ws):
        return functools.reduce(layer, ws, x)

    def scanned(x, ws):
        return jax.lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, ws)[0]

    expected = products(unrolled, x, ws, x)
    assert_close(jax.jit(functools.partial(products, scanned))(x, ws, x), expected)
    mapped = jax.vmap(lambda w: products(layer, x, w, x))(ws)
    assert_close([array[1] for array in mapped], products(layer, x, ws[1], x))
    inside = products(jax.vmap(linear("fp8-current")), ws, ws[::-1], ws)
    assert_close([array[0] for array in inside], reference("fp8-current", ws[0], ws[2], ws[0]))


def test_noise_is_unbiased_and_new_for_each_step_layer_and_seed():
    """With identities for x and w, the gradients are dy as it was rounded."""
    recipe, eye = Recipe(None, None, "mxfp4-rceil", stochastic=True), np.eye(64, dtype="float32")
    dy = np.full((64, 64), 4.5, "float32")  # A quarter of the way from 4 to 6.
    _, dx, dw = products(linear(recipe), eye, eye, dy)
    assert set(np.unique(dx)) == set(np.unique(dw)) == {4, 6}
    assert abs(dx.mean() - 4.5) < 0.05 and abs(dw.mean() - 4.5) < 0.05
    assert_same(products(linear(recipe), eye, eye, dy)[1:], [dx, dw])
    others = [
        dw,
        products(linear(recipe), 2 * eye, eye, dy)[1],
        products(linear(recipe), eye, 2 * eye, dy)[1] / 2,
        products(linear(recipe), eye, eye, 2 * dy)[1] / 2,
        products(linear(recipe, seed=jax.random.key(1)), eye, eye, dy)[1],
    ]
    assert all(0.3 < (other != dx).mean() < 0.45 for other in others)


def test_the_forward_derivative_is_the_transpose_of_the_gradient(either_way):
    x, w, dx, dw = random((32, 64), (32, 64), (32, 64), (32, 64))
    dy, layer = np.ones((32, 32), "float32"), linear("mxfp8")  # Ones lose nothing to their cast.
    y, tangent = jax.jvp(layer, (x, w), (dx, dw))
    expected, of_x, of_w = products(layer, x, w, dy)
    assert_same(y, expected)
    np.testing.assert_allclose(tangent.sum(), (of_x * dx).sum() + (of_w * dw).sum(), rtol=1e-3)
    assert_close(jax.grad(lambda w: layer(x, w).sum())(w), of_w)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_second_derivatives_are_right_or_refused(either_way, transform):
    x, w = random((32, 32), (32, 32))

    def twice(layer):
        of_w = transform(jax.grad(lambda w, x: jnp.square(layer(x, w)).sum()))
        return jax.grad(lambda x: jnp.square(of_w(w, x)).sum())(x)

    with pytest.raises(TypeError, match="no second derivative"):
        twice(linear("fp8-current"))
    assert_close(twice(linear(Recipe("int8-row", "int8-row", None))), twice(jnp.inner), 0.03)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("td,df->ft", [(8, 64), (64, 32)]),
        ("...d,hdk->h...k", [(2, 4, 64), (3, 64, 8)]),
        ("etd,edf->tef", [(2, 4, 64), (2, 64, 8)]),
        ("thk,hkd", [(4, 2, 32), (2, 32, 8)]),
    ],
)
def test_einsum_rounds_its_second_operand_as_the_weight(subscripts, shapes):
    (x, w), axis = random(*shapes), len(shapes[1]) - 2
    q = lp.quantize(jnp.asarray(w), "int4-g32", axis=axis)
    expected = np.einsum(subscripts, x, np.asarray(q.dequantize()))
    assert_close(lpj.einsum(subscripts, x, w, recipe=Recipe(None, "int4-g32", None)), expected)
    assert_close(jax.jit(functools.partial(lpj.einsum, subscripts))(x, q), expected)
    across = lp.quantize(jnp.asarray(w), "int8-row")
    expected = np.einsum(subscripts, x, np.asarray(across.dequantize()))
    assert_close(lpj.einsum(subscripts, x, across), expected)


def test_operands_that_jaxs_einsum_has_swapped_are_refused():
    x, w = random((8, 64), (64, 32))
    product = functools.partial(lpj.dot_general, recipe=Recipe(None, "int4-g32", None))
    expected = x @ lp.fake_quantize(w, "int4-g32", axis=0)
    assert_close(jnp.einsum("td,df->tf", x, w, _dot_general=product), expected)
    with pytest.raises(TypeError, match="given the weight as lhs"):
        jnp.einsum("td,df->ft", x, w, _dot_general=product)


def test_a_packed_product_has_every_derivative():
    x, w, bias = map(jnp.asarray, random((3, 64), (8, 64), (8,)))
    q = lp.quantize(w, "nvfp4")

    def derivatives(product):
        def loss(x, bias):
            return jnp.sin(product(x, bias) / 50).sum()

        forward = jax.jvp(product, (x, bias), (x[::-1], bias))
        return (
            forward,
            jax.jit(jax.hessian(loss, (0, 1)))(x, bias),
            jax.jacrev(jax.grad(loss))(x, bias),
        )

    ours = derivatives(lambda x, bias: lp.matmul(x, q.T, bias=bias))
    assert_close(ours, derivatives(lambda x, bias: x @ q.dequantize().T + bias), 1e-4)


def test_refusals():
    x, w = random((4, 32), (8, 32))
    for recipe, options, lhs, error, message in [
        ("fp8-delayed", {}, x, ValueError, "no state"),
        ("fp4", {}, x, ValueError, "recipe is 'fp4'"),
        ("mxfp8", {"seed": jax.random.key(0)}, x, ValueError, "not stochastic"),
        ("nvfp4", {"seed": 1}, x, TypeError, "must be one key"),
        ("mxfp8", {}, x.astype("int32"), TypeError, "dtype of lhs"),
        ("mxfp8", {}, x[:, :16], TypeError, "contracting dimensions"),
    ]:
        with pytest.raises(error, match=message):
            linear(recipe, **options)(lhs, w)
    with pytest.raises(ValueError, match="takes no recipe"):
        linear("mxfp8")(x, lp.quantize(w, "int4"))
    for subscripts in ("td,fd->t", "dd,fd->f"):
        with pytest.raises(ValueError, match="none may repeat"):
            lpj.einsum(subscripts, x, w)


@pytest.mark.parametrize(
    "name", ["linen.Dense", "linen.DenseGeneral", "nnx.Linear", "nnx.LinearGeneral"]
)
def test_flax_layers(name):
    linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
    options = {"use_bias": False, "precision": "highest"}
    options["dot_general"] = functools.partial(lpj.dot_general, recipe="mxfp8")
    is_general = name.endswith("General")
    inputs, outputs = ((4, 16), (2, 24)) if is_general else (64, 48)
    options |= {"axis": (-2, -1)} if is_general else {}
    x, w, dy = random((40, 64), (48, 64), (40, 48))

    def apply(x, w):
        x, kernel = x.reshape(2, 20, *np.ravel(inputs)), w.T.reshape(np.append(inputs, outputs))
        if name.startswith("linen"):
            layer = getattr(linen, name[6:])(outputs, **options)
            return layer.apply({"params": {"kernel": kernel}}, x).reshape(40, 48)
        layer = getattr(nnx, name[4:])(inputs, outputs, rngs=nnx.Rngs(0), **options)
        layer.kernel = nnx.Param(kernel)
        return layer(x).reshape(40, 48)

    ours = jax.jit(functools.partial(products, apply))(x, w, dy)
    assert_close(ours, reference("mxfp8", x, w, dy))


# Several devices

LAYOUTS = {  # Those of x, w and y.
    "tokens and weights": (P(("a", "b")), P(None, ("a", "b")), P(("a", "b"))),
    "sequence": (P("a", "b"), P(), P("a", "b")),
    "columns": (P("a"), P("b"), P("a", None, "b")),
    "rows": (P("a", None, "b"), P(None, "b"), P("a")),
}


def spread_products(recipe, mesh, specs, arrays):
    """With no recipe, those of the dense product."""
    x, w, y = (jax.NamedSharding(mesh, spec) for spec in specs)
    options = {"out_sharding": y} if mesh.explicit_axes else {}
    function = functools.partial(lpj.dot_general, recipe=recipe) if recipe else jax.lax.dot_general

    def step(*arrays):
        results = products(
            lambda x, w: function(x, w, (((2,), (1,)), ((), ())), **options), *arrays
        )
        return results if options else jax.lax.with_sharding_constraint(results, (y, x, w))

    with jax.set_mesh(mesh):
        return run_and_watch(step, *jax.device_put(arrays, [x, w, y]))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded_products_send_no_more_than_dense_ones(axis_type, layout):
    arrays = x, w, dy = random((4, 32, 64), (96, 64), (4, 32, 96))
    mesh = host_mesh(axis_type, a=2, b=2)
    (y, dx, dw), sent = spread_products(NEAREST_NVFP4, mesh, LAYOUTS[layout], arrays)
    assert sent == spread_products(None, mesh, LAYOUTS[layout], arrays)[1]
    ours = np.reshape(np.asarray(y), (128, 96)), np.reshape(np.asarray(dx), (128, 64)), dw
    assert_close(ours, reference(NEAREST_NVFP4, x.reshape(128, 64), w, dy.reshape(128, 96)))


@pytest.mark.parametrize("either_way", ["of codes"], indirect=True)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded_products_of_codes(either_way, axis_type, layout):
    arrays = x, w, dy = random((4, 64, 128), (128, 128), (4, 64, 128))
    recipe, mesh = Recipe("fp8-1x32", "fp8", "fp8-1x32"), host_mesh(axis_type, a=2, b=2)
    (y, dx, dw), sent = spread_products(recipe, mesh, LAYOUTS[layout], arrays)
    assert not sent or layout in ("tokens and weights", "sequence")
    ours = np.reshape(np.asarray(y), (256, 128)), np.reshape(np.asarray(dx), (256, 128)), dw
    assert_close(ours, reference(recipe, x.reshape(256, 128), w, dy.reshape(256, 128)))


def test_shards_that_cut_blocks_give_the_same_products(either_way):
    arrays = x, w, dy = random((4, 6, 64), (96, 64), (4, 6, 96))
    mesh = host_mesh("Explicit", a=2, b=2)
    (y, dx, dw), _ = spread_products("mxfp8", mesh, LAYOUTS["sequence"], arrays)
    ours = np.reshape(np.asarray(y), (24, 96)), np.reshape(np.asarray(dx), (24, 64)), dw
    assert_close(ours, reference("mxfp8", x.reshape(24, 64), w, dy.reshape(24, 96)))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_each_shard_draws_its_own_noise_and_its_copies_the_same(axis_type):
    recipe, eye = Recipe(None, None, "nvfp4", stochastic=True), np.eye(64, dtype="float32")
    dy = np.full((2, 32, 64), 4.5, "float32")
    dy[:, ::16] = dy[..., ::16] = 6
    mesh = host_mesh(axis_type, a=2, b=2)
    (_, dx, _), sent = spread_products(recipe, mesh, (P("b"), P(), P("b")), [dy, eye, dy])
    first, second, *copies = (np.asarray(shard.data) for shard in dx.addressable_shards)
    assert not sent
    assert_same(copies, [first, second])
    assert (first != second).mean() > 0.25 and abs((np.asarray(dx) - dy).mean()) < 0.05


def test_shard_map(either_way):
    x, w, dy = random((128, 32), (32, 32), (128, 32))
    mesh = host_mesh("Auto", a=4)

    def spread(recipe):
        layer = jax.shard_map(linear(recipe), mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
        arrays = sharded(x, mesh, "a"), sharded(w, mesh), sharded(dy, mesh, "a")
        return jax.jit(functools.partial(products, layer))(*arrays)

    assert_close(spread("mxfp8"), reference("mxfp8", x, w, dy))
    noisy = dataclasses.replace(NAMED["mxfp8"], stochastic=True)
    assert_close(spread(noisy), reference("mxfp8", x, w, dy), 0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8-blockwise", "fp8-current", "mxfp8", "nvfp4"])
def test_the_gpu_gives_the_hosts_products(recipe):
    """The casts have the same bytes, noise included, so only the order of the sums differs."""
    arrays = random((2, 128, 384), (256, 384), (2, 128, 256), dtype="bfloat16")
    step = jax.jit(functools.partial(products, linear(recipe)))
    on_gpu, on_host = (
        step(*jax.device_put(arrays, platform_devices(platform)[0])) for platform in ("gpu", "cpu")
    )
    assert {device.platform for array in on_gpu for device in array.devices()} == {"gpu"}
    assert_close(on_gpu, on_host, 2**-6)
    if recipe.startswith("fp8") and kernels.gpu_of(0).has_warpgroups:
        text = step.lower(*jax.device_put(arrays, platform_devices("gpu")[0])).as_text()
        assert "stablehlo.dot_general" not in text and "Multiply" in text
