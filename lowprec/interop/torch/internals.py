"""Every private name of PyTorch's that lowprec uses, as of 2.11 and 2.13. Check them on a new one.

Each stands for what has no public form, or one that costs the host as much as a launch.
"""

import contextlib
import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "FunctionalTensor", "is_fake", "tree_leaves", "tree_map_only"]

T = TypeVar("T")

# Devices and memory. A build for the CPU lacks the first three.
current_device: Callable[[], int] = vars(_C).get("_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = vars(_C).get("_cuda_getCurrentRawStream")
are_at: Any = vars(_C).get("_tensors_data_ptrs_at_indices_equal")  # Tensors, addresses, indices.
empty_on_current_device = _C._dynamo.guards._empty_strided_cuda  # Takes shape, strides and dtype.
empty_on_host = _C._dynamo.guards._empty_strided_cpu
scaled_mm = torch._scaled_mm_v2
copy_each = torch._foreach_copy_


def own_library() -> ctypes.CDLL:
    """It has the symbols of all that PyTorch is linked with."""
    return ctypes.CDLL(_C.__file__)


@functools.lru_cache(4096)
def recent(*key: object) -> list[tuple[Callable[..., bool], Any]]:
    """What was last prepared under a key, each with a test of the tensors that it is for.

    That passes tensors that are alike in all but their values and addresses, and takes a tenth of
    the time of describing them.
    """
    return []


def remember(entries: list[Any], tensors: Sequence[Tensor], prepared: T, most: int = 4) -> T:
    """Put it first in a list from `recent`."""
    guards = _C._dynamo.guards.TensorGuards
    is_same = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    entries[:] = (is_same, prepared), *entries[: most - 1]
    return prepared


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


# Subclasses.
new_wrapper_subclass = Tensor._make_wrapper_subclass
without_subclass_overrides = _C.DisableTorchFunctionSubclass


def written_arguments(op: Any, args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
    """The arguments that a call of an ATen operator changes in place, with lists flattened."""
    schema = op._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    written = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
    return tree_leaves([given.get(name) for name in written])


# Autograd and autocast.
count_writes = _C._increment_version
is_func_transforming = _C._are_functorch_transforms_active
is_any_autocast_enabled = _C._is_any_autocast_enabled


def direct_apply(function: Any) -> Callable[..., Any]:
    """What the `apply` of an autograd function calls, after its dealings with `torch.func`."""
    return super(torch.autograd.Function, function).apply


def version_of(tensor: Tensor) -> int | None:
    """How often it was written in place; None for an inference tensor, which does not count."""
    return None if tensor.is_inference() else tensor._version


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_in_backward_pass() -> bool:
    return _C._current_graph_task_id() != -1


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_operand(node: Any, name: str) -> Tensor | None:
    """What an autograd node has saved; None if that was changed, or needs a hook to unpack."""
    if getattr(node, f"_raw_saved_{name}").unpack_hook is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}")
    except RuntimeError:
        return None


def is_traced_and_unwritten(tensor: object) -> bool:
    """Only the compiler's own tensors know of writes through `.data`."""
    return isinstance(tensor, FunctionalTensor) and not (
        torch._functionalize_has_data_mutation(tensor.elem)
        or torch._functionalize_was_storage_changed(tensor.elem)
    )


# Tracers other than Dynamo.
is_jit_tracing = _C._is_tracing
without_dispatch_modes = _disable_current_modes
count_of_modes = _C._len_torch_dispatch_stack  # In this thread, less those before dispatch.
is_any_mode_active = is_in_torch_dispatch_mode  # In any thread.


def has_mode_before_dispatch() -> bool:
    """Whether something watches this thread's operators as `torch.export` does."""
    return _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)


@contextlib.contextmanager
def without_jit_trace() -> Iterator[None]:
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


# Dynamo, whose import takes seconds.
COMPILED_CHILD = "_orig_mod"  # The name under which `torch.compile`'s wrapper holds a module.


def is_dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules


def mark_static_address(tensor: Tensor) -> None:
    """CUDA graphs change no other input in place. The public function would import Dynamo."""
    tensor._dynamo_static_input_type = "unguarded"


def constant_while_compiling(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True
    return function


def hide_from_dynamo(function: Any, may_inline: bool = False) -> None:
    """Never compile a frame of a function, nor one that it calls. Eager calls cost no more."""
    function._torchdynamo_disable = not may_inline
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def hook_around(module: Any, before: Callable[..., None], after: Callable[..., None]) -> None:
    """`after` runs on an error too. Registering it would give each module a graph of its own."""
    module._forward_pre_hooks[-1], module._forward_hooks[-1] = before, after
    module._forward_hooks_always_called[-1] = True


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(reason)


def without_nested_graph_breaks(function: Any) -> Any:
    """A break within it then undoes all of its call, and leaves that to run eagerly."""
    return torch._dynamo.disable_nested_graph_breaks(function)


def is_faking() -> bool:
    """Whether operators only work out shapes at present."""
    return torch._guards.active_fake_mode() is not None


def _translator() -> Any:
    return getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)


def may_recompute() -> bool:
    """Whether Dynamo is within a checkpoint or another nested graph, or under a memory budget."""
    is_nested = _translator() is not None and _translator().output.current_tracer.parent is not None
    has_budget = torch._functorch.config.activation_memory_budget < 1
    return torch.is_grad_enabled() and (is_nested or has_budget)


def __rmatmul__(b: Any, a: Any) -> Any:
    """The tensor's own is beyond Dynamo, where a mode calls it."""
    return a.__matmul__(b)


@constant_while_compiling
def mend_reflected_matmul() -> bool:
    """Dynamo swaps the operands of `q @ x`, and without these entries does not say that it has."""
    reflected = torch._dynamo.variables.builtin.BUILTIN_TO_TENSOR_RFN_MAP
    if operator.matmul not in reflected:
        reflected.update(dict.fromkeys((operator.matmul, operator.imatmul), __rmatmul__))
        _translator().speculation_log.clear()
        raise torch._dynamo.exc.RestartAnalysis(restart_reason="lowprec told Dynamo to reflect @")
    return True


# Inductor.
def rewrite_in_inductor(target: Any, rewrite: Callable[[torch.fx.Node], None]) -> None:
    """Have it pass each call of an operator to `rewrite`, last first, once all is decomposed."""
    from torch._inductor import pattern_matcher
    from torch._inductor.fx_passes.post_grad import pass_patterns

    pattern: Any = pattern_matcher.CallFunctionVarArgs(target, users=pattern_matcher.MULTIPLE)
    register = pattern_matcher.register_graph_pattern(pattern, pass_dict=pass_patterns[0])
    register(lambda match, *_, **__: rewrite(match.output_node()))


def is_known_equal(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """With no guard on any symbol among them."""
    shapes = torch.fx.experimental.symbolic_shapes
    return shapes.statically_known_true(shapes.sym_eq(tuple(sizes), tuple(others)))


# torch.distributed.
def all_reduce_max(tensor: Tensor, group_name: str) -> Tensor:
    """Out of place, so that the compiler can follow it."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "max", group_name))


def group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def local_tensor(dtensor: Any) -> Tensor:
    """The shard itself. `to_local` gives a view that autograd follows."""
    return dtensor._local_tensor


def refresh_broadcast_buffers(ddp: Any) -> None:
    """Have DDP read its `parameters_to_ignore` again."""
    ddp._assign_modules_buffers()
