"""What each of two ranks checks of experts, for torch_parallel_ranks.py."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_experts import experts_in, small_model
from torch_helpers import relative_error

import lowprec.torch as lpt


def _gradients(model, ranks):
    for rank in ranks:
        tokens = torch.randint(96, (1, 20 + rank), generator=torch.Generator().manual_seed(rank))
        (model(tokens, labels=tokens).loss / len(ranks)).backward()
    found = [weight.grad for weight in experts_in(model).parameters()]
    return [each.full_tensor() if hasattr(each, "placements") else each for each in found]


def _sharded(model, mesh, is_apart):
    for module in [*experts_in(model)] * is_apart + [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def experts_get_the_mean_gradient(mesh):
    dense = small_model("Qwen3-MoE")
    swapped = lpt.swap_linear(copy.deepcopy(dense), recipe="fp8-blockwise")
    wanted = _gradients(copy.deepcopy(swapped), range(2))
    late = _sharded(copy.deepcopy(dense), mesh, is_apart=True)
    for model in (
        DistributedDataParallel(copy.deepcopy(swapped)),
        _sharded(copy.deepcopy(swapped), mesh, is_apart=False),
        _sharded(copy.deepcopy(swapped), mesh, is_apart=True),
        lpt.swap_linear(late, recipe="fp8-blockwise"),
    ):
        assert max(map(relative_error, _gradients(model, [dist.get_rank()]), wanted)) < 1e-5
