"""`Linear` and `swap_linear`."""

import copy
import pickle

import pytest
import torch
from processes import ROOT, run_python
from torch import nn
from torch_helpers import assert_same, on_each_device, randn, relative_error

import lowprec as lp
from lowprec.torch import Linear, swap_linear


@on_each_device
@pytest.mark.parametrize("shape", [(256, 640, 384), (42, 72, 10)], ids=str)
@pytest.mark.parametrize(
    ("options", "formats"),
    [
        ({}, ("fp8-1x128", "fp8-128x128", "fp8-1x128")),
        ({"format": "fp8", "gradient_format": "fp8-e5m2"}, ("fp8", "fp8", "fp8-e5m2")),
        ({"format": lp.NVFP4(), "weight_format": "int8-row"}, ("nvfp4", "int8-row", "nvfp4")),
    ],
    ids=["default", "fp8", "nvfp4"],
)
def test_all_three_products_are_quantized(device, shape, options, formats):
    tokens, k, n = shape
    layer = Linear(k, n, device=device, **options)
    x, dy = (
        randn(tokens, k, device=device).requires_grad_(),
        randn(tokens, n, device=device, seed=1),
    )
    y = layer(x)
    y.backward(dy)

    def rounded(axis):
        pairs = zip((x, layer.weight, dy), formats, strict=True)
        return [lp.fake_quantize(array, format, axis=axis).double() for array, format in pairs]

    (x_rows, w_rows, dy_rows), (x_columns, w_columns, dy_columns) = rounded(-1), rounded(-2)
    tolerance = 1e-5 if device == "cpu" else 2e-3  # FP8 tensor cores sum with fewer bits.
    assert relative_error(y, x_rows @ w_rows.T + layer.bias) < tolerance
    assert relative_error(x.grad, dy_rows @ w_columns) < tolerance
    assert relative_error(layer.weight.grad, dy_columns.T @ x_columns) < tolerance
    assert relative_error(layer.bias.grad, dy.sum(0)) < 1e-5


@on_each_device
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("leading", [(), (2, 3, 8), (0, 4)], ids=str)
def test_it_stands_in_for_nn_linear(device, leading, autocast):
    plain, layer = nn.Linear(128, 48, device=device), Linear(128, 48, device=device)
    layer.load_state_dict(plain.state_dict())
    results = []
    for module in (layer, plain):
        x = randn(*leading, 128, device=device).requires_grad_()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = module(x)
        y.square().sum().backward()
        results.append((y, x.grad, module.weight.grad, module.bias.grad))
    for actual, expected in zip(*results, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert (actual - expected).float().norm() <= 0.1 * expected.float().norm()


@on_each_device
def test_the_output_can_be_changed_in_place(device):
    layer = Linear(32, 16, bias=False, device=device)
    layer(randn(3, 32, device=device)).relu_().sum().backward()
    assert layer.weight.grad.any()


@pytest.mark.parametrize("leading", [(), (3,), (2, 3)], ids=str)
def test_the_output_is_no_view_and_has_a_shape_on_the_meta_device(leading):
    assert not Linear(32, 16, bias=False)(randn(*leading, 32))._is_view()  # FSDP2 warns of one.
    layer = Linear(32, 16, device="meta", recipe="fp8-delayed")
    y = layer(torch.empty(*leading, 32, device="meta"))
    y.sum().backward()
    assert (y.shape, y.is_meta, layer.weight.grad.shape) == ((*leading, 16), True, (16, 32))


@pytest.mark.parametrize(
    ("x_grad", "weight_grad", "shapes"),
    [
        (True, True, [(256, 512), (256, 128)]),
        (False, True, [(256, 512)]),
        (True, False, [(256, 128)]),
    ],
)
def test_only_the_codes_that_backward_needs_are_saved(x_grad, weight_grad, shapes):
    layer = Linear(256, 128).requires_grad_(weight_grad)
    x, saved = randn(512, 256).requires_grad_(x_grad), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x).sum().backward()
    large = [(tensor.dtype, tensor.shape) for tensor in saved if tensor.numel() > 1024]
    assert large == [(torch.uint8, shape) for shape in shapes]
    assert (x.grad is not None, layer.weight.grad is not None) == (x_grad, weight_grad)


