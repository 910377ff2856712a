"""PyTorch tensors. Pointers and streams are read directly: DLPack costs more than a launch."""

import ctypes
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import starmap
from types import MethodType

import numpy as np
import torch
from torch import Tensor

from lowprec.core.arguments import Symbol
from lowprec.core.layout import HOST, Field, Shape, View, contiguous_strides, reach_of
from lowprec.cpu.threads import Threads
from lowprec.interop.base import Framework, WrappedArray, device_label
from lowprec.interop.numpy import array_at
from lowprec.interop.torch import gradients, internals, scaled
from lowprec.interop.torch.internals import (
    count_of_modes,
    current_device,
    is_any_mode_active,
    is_jit_tracing,
)

Symbol.register(torch.SymInt)

DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SAME_SIZE_INTEGER = {1: "uint8", 2: "int16"}
_PAUSE_SOFT = 1
_STRIDED = torch.strided
_new_view = functools.partial(tuple.__new__, View)  # Half the time of View(...).


def is_current(device: int) -> bool:
    return device == HOST or current_device() == device


def _is_foreign_to_numpy(dtype: str) -> bool:
    """Whether NumPy has it only through ml_dtypes, so that it must cross as integers."""
    return dtype == "bfloat16" or dtype.startswith("float8")


def _ordinal(device: torch.device) -> int:
    if device.type not in ("cpu", "cuda"):
        raise TypeError(f"the tensor is on {device}; move it to the CPU or to CUDA")
    return HOST if device.type == "cpu" else device.index


@functools.lru_cache(maxsize=4096)
def _strides_of(inner: Shape) -> Shape:
    """Of a contiguous array with one more dimension in front."""
    return contiguous_strides((1, *inner))


@functools.cache
def _openmp() -> int | None:
    """The way into PyTorch's pool of threads, if that is OpenMP's."""
    library = internals.own_library()
    if not all(hasattr(library, name) for name in ("GOMP_parallel", "omp_pause_resource_all")):
        return None
    # A child would wait for ever for the pool's threads, unless they have ended before the fork.
    os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _PAUSE_SOFT))
    return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value


def _allocate(order: tuple[int, Sequence[tuple[Shape, Shape, torch.dtype]]]) -> list[Tensor]:
    device, wanted = order
    if device == HOST:  # Inductor's own ways take half the time, and no GPU but the current one.
        return list(starmap(internals.empty_on_host, wanted))
    if current_device() == device:
        return list(starmap(internals.empty_on_current_device, wanted))
    where = device_label(device)
    return [torch.empty(shape, dtype=dtype, device=where) for shape, _, dtype in wanted]


