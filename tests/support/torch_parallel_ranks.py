"""What each of two ranks checks of parallel models, when test_torch_distributed.py starts it."""

import contextlib
import copy
import functools
import sys
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch_expert_ranks import experts_get_the_mean_gradient
from torch_helpers import assert_same, randn, relative_error
from torch_qat_ranks import trains_what_is_served

import lowprec as lp
import lowprec.torch as lpt
from lowprec.torch import Recipe
from lowprec.torch.training import autograd, stateful

ROTATED = Recipe("nvfp4", "nvfp4-16x16", "nvfp4", hadamard=16)  # Each rank has its own noise.
RECIPES = ["fp8-blockwise", "fp8-current", "fp8-delayed", ROTATED]
RECIPES += [Recipe(None, "nvfp4", None), Recipe("fp8", "int4", None), Recipe(*["fp8-had16"] * 3)]


def model_of(recipe):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 256, False), nn.ReLU(), nn.Linear(256, 128))
    model[0].weight.data[:128] *= 0.3  # So that shards differ in their amax.
    model[2].weight.data[:, 128:] *= 0.3
    return lpt.swap_linear(model, recipe=recipe)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, forward=None, part=lambda x: x, share=1, optimizer=None):
    """Two steps of two micro-batches. Weights stay as they are, so sums' last bits move no code."""
    optimizer, outcomes = optimizer or torch.optim.SGD(model.parameters(), 0.0), []
    for step in range(2):
        for seed in (2 * step, 2 * step + 1):
            x = part(randn(256, 128, seed=seed)).clone().requires_grad_()
            y = (forward or model)(x)
            y.backward(part(randn(256, 128, seed=seed + 9)))
            outcomes.append([y.detach(), x.grad])
        gradients = [whole(each.grad) * share for each in model.parameters()]
        optimizer.step()
        optimizer.zero_grad()
    return outcomes, [*gradients, *map(whole, model.buffers())]


@functools.cache
def alone(recipe):
    return train(model_of(recipe))


def assert_alike(actual, recipe, part=lambda x: x):
    outcomes, rest = alone(recipe)
    expected = [*[part(each) for pair in outcomes for each in pair], *rest]
    actual = [*[each for pair in actual[0] for each in pair], *actual[1]]
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert max(errors) < 1e-5, (recipe, errors)


def own_rows(x):
    return x.chunk(2)[dist.get_rank()]


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


def with_ddp(recipe, mesh):
    return DistributedDataParallel(model_of(recipe))


def with_fsdp(recipe, mesh):
    model = model_of(recipe)
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def with_tp(recipe, mesh, layout=None):
    plan = {"0": ColwiseParallel(input_layouts=layout), "2": RowwiseParallel(output_layouts=layout)}
    return parallelize_module(model_of(recipe), mesh, plan)


def gives_the_single_process_results(mesh):
    for recipe in RECIPES:
        for wrap in (with_ddp, with_fsdp):
            assert_alike(train(wrap(recipe, mesh), part=own_rows, share=2), recipe, own_rows)
        assert_alike(train(with_tp(recipe, mesh, Shard(0)), part=own_rows), recipe, own_rows)
    assert_alike(train(with_tp("mxfp8", mesh)), "mxfp8")


def also_compiled_recomputed_and_reused(mesh):
    weight_only = Recipe(None, "nvfp4", None)
    for recipe in ("fp8-current", "fp8-delayed", weight_only):
        model = with_tp(recipe, mesh)
        assert_alike(train(model, compiled(model)), recipe)
    model = DistributedDataParallel(compiled(model_of("fp8-current"), "inductor"))
    assert_alike(train(model, part=own_rows, share=2), "fp8-current", own_rows)
    model = with_fsdp("fp8-current", mesh)
    forward = functools.partial(checkpoint, model, use_reentrant=False)
    assert_alike(train(model, forward, own_rows, 2), "fp8-current", own_rows)
    for recipe in ("fp8-delayed", weight_only):
        for wrap in (with_fsdp, with_tp):
            outcomes = []
            for block in (lpt.reuse_weights, contextlib.nullcontext):
                model = wrap(recipe, mesh)
                optimizer = torch.optim.SGD(model.parameters(), 1e-4)
                with block(model):
                    outcomes.append(train(model, optimizer=optimizer))
            assert_same(*outcomes)


def takes_a_sharded_input_and_one_on_its_way(mesh):
    for recipe in ("fp8-current", Recipe("fp8", "int4", None)):
        plain, x = model_of(recipe)[0], randn(256, 128)
        layer = copy.deepcopy(plain)
        layer.weight = nn.Parameter(distribute_tensor(plain.weight.detach(), mesh))
        sharded = distribute_tensor(x, mesh, [Shard(0)])
        for each, y in ((layer, layer(sharded).full_tensor()), (plain, plain(x))):
            y.backward(x.repeat(1, 2))
            assert relative_error(y, plain(x)) < 1e-6, each
        assert relative_error(whole(layer.weight.grad), plain.weight.grad) < 1e-6
        pending = sharded.requires_grad_().redistribute(mesh, [Replicate()], async_op=True)
        y = plain(pending.to_local())
        assert_same(y, plain(x))
        assert torch.autograd.grad(y.sum(), sharded)[0].to_local().any()
    with pytest.raises(TypeError, match="DTensor"):
        model = with_tp("fp8-current", mesh)
        model[0].forward(x)


