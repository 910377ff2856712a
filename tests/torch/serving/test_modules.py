"""Packed modules behave as modules."""

import copy
import io
import pickle

import pytest

import lowprec as lp

torch = pytest.importorskip("torch")

from torch import nn
from torch.autograd import forward_ad, grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode
from torch_helpers import assert_same, on_each_device, randn, relative_error

import lowprec.torch as lpt

FORMATS = ["int4-asym", "nvfp4", "fp8", "mxfp4-had32", "nf4"]


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def network(device="cpu", dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(160, 96), nn.GELU(), Doubling(96, 70), nn.Linear(70, 33, bias=False)
    return nn.Sequential(*layers).to(device, dtype)


def dequantized(packed):
    dense = network(packed[0].weight.device, packed[0].weight.dtype)
    with torch.no_grad():
        for name, parameter in dense.named_parameters():
            index, leaf = name.split(".")
            parameter.copy_(getattr(packed[int(index)], leaf))
    return dense


@on_each_device
@pytest.mark.parametrize("format", FORMATS)
def test_outputs_and_gradients_are_those_of_the_dequantized_weights(format, device):
    packed = lpt.quantize_model(network(device), format)
    assert [name for name, _ in packed.named_parameters()] == ["0.bias", "2.bias"]
    assert isinstance(packed[0], lpt.QuantizedLinear) and isinstance(packed[2], Doubling)
    results = []
    for model in (packed, dequantized(packed)):
        x = randn(2, 5, 160, device=device).requires_grad_()
        (y := model(x)).backward(randn(2, 5, 33, device=device, seed=1))
        results.append([y, x.grad, model[0].bias.grad, model[2].bias.grad])
    assert max(map(relative_error, *results)) < 1e-5


@on_each_device
@torch.no_grad()
def test_each_call_follows_its_own_arguments(device):
    layer = lpt.QuantizedLinear(64, 64, device=device, dtype=torch.bfloat16)
    x = randn(64, 64, device=device, dtype=torch.bfloat16)
    for change in (None, None, "bias", "weight"):
        if change == "bias":
            layer.bias = None
        elif change:
            layer.weight = lp.quantize(randn(64, 64, seed=3), "mxfp8")
        for each in (x, x, x.T, x[:3], x[:3].float(), x[0], x[:0], x[1:4], x[None]):
            assert_same(layer(each), lp.matmul(each, layer.weight.quantized.T, bias=layer.bias))
    with pytest.raises(ValueError, match=r"\(64, 8\)"):
        layer(x[:, :8])
    layer.weight_scale.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed or shrunk"):
        layer(x)


def with_gradient(layer, x):
    x = x.detach().requires_grad_()
    return torch.cat([each.flatten() for each in grad(layer(x).square().sum(), [x, layer.bias])])


def with_tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.flip(0)))).tangent


