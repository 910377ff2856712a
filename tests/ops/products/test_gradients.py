"""Products under automatic differentiation and under each framework's compiler."""

import contextlib
import io
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from exact_products import assert_product
from jax.sharding import PartitionSpec as P
from samples import sample
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode
from torch_helpers import on_each_device, randn, relative_error

import lowprec as lp
import lowprec.jax

ENDS = [4, 4, 9]  # Of 11 rows.


def by_values(x, q, bias, ends, join):
    weights = q.dequantize("float32")
    if ends is None:
        return x @ weights + bias
    rows = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    parts = [
        x[own] @ weights[e] + (bias[e] if bias.ndim == 2 else bias) for e, own in enumerate(rows)
    ]
    return join([*parts, 0 * (x[ends[-1] :] @ weights[0])])


CASES = {  # The shapes of x, the weights and the bias.
    "vector": ((128,), (48, 128), (48,)),
    "batch": ((2, 5, 128), (48, 128), (48,)),
    "broadcast": ((2, 1, 5, 128), (3, 48, 128), (48,)),
    "experts": ((11, 128), (3, 48, 128), (48,)),
    "a bias each": ((11, 128), (3, 48, 128), (3, 48)),
}


@on_each_device
@pytest.mark.parametrize("mode", ["eager", "compiled", "exported"])
@pytest.mark.parametrize("case", CASES)
def test_pytorch_gradients(case, mode, device):
    x, weights, bias = (randn(*shape, device=device, seed=n) for n, shape in enumerate(CASES[case]))
    q, ends = lp.quantize(weights, "nvfp4", batch_dims=weights.ndim - 2), None
    offsets = None if q.ndim == 2 or x.ndim > 2 else torch.tensor(ends := ENDS, device=device)

    class Layer(torch.nn.Module):
        def forward(self, x, bias):
            return lp.matmul(x, q.mT, bias=bias, offsets=offsets).mul_(2)

    layer = Layer()
    if mode == "compiled":
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    elif mode == "exported":
        layer = torch.export.export(layer, (x.bfloat16(), bias)).module()
    inputs = [x.bfloat16().requires_grad_(), bias.requires_grad_()]
    y, wanted = layer(*inputs), 2 * by_values(inputs[0].float(), q.mT, bias, ends, torch.cat)
    gradient = randn(*y.shape, device=device, seed=5, dtype=y.dtype)
    got, expected = (torch.autograd.grad(each, inputs, gradient) for each in (y, wanted.bfloat16()))
    for one, other in zip((y, *got), (wanted, *expected), strict=True):
        assert relative_error(one, other) < 6e-3


@on_each_device
@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_the_bias_of_two_results_has_its_gradient(case, mode, device):
    x, weights, bias = (randn(*shape, device=device, seed=n) for n, shape in enumerate(CASES[case]))
    a, b = lp.quantize(x, "fp8-row"), lp.quantize(weights, "fp8-row")
    ends = None if b.ndim == 2 or x.ndim > 2 else ENDS
    offsets = ends and torch.tensor(ends, device=device)

    def layer(bias):
        return lp.matmul(a, b.mT, bias=bias, offsets=offsets).mul_(2)

    if mode == "compiled":
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    y, wanted = (
        layer(bias.requires_grad_()),
        2 * by_values(a.dequantize(), b.mT, bias, ends, torch.cat),
    )
    gradient = randn(*y.shape, device=device, seed=5)
    got, expected = (torch.autograd.grad(each, bias, gradient)[0] for each in (y, wanted))
    assert relative_error(y, wanted) < 1e-3 and relative_error(got, expected) < 1e-5


@on_each_device
def test_groups_along_the_length_compile(device):
    a, b = (lp.quantize(randn(rows, 300, device=device), "fp8-1x128") for rows in (40, 48))
    offsets = torch.tensor([128, 128, 290], device=device)

    def gradients(offsets):
        return lp.matmul(a, b.T, offsets=offsets)

    torch.compiler.reset()
    y = torch.compile(gradients, fullgraph=True, backend="aot_eager")(offsets)
    assert_product(y, a, b.T, offsets=offsets, in_fp8=device != "cpu")
    with FlopCounterMode(display=False) as counter:
        gradients(offsets)
    assert counter.get_total_flops() == 2 * 40 * 300 * 48


@on_each_device
def test_pytorch_gradient_of_a_dense_right_operand_and_of_a_gradient(device):
    q = lp.quantize(randn(2, 24, 64, device=device), "int8")
    b, bias = (randn(*shape, device=device).double().requires_grad_() for shape in [(64, 3), (3,)])
    assert torch.autograd.gradgradcheck(
        lambda b, bias: lp.matmul(q, b, bias=bias) ** 2, (b, bias), fast_mode=True
    )
    assert torch.autograd.gradcheck(
        lambda b, bias: lp.matmul(q, b, bias=bias), (b, bias), fast_mode=True
    )