def delayed_scales_take_one_message_a_step(mesh, rank):
    model = with_ddp("fp8-delayed", mesh)
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.0)
    with mock.patch.object(stateful, "largest_among", wraps=stateful.largest_among) as reduce:
        assert_alike(train(model, None, own_rows, 2, zero), "fp8-delayed", own_rows)
    assert [len(call.args[0]) for call in reduce.call_args_list] == [6, 6]
    with mock.patch.object(autograd, "largest_among", side_effect=AssertionError):
        train(model, None, own_rows, 2, zero)  # Only the first step shares each cast's amax.
    for wrap in (with_ddp, with_fsdp, with_tp):
        first, resumed = wrap("fp8-delayed", mesh), wrap("fp8-delayed", mesh)
        train(first, part=own_rows)
        set_model_state_dict(resumed, get_model_state_dict(first))
        assert_same(train(resumed, part=own_rows), train(first, part=own_rows))


def layers_may_run_on_one_rank_only(mesh, rank):
    class Experts(nn.ModuleList):
        def forward(self, x):
            return self[rank](x) if rank else self[0](self[0](x))

    for recipe in ("fp8-current", "fp8-delayed"):
        experts = Experts(lpt.Linear(128, 128, recipe=recipe) for _ in range(2))
        train(DistributedDataParallel(experts, find_unused_parameters=True), part=own_rows)
        for buffer in experts.buffers():
            assert_same(distribute_tensor(buffer.clone(), mesh).to_local(), buffer)
    model, x = with_ddp("fp8-current", mesh), randn(8, 128, seed=rank)
    model(x).sum().backward()
    if rank:
        assert_same(model.module.eval()(x), model_of("fp8-current")(x))


def scales_are_shared_as_told(mesh, rank):
    x, model = own_rows(randn(256, 128)), model_of("fp8-current")
    own = model(x)
    lpt.share_scales(model, dist.group.WORLD)
    assert_alike((train(model, part=own_rows)[0], alone("fp8-current")[1]), "fp8-current", own_rows)
    lpt.share_scales(model, None)
    assert_same(DistributedDataParallel(model)(x), own)
    by_format = lpt.swap_linear(model_of("mxfp8"), "fp8")
    assert_same(DistributedDataParallel(by_format)(x), own)
    model, x = with_ddp("nvfp4", mesh), randn(32, 128).requires_grad_()
    model(x).square().sum().backward()
    first = distribute_tensor(x.grad.clone(), mesh).to_local()
    assert torch.equal(first, x.grad) == (rank == 0)  # Each rank has its own noise.


def replicas_draw_the_same_noise(mesh):
    torch.manual_seed(0)
    layer = distribute_module(lpt.Linear(64, 64, recipe="nvfp4"), mesh)
    layer(distribute_tensor(randn(32, 64), mesh, [Replicate()])).square().sum().backward()
    gradient = layer.weight.grad.to_local()
    assert_same(*DTensor.from_local(gradient[None], mesh, [Shard(0)]).full_tensor())


def a_forward_pass_before_the_step_hides_no_optimizer(mesh):
    model = fully_shard(nn.Sequential(lpt.Linear(64, 64, recipe="fp8-delayed")), mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters())
    model(randn(32, 64)).sum().backward()
    with torch.no_grad():
        model(randn(32, 64))
    assert model[0].__getstate__()["_sharded_weight"] is None  # No pickle holds a weak reference.
    optimizer.step()
    assert model[0].input_multiplier > 0


def rounds_a_dtensor_as_a_whole(mesh):
    cases = [("nvfp4", {}), ("nvfp4-had16", {"axis": 0}), ("fp8-128x128", {}), ("fp8-row", {})]
    cases += [("int4-g32-asym", {"search": True}), ("int8-tensor", {}), ("fp8", {"amax": 3.0})]
    cases += [("mxfp4", {"rounding": "stochastic", "seed": 1}), ("fp8", {"batch_dims": 1})]
    for shape in [(256, 256), (72, 200), (1, 64)]:
        x = randn(*shape)
        for placement in (Shard(0), Shard(1), Replicate()):
            for format, options in cases:
                sharded = distribute_tensor(x, mesh, [placement]).requires_grad_()
                rounded = lp.fake_quantize(sharded, format, **options)
                assert rounded.placements == (placement,)
                assert_same(rounded.full_tensor(), lp.fake_quantize(x, format, **options))
                rounded.backward(sharded.detach())
                assert_same(sharded.grad.full_tensor(), x)
    halves = DTensor.from_local(x / 2, mesh, [Partial()])
    assert_same(lp.fake_quantize(halves, "mxfp4").to_local(), lp.fake_quantize(x, "mxfp4"))
    with CommDebugMode() as watched:
        lp.fake_quantize(DTensor.from_local(x, mesh, [Shard(1)]), "nvfp4")
    assert list(watched.get_comm_counts().items()) == [(torch.ops.c10d_functional.all_reduce, 1)]
    with pytest.raises(TypeError, match="out is given with a DTensor"):
        lp.fake_quantize(sharded, "fp8", out=x)


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*view tensor.*")  # FSDP2's.
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    rounds_a_dtensor_as_a_whole(mesh)
    gives_the_single_process_results(mesh)
    also_compiled_recomputed_and_reused(mesh)
    takes_a_sharded_input_and_one_on_its_way(mesh)
    delayed_scales_take_one_message_a_step(mesh, rank)
    layers_may_run_on_one_rank_only(mesh, rank)
    scales_are_shared_as_told(mesh, rank)
    replicas_draw_the_same_noise(mesh)
    a_forward_pass_before_the_step_hides_no_optimizer(mesh)
    trains_what_is_served(mesh)
    experts_get_the_mean_gradient(mesh)
    dist.barrier()
    sys.stdout.write(f"rank {rank} passed\n")
    dist.destroy_process_group()
