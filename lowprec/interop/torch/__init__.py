"""PyTorch tensors. Pointers and streams are read directly: DLPack costs more than a launch."""

import functools
import warnings
from collections.abc import Callable, Sequence
from itertools import starmap
from operator import attrgetter
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import _C, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lowprec.core.layout import HOST, Field, Shape, View, contiguous_strides, reach_of
from lowprec.interop.base import Framework, device_label
from lowprec.interop.numpy import array_at

DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SAME_SIZE_INTEGER = {1: "uint8", 2: "int16"}
_STRIDED = torch.strided
_SHAPE, _DTYPE, _DEVICE = map(attrgetter, ("shape", "dtype", "device"))
_dispatch_modes, _is_jit_tracing = _C._len_torch_dispatch_stack, _C._is_tracing
_guards: Any = _C._dynamo.guards
_new_view = functools.partial(tuple.__new__, View)  # Half the time of View(...).


def is_current(device: int) -> bool:
    return device == HOST or _C._cuda_getDevice() == device


def signature_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's own test that tensors are like these in all but their values and addresses."""
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _is_foreign_to_numpy(dtype: str) -> bool:
    """Whether NumPy has it only through ml_dtypes, so that it must cross as integers."""
    return dtype == "bfloat16" or dtype.startswith("float8")


def _ordinal(device: Any) -> int:
    if device.type not in ("cpu", "cuda"):
        raise TypeError(f"the tensor is on {device}; move it to the CPU or to CUDA")
    return HOST if device.type == "cpu" else device.index


@functools.lru_cache(maxsize=4096)
def _strides_of(inner: Shape) -> Shape:
    """Of a contiguous array with one more dimension in front."""
    return contiguous_strides((1, *inner))


def _allocate(order: tuple[int, Sequence[tuple[Shape, Shape, torch.dtype]]]) -> list[Any]:
    device, wanted = order
    if device != HOST and _C._cuda_getDevice() == device:
        # Inductor's own way, in half the time. It takes no device but the current one.
        return list(starmap(_guards._empty_strided_cuda, wanted))
    where = device_label(device)
    return [torch.empty(shape, dtype=dtype, device=where) for shape, _, dtype in wanted]


def _wants_gradient(x: Any, out: Any) -> bool:
    if not torch.is_grad_enabled():
        return False
    if isinstance(out, Tensor) and out.requires_grad:
        if out.is_leaf:
            raise ValueError("out is a leaf that requires grad; write to it under torch.no_grad()")
        return True
    return x.requires_grad


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Any, x: Any, function: Callable[[], Any]) -> Any:
        if out is not None:
            ctx.mark_dirty(out)
        return function()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, Any, None]:
        return torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None, gradient, None

    @staticmethod
    def jvp(ctx: Any, of_out: Any, of_x: Any, _: None) -> Any:
        return of_x.clone() if of_out is None else of_out.copy_(of_x)


# As an operator, it keeps its gradient in an exported program. Compiling leaves nothing of it.
LIBRARY = torch.library.Library("lowprec", "FRAGMENT")
LIBRARY.define("with_gradient_of(Tensor x, Tensor y) -> Tensor")
LIBRARY.impl(
    "with_gradient_of",
    lambda x, y: _StraightThrough.apply(None, x, y.detach),
    "CompositeImplicitAutograd",
)


