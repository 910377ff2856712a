"""What each of two ranks checks of weight-only QAT, for torch_parallel_ranks.py."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch_helpers import assert_same

import lowprec.torch as lpt


class Projections(nn.Module):
    """On the identity matrix it gives its weights."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(64, 64, False) for _ in "qkv")
        self.v_proj.weight.data[-1] *= 3.3  # The amax of all three is in one shard.

    def forward(self, x):
        return torch.cat([layer(x) for layer in self.children()])


def trained(format):
    return lpt.swap_linear(Projections(), recipe=lpt.Recipe(None, format, None))


def served(format, dtype=torch.float32):
    model = lpt.quantize_model(Projections().to(dtype), format)
    return torch.cat([layer.weight.dequantize().T for layer in model.children()])


def sharded(format, mesh, is_apart, **options):
    model = trained(format)
    for module in [*model.children()] * is_apart + [model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def trains_what_is_served(mesh):
    x = torch.eye(64)
    for format in ("nvfp4", "nvfp4-had16", "int4-g64-asym"):
        plan = {f"{letter}_proj": ColwiseParallel() for letter in "qkv"}
        y = parallelize_module(trained(format), mesh, plan)(x)
        assert_same(y, served(format).chunk(2, -1)[dist.get_rank()])
        for is_apart in (False, True):
            for block in (contextlib.nullcontext, lpt.reuse_weights):
                with block(model := sharded(format, mesh, is_apart)):
                    for _ in range(2):
                        assert_same(y := model(x), served(format))
                        y.sum().backward()
            model = sharded(format, mesh, is_apart, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
            with pytest.warns(UserWarning, match="cast the model to torch.bfloat16"):
                assert_same(model(x), served(format, torch.bfloat16))
    model = trained("nvfp4")
    model.compile(backend="aot_eager", fullgraph=True)
    outer = fully_shard(nn.Sequential(model), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.half))
    with pytest.warns(UserWarning, match="cast the model to torch.float16"):
        assert_same(outer(x), served("nvfp4", torch.half))
