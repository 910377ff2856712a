"""PyTorch tensors. Pointers and streams are read directly: DLPack costs more than a launch."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from lowprec.core.layout import Shape
from lowprec.core.operations import HOST, Operation
from lowprec.interop.base import Description, Framework, device_label

DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SAME_SIZE_INTEGER = {1: "uint8", 2: "int16"}


def _is_foreign_to_numpy(dtype: str) -> bool:
    """Whether NumPy has it only through ml_dtypes, so that it must cross as integers."""
    return dtype == "bfloat16" or dtype.startswith("float8")


@functools.cache
def _torch_device(device: int) -> Any:
    return torch.device(device_label(device))


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Any, x: Any, function: Callable[[Any], Any]) -> Any:
        if out is not None:
            ctx.mark_dirty(out)
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, Any, None]:
        return torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None, gradient, None


class PyTorch(Framework):
    name = "torch"
    address = staticmethod(torch.Tensor.data_ptr)
    claim = staticmethod(torch._C._increment_version)

    def owns(self, array: Any) -> bool:
        if not isinstance(array, torch.Tensor):
            return False
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"a {type(array).__name__} has no memory of its own; pass the plain tensor in it"
            )
        return True

    def describe(self, array: Any) -> Description:
        if array.is_cuda:
            device = array.get_device()
        elif array.is_cpu:
            device = HOST
        else:
            raise TypeError(f"the tensor is on {array.device}; move it to the CPU or to CUDA")
        if array.layout is not torch.strided or array.is_neg():
            raise TypeError(
                "the tensor is sparse or lazily negated; use to_dense() or resolve_neg()"
            )
        return _NAMES[array.dtype], array.shape, array.stride(), device

    def is_contiguous(self, array: Any) -> bool:
        return array.is_contiguous()

    def contiguous(self, array: Any) -> Any:
        return array.contiguous()

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return torch.cat(list(arrays), axis).contiguous()

    def reinterpret(self, array: Any, dtype: str) -> Any:
        if dtype not in DTYPES:
            raise TypeError(f"PyTorch {torch.__version__} has no dtype {dtype}")
        return array.view(DTYPES[dtype])

    def to_numpy(self, array: Any) -> np.ndarray:
        dtype, array = _NAMES[array.dtype], array.detach()
        if _is_foreign_to_numpy(dtype):
            return array.view(DTYPES[_SAME_SIZE_INTEGER[array.itemsize]]).cpu().numpy().view(dtype)
        return array.cpu().numpy()

    def from_numpy(self, array: np.ndarray, device: int) -> Any:
        dtype = array.dtype.name
        if _is_foreign_to_numpy(dtype):
            array = array.view(_SAME_SIZE_INTEGER[array.itemsize])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(array).view(DTYPES[dtype]).to(_torch_device(device))

    def from_dlpack(self, producer: Any) -> Any:
        return torch.from_dlpack(producer)

    def exportable(self, array: Any) -> Any:
        return array.detach()

    def straight_through(self, function: Callable[[Any], Any], x: Any, out: Any = None) -> Any:
        if torch.is_grad_enabled() and (x.requires_grad or (out is not None and out.requires_grad)):
            if out is not None and out.requires_grad and out.is_leaf:
                raise ValueError(
                    "out is a leaf that requires grad; write to it under torch.no_grad()"
                )
            return _StraightThrough.apply(out, x, function)
        return function(x)

    def empty(self, shape: Shape, dtype: str, device: int) -> Any:
        sizes = shape or ((),)  # PyTorch parses loose sizes much faster than a tuple of them.
        return torch.empty(*sizes, dtype=DTYPES[dtype], device=_torch_device(device))

    def assign(self, array: Any, values: np.ndarray) -> None:
        array.copy_(self.from_numpy(values, HOST))

    def stream(self, device: int) -> int:
        # The public torch.cuda.current_stream() takes as long as a launch.
        return torch._C._cuda_getCurrentRawStream(device)

    def run(
        self,
        operation: Operation,
        device: int,
        inputs: Sequence[Any],
        outputs: Sequence[Any] | None = None,
        numbers: Sequence[int] = (),
    ) -> Sequence[Any]:
        # A compiled graph cannot see what is written through a pointer, so it must break here.
        run = torch.compiler.disable(Framework.run) if is_dynamo_compiling() else Framework.run
        return run(self, operation, device, inputs, outputs, numbers)


FRAMEWORK = PyTorch()