class PyTorch(Framework):
    name = "torch"
    namespace = torch
    has_quick_product = True
    address = staticmethod(Tensor.data_ptr)
    claim = staticmethod(_C._increment_version)
    if hasattr(_C, "_cuda_getCurrentRawStream"):  # The public way takes as long as a launch.
        stream = staticmethod(_C._cuda_getCurrentRawStream)

    def adapter_for(self, array: Any) -> Framework | None:
        if isinstance(array, FakeTensor | FunctionalTensor):
            return TRACED
        if not isinstance(array, Tensor):
            return None
        if type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"a {type(array).__name__} has no memory of its own; pass the plain tensor in it"
            )
        return self

    def current(self) -> Framework:
        """Whatever watches PyTorch's operators would miss what is written through a pointer."""
        if _dispatch_modes() or (is_in_torch_dispatch_mode() and _records_before_dispatch()):
            return TRACED
        if _is_jit_tracing():
            raise RuntimeError(
                "torch.jit.trace cannot record lowprec's calls; use torch.export or torch.compile"
            )
        return self

    def describe(self, array: Any) -> View:
        device = array.get_device() if array.is_cuda else _ordinal(array.device)
        if array.layout is not _STRIDED or array.is_neg():
            raise TypeError(
                "the tensor is sparse or lazily negated; use to_dense() or resolve_neg()"
            )
        return _new_view((_NAMES[array.dtype], array.shape, array.stride(), device))

    def describe_all(self, arrays: Sequence[Any]) -> Sequence[tuple]:
        """Attribute by attribute, which runs no Python for each tensor."""
        devices = list(map(_DEVICE, arrays))
        is_plain = set(map(attrgetter("layout"), arrays)) == {_STRIDED}
        if (
            not is_plain
            or devices.count(devices[0]) < len(arrays)
            or any(map(Tensor.is_neg, arrays))
        ):
            return super().describe_all(arrays)
        names, device = map(_NAMES.__getitem__, map(_DTYPE, arrays)), [_ordinal(devices[0])]
        shapes, strides = map(_SHAPE, arrays), map(Tensor.stride, arrays)
        return list(zip(names, shapes, strides, device * len(arrays), strict=True))

    def contiguous(self, array: Any) -> Any:
        return array if array.is_contiguous() else self.backed(array).contiguous()

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return torch.cat([self.backed(array) for array in arrays], axis).contiguous()

    def copy(self, array: Any) -> Any:
        return self.backed(array).clone(memory_format=torch.contiguous_format)

    def astype(self, array: Any, dtype: str) -> Any:
        return array if array.dtype == DTYPES[dtype] else self.backed(array).to(DTYPES[dtype])

    def arange(self, count: int, like: Any) -> Any:
        return torch.arange(count, device=like.device)

    def product(self, a: Any, b: Any, bias: Any = None, out: Any = None) -> Any:
        with torch.autocast(a.device.type, enabled=False):
            return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)

    def detached(self, array: Any) -> Any:
        return array.detach()

    def is_followed(self, *arrays: Any) -> bool:
        for array in arrays:
            if array is not None and array.requires_grad and torch.is_grad_enabled():
                return True
        return forward_ad._current_level >= 0

    def repeat(self, vector: Any, times: int) -> Any:
        return vector[:, None].expand(-1, times).reshape(-1)

    def reinterpret(self, array: Any, dtype: str) -> Any:
        if dtype not in DTYPES:
            raise TypeError(f"PyTorch {torch.__version__} has no dtype {dtype}")
        return array.view(DTYPES[dtype])

    def backed(self, array: Any) -> Any:
        """With no look at its address, which a meta or a fake tensor lacks."""
        reach, nbytes = reach_of(array.shape, array.stride()), array.untyped_storage().nbytes()
        if reach and (array.storage_offset() + reach) * array.itemsize > nbytes:
            raise ValueError("the tensor's storage was freed or shrunk, so its values are gone")
        return array

    def to_numpy(self, array: Any) -> np.ndarray:
        """By address, because `Tensor.numpy` forbids ever resizing the storage, as FSDP does."""
        if not array.is_cpu or array.is_conj():
            return self.share(array)
        return array_at(self.backed(array).data_ptr(), self.describe(array), array.detach())

    def share(self, array: Any) -> np.ndarray:
        dtype, array = _NAMES[array.dtype], self.exportable(array).resolve_conj()
        if _is_foreign_to_numpy(dtype):
            return array.view(DTYPES[_SAME_SIZE_INTEGER[array.itemsize]]).cpu().numpy().view(dtype)
        return array.cpu().numpy()

    def from_numpy(self, array: np.ndarray, device: int) -> Any:
        dtype = array.dtype.name
        if _is_foreign_to_numpy(dtype):
            array = array.view(_SAME_SIZE_INTEGER[array.itemsize])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(array).view(DTYPES[dtype]).to(device_label(device))

    def new_state(self, array: np.ndarray, device: int) -> Any:
        with torch.inference_mode(False):
            state = self.from_numpy(array, device).clone()
        # What torch._dynamo.mark_static_address does. CUDA graphs change no other input in place.
        state._dynamo_static_input_type = "unguarded"
        return state

    def from_dlpack(self, producer: Any) -> Any:
        return torch.from_dlpack(producer)

    def exportable(self, array: Any) -> Any:
        return self.backed(array).detach()

    def selecting(self, device: int) -> Any:
        return super().selecting(device) if device == HOST else torch.cuda.device(device)

    def straight_through(self, function: Callable[[Any], Any], x: Any, out: Any) -> Any:
        if _wants_gradient(x, out) or forward_ad._current_level >= 0:
            return _StraightThrough.apply(out, x, functools.partial(function, out))
        return function(out)

    def addresses(self, arrays: Sequence[Any], needed: Sequence[int]) -> list[int] | None:
        found = []
        for place, array in enumerate(arrays):
            found.append(address := array.data_ptr())
            room = array.untyped_storage().nbytes() if address else 0
            if offset := array.storage_offset():
                room -= offset * array.itemsize
            if room < needed[place] > 0:  # An empty view may lie beyond the end.
                return None
        return found

    def allocator(self, fields: Sequence[Field], device: int) -> Callable[[], list[Any]]:
        wanted = [(shape, shape and _strides_of(shape[1:]), DTYPES[name]) for shape, name in fields]
        return MethodType(_allocate, (device, tuple(wanted)))  # Lighter to make than a closure.

    def host_matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self.product(torch.from_numpy(a), torch.from_numpy(b)).numpy()

    def assign(self, array: Any, values: np.ndarray) -> None:
        with torch.inference_mode(array.is_inference()):
            array.copy_(self.from_numpy(values, HOST))