def test_pytorch_forward_mode():
    x, tangent, q = randn(4, 128), randn(4, 128, seed=1), lp.quantize(randn(8, 128), "int4")
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        product = lp.matmul(dual, q.T, bias=randn(8))
        assert_product(forward_ad.unpack_dual(product).tangent, tangent, q.T)
        assert torch.equal(forward_ad.unpack_dual(lp.fake_quantize(dual, "int4")).tangent, tangent)


def test_an_infinite_gradient_spoils_only_its_own_experts_bias():
    q, bias = lp.quantize(randn(2, 8, 64), "int4").mT, randn(2, 8).requires_grad_()
    gradient = torch.ones(4, 8)
    gradient[0, 0] = torch.inf
    lp.matmul(randn(4, 64), q, bias=bias, offsets=torch.tensor([2, 4])).backward(gradient)
    assert bias.grad.isfinite().sum() == 15 and (bias.grad[1] == 2).all()


def test_freed_tensors_and_other_functions_are_refused():
    q, x = lp.quantize(randn(64, 64), "int4"), randn(64, 64)
    freed = randn(64, 64)
    row = freed[0]
    freed.untyped_storage().resize_(0)
    for a, b, options in [(q, q.T, {"bias": row}), (q, x, {"out": freed}), (q, freed, {})]:
        with pytest.raises(ValueError, match="freed"):
            lp.matmul(a, b, **options)
    with pytest.raises(TypeError, match=r"linear takes no QuantizedArray.*x @ q\.T"):
        torch.nn.functional.linear(x, q)


