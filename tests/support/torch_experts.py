"""Small mixtures of experts, and the plain loop that says what a recipe does to one."""

import copy
import functools
import types

import torch
import transformers
from architectures import small_settings
from torch_helpers import randn

import lowprec as lp
from lowprec.formats.recipes import as_recipe

MODELS = {
    "Qwen3-MoE": ("Qwen3MoeForCausalLM", {"num_experts": 5}),
    "Mixtral": ("MixtralForCausalLM", {"num_local_experts": 4}),
    "DeepSeek-V3": ("DeepseekV3ForCausalLM", {"n_routed_experts": 4, "v_head_dim": 64}),
    "gpt-oss": ("GptOssForCausalLM", {"num_local_experts": 4}),
    "Llama 4": ("Llama4ForCausalLM", {"num_local_experts": 3, "num_experts_per_tok": 1}),
}


def small_model(name, **changes):
    kind, settings = getattr(transformers, MODELS[name][0]), MODELS[name][1] | changes
    torch.manual_seed(0)
    model = kind(kind.config_class(**small_settings(kind.config_class, **settings)))
    model.config.use_cache = False
    with torch.no_grad():
        for weight in experts_in(model).parameters():
            weight.normal_(0, 0.08)
            weight[-1] /= 16  # So that a scale which experts shared would show.
    return model


def experts_in(model):
    return torch.nn.ModuleList(m for m in model.modules() if hasattr(m, "gate_up_proj"))


def routed_input(experts, tokens=300, device="cpu", dtype=torch.float32):
    """Expert 1 is idle, and some slots name no expert."""
    x, count = randn(tokens, 128, device=device, dtype=dtype) / 8, experts.num_experts
    generator = torch.Generator().manual_seed(tokens)
    names = torch.tensor([0, 0, 0, *range(2, count), -1, count])
    index = names[torch.randint(len(names), (tokens, 2), generator=generator)]
    weights = torch.rand(tokens, 2, generator=generator)
    return x.requires_grad_(), index.to(device), weights.to(device).requires_grad_()


def _rounded(x, format, axis):
    if format is None:
        return x.float()
    if axis == -2 and str(format).endswith("-row"):
        format = str(format).replace("-row", "-1x128" if "fp8" in str(format) else "-g128")
    padded = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 128))
    return lp.quantize(padded, format, axis=axis).dequantize("float32")[: len(x)]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.save_for_backward(x, weight)
        ctx.recipe = recipe
        rounded = _rounded(x, recipe.input, -1) @ _rounded(weight, recipe.weight, -1).T
        return rounded.to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        (x, weight), recipe = ctx.saved_tensors, ctx.recipe
        again, columns = -2 if recipe.gradient else -1, recipe._column_format
        if recipe.weight:
            weight = lp.quantize(weight, recipe.weight, axis=again).dequantize("float32")
        dx = _rounded(dy, recipe.gradient, -1) @ weight.float()
        dw = _rounded(dy, columns("gradient"), -2).T @ _rounded(x, columns("input"), again)
        return dx, dw, None


def _project(recipe, self, name, expert, x):
    weight = getattr(self, name)[expert]
    y = _Linear.apply(x, weight.T if getattr(self, "is_transposed", True) else weight, recipe)
    return y + getattr(self, f"{name}_bias")[expert] if getattr(self, "has_bias", False) else y


def _one_at_a_time(recipe, self, x, *routing):
    project = functools.partial(_project, recipe, self)
    if not routing:
        outputs = []
        for expert, rows in enumerate(x.chunk(self.num_experts)):
            gate, up = project("gate_up_proj", expert, rows).chunk(2, -1)
            outputs.append(project("down_proj", expert, up * self.act_fn(gate)))
        return torch.cat(outputs)
    (index, weights), total = routing, torch.zeros_like(x, dtype=torch.float32)
    for expert in range(self.num_experts):
        tokens, slots = (index == expert).nonzero(as_tuple=True)
        gated = self._apply_gate(project("gate_up_proj", expert, x[tokens]))
        y = project("down_proj", expert, gated) * weights[tokens, slots, None]
        total = total.index_add(0, tokens, y.float())
    return total.to(x.dtype)


def with_plain_experts(model, recipe):
    """A copy whose experts are a loop of linear layers."""
    model = copy.deepcopy(model)
    for experts in experts_in(model):
        loop = functools.partial(_one_at_a_time, as_recipe(recipe))
        experts.forward = types.MethodType(loop, experts)
    return model