def _records_before_dispatch() -> bool:
    return _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)


class TracedPyTorch(PyTorch):
    """Tensors under `torch.compile`, `torch.export` or a dispatch mode. They may have no memory."""

    is_traced = True

    def current(self) -> Framework:
        return self

    def describe(self, array: Any) -> View:
        """Strides are left to the operator, which sees the real ones when it runs."""
        dtype = str(array.dtype).removeprefix("torch.")
        return View(dtype, tuple(array.shape), (), _ordinal(array.device))

    describe_all = Framework.describe_all
    selecting = Framework.selecting

    def contiguous(self, array: Any) -> Any:
        return array.contiguous()

    def is_followed(self, *arrays: Any) -> bool:
        return True

    def backed(self, array: Any) -> Any:
        return array

    def to_numpy(self, array: Any) -> np.ndarray:
        return self.share(array.clone())

    def new_state(self, array: np.ndarray, device: int) -> Any:
        if is_dynamo_compiling():
            return torch.from_numpy(array).to(device_label(device), copy=True)
        with torch.utils._python_dispatch._disable_current_modes():  # Or it would be fake for good.
            return super().new_state(array, device)

    def straight_through(self, function: Callable[[Any], Any], x: Any, out: Any) -> Any:
        if out is None:  # An exported program may later be given an x that wants one.
            return torch.ops.lowprec.with_gradient_of(x, function(None))
        if not _wants_gradient(x, out):
            return function(out)
        return out.copy_(torch.ops.lowprec.with_gradient_of(x, function(out.detach().clone())))


FRAMEWORK, TRACED = PyTorch(), TracedPyTorch()