def with_autocast(layer, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return layer(x)


def counted(layer, x):
    with FlopCounterMode(display=False) as counter:
        layer(x)
    return torch.tensor(float(counter.get_total_flops()))


MODES = [
    torch.no_grad()(lambda layer, x: layer(x)),
    lambda layer, x: layer(x) * layer(x).requires_grad,
    with_gradient,
    with_tangent,
    with_autocast,
    counted,
    torch.inference_mode()(lambda layer, x: layer(x)),
    lambda layer, x: make_fx(layer)(x)(-x),
]


@on_each_device
def test_a_call_in_one_mode_leaves_nothing_to_a_like_call_in_another(device):
    packed = lpt.quantize_model(network(device), "int8")
    x, layer, dense = randn(5, 160, device=device), packed[0], dequantized(packed)[0]
    for mode in MODES + MODES[::-1]:
        found, expected = mode(layer, x), mode(dense, x)
        assert found.dtype == expected.dtype
        assert relative_error(found, expected) < (1e-2 if mode is with_autocast else 1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_a_state_dict_fills_a_model_in_memory_or_on_the_meta_device(format):
    source, x = lpt.quantize_model(network(), format), randn(3, 160)
    torch.save(source.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    other = lpt.quantize_model(network(seed=1), format)
    assert not torch.equal(other(x), source(x))
    assigned, emptied = (lpt.quantize_model(network("meta"), format) for _ in range(2))
    assert assigned[0](x.to("meta")).shape == (3, 96)
    assigned.load_state_dict(state, assign=True)
    for model in (other, emptied.to_empty(device="cpu")):
        model.load_state_dict(state)
    assert_same([model(x) for model in (other, assigned, emptied)], [source(x)] * 3)


@on_each_device
def test_tools_that_take_a_state_dict_for_the_tensors_of_a_model_work(device, tmp_path):
    accelerate, files = pytest.importorskip("accelerate"), pytest.importorskip("safetensors.torch")
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    def packed(seed, device=device):
        return lpt.quantize_model(network(device, seed=seed), "nvfp4")

    source, x = packed(0), randn(3, 160, device=device)
    state, models = get_model_state_dict(source), [packed(1), packed(2), packed(3, "meta")]
    assert state.keys() == source.state_dict().keys() and "0.weight_format" in state
    assert_same(torch.func.functional_call(models[0], state, x, strict=True), source(x))
    set_model_state_dict(models[0], state)
    files.save_file(state, path := str(tmp_path / "model.safetensors"))
    accelerate.load_checkpoint_in_model(models[1], path, strict=True)
    accelerate.load_checkpoint_in_model(models[2], path, {"": device}, strict=True)
    assert_same([model(x) for model in models], [source(x)] * 3)
    emptied = packed(4, "meta").to_empty(device=device)
    assert_same(emptied[0].weight_format, source[0].weight_format)


@on_each_device
def test_dequantizing_gives_back_the_dense_layers(device):
    packed = lpt.quantize_model(network(device, torch.bfloat16), "nvfp4", activations="fp8-row")
    wanted, layers = dequantized(packed), [*packed]
    assert lpt.dequantize_model(packed) is packed and [*packed] == layers
    assert repr(packed) == repr(wanted) and [*map(type, packed)] == [*map(type, wanted)]
    assert [*packed.state_dict()] == [*wanted.state_dict()] and not hasattr(packed, "left_dense")
    assert_same(packed.parameters(), wanted.parameters())
    assert all(parameter.requires_grad for parameter in packed.parameters())


def test_a_state_dict_of_a_format_that_looks_alike_is_refused():
    one, other = (lpt.QuantizedLinear(64, 8, format=name) for name in ("int4-g64", "nf4"))
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(RuntimeError, match=r"weight is nf4.*saved as int4-g64"):
        other.load_state_dict(one.state_dict())
    assert_same(other.state_dict().values(), before.values())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_a_state_dict_that_cannot_replace_a_whole_weight_is_refused(strict, assign):
    model, other = (lpt.quantize_model(network(seed=seed), "nvfp4") for seed in (0, 1))
    before, whole = copy.deepcopy(model.state_dict()), other.state_dict()
    unnamed = {name: x for name, x in whole.items() if "format" not in name}
    for state, message in [
        (network(seed=1).state_dict(), r"(?s)0.weight is packed.*2.weight is.*3.weight is"),
        ({name: x for name, x in whole.items() if "scale" not in name}, "has weight_data$"),
        ({"2.weight_scale": whole["2.weight_scale"]}, "has weight_scale$"),
        ({name: x.half() for name, x in whole.items()}, "needs weight_data as torch.uint8"),
        (unnamed | {f"{n}.weight_offset": torch.ones(1) for n in "023"}, "weight_offset$"),
    ]:
        with pytest.raises(RuntimeError, match=f"(?m){message}"):
            model.load_state_dict(state, strict=strict, assign=assign)
        assert_same(model.state_dict().values(), before.values())


def test_a_state_dict_may_leave_packed_weights_out():
    model, other = (lpt.quantize_model(network(seed=seed), "nvfp4") for seed in (0, 1))
    state = {"0.bias": other[0].bias} | other[3].state_dict(prefix="3.")
    wanted = copy.deepcopy(model.state_dict()) | state
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    assert_same(model.state_dict().values(), wanted.values())


@on_each_device
@pytest.mark.parametrize("format", FORMATS)
def test_moving_and_casting_leave_codes_and_scales_alone(format, device):
    model, x = lpt.quantize_model(network(), format), randn(3, 160)
    wanted, fields = model(x), [buffer.clone() for buffer in model.buffers()]
    for move in (
        lambda: model.to(device, torch.bfloat16),
        model.half,
        lambda: model.type(torch.float64),
    ):
        dtype = move()[0].bias.dtype
        assert_same(model.buffers(), fields)
        assert model[0].weight.dtype == model[2].weight.dtype == dtype
        assert {buffer.device.type for buffer in model.buffers()} == {device}
        assert relative_error(model(x.to(device, dtype)).cpu(), wanted) < 0.03


def test_copies_and_pickles_own_their_codes():
    model, x = lpt.quantize_model(network(), "nvfp4"), randn(3, 160)
    with torch.no_grad():
        wanted = model(x)
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        model.load_state_dict(lpt.quantize_model(network(seed=1), "nvfp4").state_dict())
        assert_same([each(x) for each in copies], [wanted] * 2)
        assert not torch.equal(model(x), wanted)


def test_a_packed_weight_is_read_like_a_tensor_and_never_changed():
    layer = lpt.QuantizedLinear(64, 48, format="mxfp4")
    weight, values = layer.weight, layer.weight.quantized.dequantize()
    assert_same(
        [weight + 0, weight[5], weight.T[3:9], weight.dequantize()],
        [values, values[5], values.T[3:9], values],
    )
    assert_same(weight @ values.T, values @ values.T)
    assert_same(values.double().to(weight), values)
    assert weight[2, :3].tolist() == values[2, :3].tolist()
    changes = [
        lambda: weight.add_(1),
        lambda: weight.data.zero_(),
        lambda: weight[0].zero_(),
        lambda: weight.view(-1)[:8].mul_(2),
        lambda: weight[0].__setitem__(0, 5),
        lambda: weight.T.copy_(values.T),
        lambda: nn.init.normal_(weight),
        lambda: torch.neg(values, out=weight),
        lambda: weight.__setitem__(0, 0),
        lambda: setattr(weight, "data", values),
        lambda: setattr(layer, "weight", nn.Parameter(values)),
    ]
    for change in changes:
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            change()
    with pytest.raises(ValueError, match=r"weight is \(48, 64\)"):
        layer.weight = lp.quantize(values.T, "int8")
    layer.reset_parameters()
    assert "weight=mxfp4" in repr(layer) and not torch.equal(layer.weight, values)


@on_each_device
def test_autocast_sets_the_dtype(device):
    model, x = lpt.quantize_model(network(device), "int8"), randn(3, 160, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = model(x)
    assert y.dtype == torch.bfloat16 and relative_error(y, model(x)) < 0.03


@on_each_device
def test_it_compiles_whole_and_exports(device):
    torch.compiler.reset()
    model = lpt.quantize_model(network(device), "nvfp4")
    compiled = torch.compile(
        model, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for rows in (3, 7):
        x = randn(rows, 160, device=device).requires_grad_()
        got, wanted = (
            (y := each(x), *torch.autograd.grad(y.sum(), x)) for each in (compiled, model)
        )
        assert max(map(relative_error, got, wanted)) < 1e-5
    assert relative_error(torch.export.export(model, (x,)).module()(x), model(x)) < 1e-5


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_follows_new_inputs_and_loaded_codes():
    model, other = (lpt.quantize_model(network("cuda", torch.bfloat16, n), "int4") for n in (0, 1))
    x, graph = randn(3, 160, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    x.neg_()
    model.load_state_dict(other.state_dict())
    graph.replay()
    assert_same(y, other(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("skip", [(), "out_proj", "re:.*linear", "layers.0", "re:.*(0|out_proj)"])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_pytorchs_own_encoder_computes_with_the_packed_values(skip, has_gradients):
    """Without gradients it has a fused path, and makes nested tensors of a padded batch."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    dense, x = nn.TransformerEncoder(layer, 2).eval(), randn(2, 5, 64) / 8
    packed = lpt.quantize_model(copy.deepcopy(dense), "int4-g32", skip=skip)
    values = {
        f"{n}.weight": m.weight + 0 for n, m in packed.named_modules() if hasattr(m, "_packs")
    }
    assert values and not dense.load_state_dict(values, strict=False).unexpected_keys
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.set_grad_enabled(has_gradients):
        for mask in (None, padding):
            got, wanted = (m(x, src_key_padding_mask=mask)[~padding] for m in (packed, dense))
            assert relative_error(got, wanted) < 1e-5


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8-1x128", {"scale_layout": "gemm"}),
        ("mxfp8", {"scale_layout": "gemm"}),
        ("nvfp4", {"batch_dims": 1}),
        ("nvfp4", {}),
    ],
)
def test_packed_weights_join_in_any_layout(format, options):
    layers = [lpt.QuantizedLinear(256, 64, False) for _ in range(2)]
    for size, layer in enumerate(layers, 1):
        layer.weight = lp.quantize(size * torch.randn(64, 256), format, **options)
    weights = [layer.weight for layer in layers]
    joined = torch.cat(weights).dequantize()
    assert torch.equal(joined, torch.cat([weight.dequantize() for weight in weights]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_input_is_refused_with_its_cause():
    nested = torch.nested.nested_tensor([torch.randn(2, 32), torch.randn(3, 32)])
    with pytest.raises(TypeError, match="use_nested_tensor"):
        lpt.QuantizedLinear(32, 8)(nested)


@pytest.mark.parametrize("container", [nn.ModuleList, lambda layers: nn.Sequential(*layers)])
def test_slicing_layers_in_a_graph_does_not_trace_the_watchers(container, monkeypatch):
    """They read `sys.modules`, which PyTorch 2.11 changes while it traces that."""
    layers, x = container([lpt.QuantizedLinear(32, 32) for _ in range(3)]), torch.randn(2, 32)
    monkeypatch.setattr("lowprec.torch.parents.watchers", [lambda *_: torch._dynamo.graph_break()])

    def first_two(x):
        for layer in layers[:2]:
            x = layer(x)
        return x

    compiled = torch.compile(first_two, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), layers[1](layers[0](x)))