class PyTorch(Framework[Tensor]):
    name = "torch"
    namespace = torch
    has_gpu_product = True
    gathers_by_integers = False
    mask_dtypes = ("uint8",)
    address = staticmethod(Tensor.data_ptr)
    claim = staticmethod(internals.count_writes)
    stream = staticmethod(internals.current_stream)
    straight_through = staticmethod(gradients.straight_through)
    cublas = staticmethod(scaled.cublas_of)
    scaled_product = staticmethod(scaled.product_for)

    def adapter_for(self, array: object) -> Framework | None:
        if isinstance(array, internals.FakeTensor | internals.FunctionalTensor):
            return TRACED
        if not isinstance(array, Tensor):
            return None
        if type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise WrappedArray(array, self.name)
        return self

    def current(self) -> Framework:
        """Whatever watches PyTorch's operators would miss what is written through a pointer."""
        if count_of_modes() or (is_any_mode_active() and internals.has_mode_before_dispatch()):
            return TRACED
        if is_jit_tracing():
            raise RuntimeError(
                "torch.jit.trace cannot record lowprec's calls; use torch.export or torch.compile"
            )
        return self

    def describe(self, array: Tensor) -> View:
        device = array.get_device() if array.is_cuda else _ordinal(array.device)
        if array.layout is not _STRIDED or array.is_neg():
            raise TypeError(
                "the tensor is sparse or lazily negated; use to_dense() or resolve_neg()"
            )
        return _new_view((_NAMES[array.dtype], array.shape, array.stride(), device))

    def describe_all(self, arrays: Sequence[Tensor]) -> Sequence[tuple]:
        recent = internals.recent("views", len(arrays), arrays[0].numel(), arrays[-1].numel())
        for is_same, views in recent:
            if is_same(*arrays):
                return views
        return internals.remember(recent, arrays, tuple(map(self.describe, arrays)))

    def contiguous(self, array: Tensor) -> Tensor:
        return array if array.is_contiguous() else self.backed(array).contiguous()

    def concatenate(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat([self.backed(array) for array in arrays], axis).contiguous()

    def copy(self, array: Tensor) -> Tensor:
        return self.backed(array).clone(memory_format=torch.contiguous_format)

    def astype(self, array: Tensor, dtype: str) -> Tensor:
        return array if array.dtype == DTYPES[dtype] else self.backed(array).to(DTYPES[dtype])

    def arange(self, count: int, like: Tensor, start: int = 0, step: int = 1) -> Tensor:
        return torch.arange(start, start + count * step, step, device=like.device)

    def beside(self, array: np.ndarray | Tensor, like: Tensor) -> Tensor:
        array = self.from_numpy(array, HOST) if isinstance(array, np.ndarray) else array
        array = self.backed(array)
        return array if array.device == like.device else array.to(like.device)

    def write(self, array: Tensor, index: object, values: Tensor) -> Tensor:
        """Or it would raise midway, at an inference tensor or one that requires a gradient."""
        is_tracked = values.requires_grad and torch.is_grad_enabled()
        with torch.inference_mode() if array.is_inference() else torch.set_grad_enabled(is_tracked):
            return super().write(array, index, values)

    def product(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        with torch.autocast(a.device.type, enabled=False):
            if b.ndim > 2:
                return super().product(a, b, bias)
            return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)

    def detached(self, array: Tensor) -> Tensor:
        return array.detach()

    def is_followed(self, *arrays: Tensor | None) -> bool:
        for array in arrays:
            if array is not None and array.requires_grad and torch.is_grad_enabled():
                return True
        return internals.is_in_forward_mode()

    def repeat(self, vector: Tensor, times: int) -> Tensor:
        return vector[:, None].expand(-1, times).reshape(-1)

    def reinterpret(self, array: Tensor, dtype: str) -> Tensor:
        if dtype not in DTYPES:
            raise TypeError(f"PyTorch {torch.__version__} has no dtype {dtype}")
        return array.view(DTYPES[dtype])

    def backed(self, array: Tensor) -> Tensor:
        """With no look at its address, which a meta or a fake tensor lacks."""
        reach, nbytes = reach_of(array.shape, array.stride()), array.untyped_storage().nbytes()
        if reach and (array.storage_offset() + reach) * array.itemsize > nbytes:
            raise ValueError("the tensor's storage was freed or shrunk, so its values are gone")
        return array

    def to_numpy(self, array: Tensor) -> np.ndarray:
        """By address, because `Tensor.numpy` forbids ever resizing the storage, as FSDP does."""
        if not array.is_cpu or array.is_conj():
            return self.share(array)
        return array_at(self.backed(array).data_ptr(), self.describe(array), array.detach())

    def share(self, array: Tensor) -> np.ndarray:
        dtype, array = _NAMES[array.dtype], self.exportable(array).resolve_conj()
        if _is_foreign_to_numpy(dtype):
            return array.view(DTYPES[_SAME_SIZE_INTEGER[array.itemsize]]).cpu().numpy().view(dtype)
        return array.cpu().numpy()

    def from_numpy(self, array: np.ndarray, device: int) -> Tensor:
        dtype = array.dtype.name
        if _is_foreign_to_numpy(dtype):
            array = array.view(_SAME_SIZE_INTEGER[array.itemsize])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(array).view(DTYPES[dtype]).to(device_label(device))

    def move(self, array: Tensor, device: int) -> Tensor:
        return self.backed(array).detach().to(device_label(device))

    def new_state(self, array: np.ndarray | Tensor, device: int) -> Tensor:
        """A compiled graph hands NumPy's array over as a tensor."""
        with torch.inference_mode(False):
            state = torch.as_tensor(array).to(device_label(device), copy=True)
        internals.mark_static_address(state)
        return state

    def from_dlpack(self, producer: object) -> Tensor:
        return torch.from_dlpack(producer)

    def exportable(self, array: Tensor) -> Tensor:
        return self.backed(array).detach()

    def selecting(self, device: int) -> AbstractContextManager:
        return super().selecting(device) if is_current(device) else torch.cuda.device(device)

    def addresses(self, arrays: Sequence[Tensor], needed: Sequence[int]) -> list[int] | None:
        found = []
        for place, array in enumerate(arrays):
            found.append(address := array.data_ptr())
            room = array.untyped_storage().nbytes() if address else 0
            if offset := array.storage_offset():
                room -= offset * array.itemsize
            if room < needed[place] > 0:  # An empty view may lie beyond the end.
                return None
        return found

    def address_test(self, count: int) -> Callable[[list[Tensor], list[int]], bool]:
        if (are_at := internals.are_at) is None:
            return super().address_test(count)
        indices = list(range(count))
        return lambda arrays, addresses: are_at(arrays, addresses, indices)

    def allocator(self, fields: Sequence[Field], device: int) -> Callable[[], list[Tensor]]:
        wanted = [(shape, shape and _strides_of(shape[1:]), DTYPES[name]) for shape, name in fields]
        return MethodType(_allocate, (device, tuple(wanted)))  # Lighter to make than a closure.

    def allocate(self, fields: Sequence[Field], like: Tensor) -> list[Tensor]:
        return [like.new_empty(shape, dtype=DTYPES[dtype]) for shape, dtype in fields]

    def zeros(self, field: Field, like: Tensor) -> Tensor:
        return like.new_zeros(field.shape, dtype=DTYPES[field.dtype])

    def host_threads(self) -> Threads:
        return torch.get_num_threads(), _openmp()

    def host_matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self.product(torch.from_numpy(a), torch.from_numpy(b)).numpy()

    def assign(self, array: Tensor, values: np.ndarray) -> None:
        with torch.inference_mode(array.is_inference()):
            array.copy_(self.from_numpy(values, HOST))


class TracedPyTorch(PyTorch):
    """Tensors under `torch.compile`, `torch.export` or a dispatch mode. They may have no memory."""

    is_traced = True

    def current(self) -> Framework:
        return self

    def describe(self, array: Tensor) -> View:
        """Strides are left to the operator, which sees the real ones when it runs."""
        dtype = str(array.dtype).removeprefix("torch.")
        return View(dtype, tuple(array.shape), (), _ordinal(array.device))

    describe_all = Framework.describe_all
    selecting = Framework.selecting
    write = Framework.write
    straight_through = staticmethod(gradients.recorded_straight_through)

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def copy(self, array: Tensor) -> Tensor:
        """Inductor drops a `clone` of an input if both are then written, and so mixes them up."""
        return torch.where(array.new_ones((), dtype=torch.bool), array, array).contiguous()

    def is_followed(self, *arrays: Tensor | None) -> bool:
        return True

    def backed(self, array: Tensor) -> Tensor:
        return array

    def exportable(self, array: Tensor) -> Tensor:
        if internals.is_fake(array):
            raise TypeError("a tensor that is being traced has no values to read or to share")
        return array.detach()

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return self.share(array.clone())

    def new_state(self, array: np.ndarray | Tensor, device: int) -> Tensor:
        if isinstance(array, Tensor):
            return array.to(device_label(device), copy=True)
        with internals.without_dispatch_modes():  # Or it would be fake for good.
            return super().new_state(array, device)


FRAMEWORK, TRACED = PyTorch(), TracedPyTorch()