@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
def test_a_bias_can_be_trained_alone(leading):
    layer, dy = Linear(32, 16), randn(*leading, 16)
    layer.weight.requires_grad_(False)
    layer(randn(*leading, 32)).backward(dy)
    torch.testing.assert_close(layer.bias.grad, dy.view(-1, 16).sum(0))


def test_activation_checkpointing_gives_the_same_gradient():
    layer, x = Linear(32, 16), randn(8, 32)
    recomputed = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
    assert_same(*(torch.autograd.grad(y.sum(), layer.weight) for y in (recomputed, layer(x))))


@on_each_device
def test_saved_codes_may_be_moved_but_not_rearranged(device):
    layer, x = Linear(256, 128, device=device), randn(128, 256, device=device)
    with torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda"):
        moved = layer(x)
    assert_same(*(torch.autograd.grad(y.sum(), layer.weight) for y in (moved, layer(x))))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT):
        y = layer(x)
    with pytest.raises(ValueError, match="not C-contiguous"):
        y.sum().backward()


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="last size must be 32"):
        Linear(32, 16)(randn(4, 16))
    with pytest.raises(TypeError, match="autocast"):
        Linear(32, 16)(randn(4, 32, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="unknown format"):
        Linear(32, 16, weight_format="fp9")


def test_swapping_keeps_parameters_hooks_and_subclasses():
    inner = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8))
    model = nn.ModuleDict(
        {"first": nn.Linear(32, 32), "inner": inner, "attention": nn.MultiheadAttention(32, 2)}
    )
    parameters, calls = dict(model.named_parameters()), []
    model.first.register_forward_hook(lambda *_: calls.append(1))
    assert swap_linear(model, "mxfp4", skip="*.1") is model
    swapped = [name for name, module in model.named_modules() if isinstance(module, Linear)]
    assert swapped == ["first", "inner.0"]
    assert all(model.get_parameter(name) is tensor for name, tensor in parameters.items())
    assert list(model.state_dict()) == list(parameters)

    x, direct = randn(4, 32), Linear(32, 32, format="mxfp4")
    direct.load_state_dict(model.first.state_dict())
    assert_same(model.first(x), direct(x))
    assert calls == [1]
    assert "recipe=Recipe('mxfp4', 'mxfp4', 'mxfp4')" in repr(model)
    for clone in (copy.deepcopy(inner), pickle.loads(pickle.dumps(inner))):
        assert_same(clone(x), inner(x))


def test_hooks_on_the_process_wait_for_a_layer_that_needs_them(tmp_path):
    torch.save(Linear(8, 8, recipe="fp8-delayed"), tmp_path / "layer.pt")
    script = """
import torch, lowprec.torch as lpt
from torch.nn.modules.module import _global_module_registration_hooks as modules
from torch.optim.optimizer import _global_optimizer_post_hooks as optimizers
for make in (object, lambda: lpt.Linear(8, 8), lambda: torch.load("layer.pt", weights_only=False)):
    make()
    print(len(modules), len(optimizers))
"""
    assert run_python("-c", script, cwd=tmp_path).splitlines() == ["0 0", "1 0", "1 1"]


def test_a_skip_that_matches_nothing_changes_nothing():
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="'lm_head', which matches no"):
        swap_linear(model, skip=["lm_head"])
    assert type(model[0]) is nn.Linear


@pytest.mark.gpu
def test_a_training_step_can_be_captured():
    def step():
        y = layer(x)
        return y.detach(), torch.autograd.grad(y, [x, layer.weight], y.detach())

    layer = Linear(256, 128, device="cuda", dtype=torch.bfloat16)
    x = randn(128, 256, device="cuda", dtype=torch.bfloat16).requires_grad_()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.detach().copy_(randn(128, 256, seed=1))
    graph.replay()
    assert_same(captured, step())


@pytest.mark.slow
def test_the_training_example_follows_bfloat16(tmp_path):
    pytest.importorskip("matplotlib")
    output = run_python(ROOT / "examples/train_linear.py", "--steps=60", cwd=tmp_path)
    losses = [[float(word) for word in line.split()[-3::2]] for line in output.splitlines()[:2]]
    (first, plain), (_, quantized) = losses
    assert quantized < first / 3
    assert quantized != plain
    assert quantized == pytest.approx(plain, rel=0.15)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