def test_pytorch_keeps_no_dense_weight_and_notices_a_changed_one():
    x, weights = randn(4, 128).requires_grad_(), randn(48, 128)
    q = lp.quantize(weights, "int4")
    y = x @ q.T
    assert sum(t.nbytes for t in y.grad_fn.saved_tensors if t is not None) == q.nbytes
    lp.quantize(2 * weights, "int4", out=q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_each_device
def test_pytorch_out_takes_part_in_the_gradient(device):
    x, q = (
        randn(4, 128, device=device).requires_grad_(),
        lp.quantize(randn(8, 128, device=device), "int4"),
    )
    out = torch.empty(4, 8, device=device)
    torch.matmul(x, q.T, out=out).sum().backward()
    assert relative_error(x.grad, q.dequantize().sum(0).expand(4, -1)) < 1e-5


@on_each_device
def test_one_compiled_graph_serves_any_number_of_rows(device):
    q = lp.quantize(randn(48, 128, device=device, dtype=torch.bfloat16), "mxfp4")

    def apply(x, q):
        return (x @ q.T).relu(), (q @ x.T).T, lp.matmul(lp.quantize(x, "fp8-row"), q.T)

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(apply, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 40, 900):
            x = randn(rows, 128, device=device, dtype=torch.bfloat16)
            for got, wanted in zip(compiled(x, q), apply(x, q), strict=True):
                assert torch.equal(got, wanted)


def multiply_in_place(a, b):
    a @= b
    return a


@pytest.mark.parametrize("mode", [contextlib.nullcontext(), torch.device("cpu")], ids=["", "mode"])
@pytest.mark.parametrize("kinds", ["qx", "xq", "qq"])
def test_compiling_keeps_the_order_of_square_operands(kinds, mode):
    torch.compiler.reset()
    torch._dynamo.variables.builtin.BUILTIN_TO_TENSOR_RFN_MAP.pop(operator.matmul, None)
    a, b = (randn(32, 32, seed=n) for n in range(2))
    a, b = (
        lp.quantize(x, "int8") if kind == "q" else x for x, kind in zip((a, b), kinds, strict=True)
    )
    with mode:
        compiled = torch.compile(lambda a, b: a @ b, fullgraph="x" in kinds, backend="eager")
        assert_product(compiled(a, b), a, b)
        assert_product(torch.compile(multiply_in_place, backend="eager")(a, b), a, b)


def test_an_exported_product_is_saved_and_counted():
    class Layer(torch.nn.Module):
        def forward(self, x, weights):
            return x @ lp.quantize(weights, "int4").T

    x, weights, file = randn(4, 128), randn(48, 128), io.BytesIO()
    rows = {"x": {0: torch.export.Dim("rows")}, "weights": None}
    torch.export.save(torch.export.export(Layer(), (x, weights), dynamic_shapes=rows), file)
    x = randn(1000, 128)
    assert torch.equal(torch.export.load(file).module()(x, weights), Layer()(x, weights))
    with FlopCounterMode(display=False) as counter:
        Layer()(x, weights)
    assert counter.get_total_flops() == 2 * 1000 * 128 * 48


@pytest.mark.gpu
def test_two_fp8_operands_use_the_tensor_cores_as_scaled_mm_does():
    from lowprec.torch import scaled_mm

    a, b = (lp.quantize(randn(64, 256, device="cuda").bfloat16(), "fp8-row") for _ in range(2))
    assert torch.equal(a @ b.T, scaled_mm(a, b, native=True))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_routing():
    x = randn(40, 256, device="cuda", dtype=torch.bfloat16)
    q = lp.quantize(randn(4, 64, 256, device="cuda"), "mxfp4").mT
    offsets, graph = torch.tensor([10, 20, 30, 40], device="cuda"), torch.cuda.CUDAGraph()
    lp.matmul(x, q, offsets=offsets)
    with torch.cuda.graph(graph):
        y = lp.matmul(x, q, offsets=offsets.clone())
    for ends in ([0, 0, 40, 40], [1, 2, 3, 4], [9, 9, 26, 33]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        assert_product(y, x, q, offsets=offsets)


@pytest.mark.gpu
def test_few_tokens_allocate_only_the_product():
    x = randn(16, 4096, device="cuda", dtype=torch.bfloat16)
    q = lp.quantize(randn(1024, 4096, device="cuda"), "int4")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y = x @ q.T
    assert torch.cuda.max_memory_allocated() - before == y.nbytes


@pytest.mark.parametrize("case", CASES)
def test_jax_gradients(case):
    x, weights, bias = (jnp.asarray(sample(shape, seed=n)) for n, shape in enumerate(CASES[case]))
    q = lp.quantize(weights, "nvfp4", batch_dims=weights.ndim - 2)
    ends = None if q.ndim == 2 or x.ndim > 2 else ENDS

    def ours(x, bias, q):
        return jnp.sin(lp.matmul(x, q.mT, bias=bias, offsets=ends and jnp.array(ends)) / 99).sum()

    def theirs(x, bias):
        return jnp.sin(by_values(x, q.mT, bias, ends, jnp.concatenate) / 99).sum()

    with jax.default_matmul_precision("highest"):
        wanted = jax.grad(theirs, (0, 1))(x, bias)
    for gradient in (jax.grad(ours, (0, 1)), jax.jit(jax.grad(ours, (0, 1)))):
        for one, other in zip(gradient(x, bias, q), wanted, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-4)


def test_jax_gradient_of_the_bias_of_two_results():
    a, b = (lp.quantize(jnp.asarray(sample((rows, 128))), "fp8-row") for rows in (5, 48))
    gradient = jax.jit(jax.grad(lambda bias: lp.matmul(a, b.T, bias=bias).sum()))
    np.testing.assert_array_equal(gradient(jnp.zeros(48)), np.full(48, 5))


@pytest.mark.parametrize("split", ["weights", "tokens", "explicitly"])
def test_jax_gradients_on_several_devices(split):
    kind = jax.sharding.AxisType.Explicit if split == "explicitly" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])
    x, bias, q = sample((4, 64)), sample((8,)), lp.quantize(sample((8, 64)), "int8")
    wanted = np.tile(q.dequantize().sum(0), (4, 1)), np.full(8, 4)

    def layer(x, bias, q):
        return lp.matmul(x, q.T, bias=bias)

    with jax.set_mesh(mesh), jax.default_device(jax.devices("cpu")[0]):
        q = jax.tree.map(jnp.asarray, q)
        if split == "weights":
            layer = jax.shard_map(layer, in_specs=(P(), P("d"), P("d")), out_specs=P(None, "d"))
        elif split == "tokens":
            layer = jax.shard_map(layer, in_specs=(P("d"), P(), P()), out_specs=P("d"))
        else:
            x = jax.device_put(x, P("d"))
        got = jax.jit(jax.grad(lambda *arguments: layer(*arguments).sum(), (0, 1)))(x, bias, q)
    for one, other in zip(got, wanted, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


def test_jax_maps_and_scans():
    x = jnp.asarray(sample((3, 4, 64), "bfloat16"))
    layers = lp.quantize(jnp.asarray(sample((3, 64, 64))) / 16, "nvfp4", batch_dims=1)
    assert_product(jax.vmap(lambda x: x @ layers[0].T)(x), x, layers[0].T)
    mapped = jax.vmap(lambda x, q: x @ q.T)(x, layers)
    scanned, _ = jax.lax.scan(lambda x, q: (x @ q.T, None), x[0], layers)
    for index, q in enumerate(layers):
        assert_product(mapped[index], x[index], q.T)
    assert (scanned == x[0] @ layers[0].T @ layers[1].T @ layers[2].T).all()
    with pytest.raises(TypeError, match="JAX arrays cannot be changed"):
        lp.matmul(x[0], layers[0], out=x[1])
