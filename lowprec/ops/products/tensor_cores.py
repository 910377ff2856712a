"""The route of two results that cuBLAS multiplies as they are, on the tensor cores."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from lowprec.arrays.derived import relaid
from lowprec.arrays.placement import Placement
from lowprec.core.elements import E4M3, E5M2
from lowprec.core.layout import Field, packed_bytes, round_up
from lowprec.core.operations import Multiply
from lowprec.core.tasks import Task
from lowprec.core.types import Array
from lowprec.dispatch import Call, DirectCall, Request
from lowprec.interop import Framework
from lowprec.kernels.runtime import cublas
from lowprec.kernels.runtime.cublas import ALIGNMENT, Cublas, Gemm, Misaligned
from lowprec.ops.products.problem import Problem

# By scale rule and block: the kinds of scale that cuBLAS takes.
_TENSOR, _ROW, _MX = ("fp8", "tensor"), ("fp8", "row"), ("mx", (1, 32))
_GROUPS, _SQUARES = ("fp8", (1, 128)), ("fp8", (128, 128))
_NVFP4 = {("nvfp4", (1, 16)), ("nvfp4", (16, 16))}


def route(problem: Problem) -> Call | None:
    if not problem.is_of_results or problem.offsets or obstacle(problem):
        return None
    return TensorCoreCall(problem)


def obstacle(problem: Problem) -> str | None:
    """Why cuBLAS cannot take two results, or None if it can."""
    a, b, dtype = problem.a, problem.b, problem.dtype
    assert isinstance(a, Placement) and isinstance(b, Placement)
    format, schemes = a.header.format, (a.header.scheme, b.header.scheme)
    kinds, elements = {(s.rule, s.block) for s in schemes}, {s.element for s in schemes}
    has_kernel = elements == {E4M3} and kinds in ({_ROW}, {_MX}, {_GROUPS}, {_GROUPS, _SQUARES})
    has_kernel |= kinds <= _NVFP4 or (kinds == {_TENSOR} and elements in ({E4M3}, {E4M3, E5M2}))
    if not has_kernel:
        return f"cuBLAS has no kernel for {format} times {b.header.format}"
    if schemes[0].hadamard != schemes[1].hadamard:
        return "their rotations differ, and so do not cancel"
    if a.header.axis != -1 or b.header.axis != -2:
        return "both must be quantized along their last axis"
    if len(a.shape) != 2 and schemes[0].is_square:
        return f"a has shape {a.shape}, and with square blocks it must be a matrix"
    if a.tensors != 1 or b.tensors != 1:
        return "a stack of results has more than one tensor-wide scale"
    if dtype == "float64":
        return "out_dtype must be bfloat16, float16 or float32"
    if (library := problem.framework.cublas(problem.device)) is None:
        return "the tensors are not on an NVIDIA GPU"
    if kinds <= {_MX, *_NVFP4}:
        return None if library.capability >= (10, 0) else f"{format} needs a Blackwell GPU"
    takes_rows = dtype == "bfloat16" and library.has_own_rows
    if not (library.has_every_fp8_kernel or kinds == {_TENSOR} or (kinds == {_ROW} and takes_rows)):
        return f"{format} to {dtype} needs a Hopper GPU and PyTorch for CUDA 12.9 or later"
    return None if library.capability >= (8, 9) else "FP8 needs an Ada GPU or a later one"


@functools.lru_cache(maxsize=512)
def _in_gemm_layout(operation: Multiply) -> Multiply:
    a, b = (
        dataclasses.replace(factor, scale_layout="gemm", stacked_dims=0)  # type: ignore[type-var]
        for factor in (operation.a, operation.b)
    )
    return dataclasses.replace(operation, a=a, b=b)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _gemm_for(request: Request, library: Cublas, device: int) -> tuple[Task, Gemm | None]:
    task = Task(*request)
    return task, cublas.gemm_for(task, library, device)


class TensorCoreCall(Call):
    """It copies the operands unless they are matrices of aligned sizes in the GEMM layout."""

    direct: Gemm | None = None  # Where it is the whole product, given arrays at aligned addresses.

    def __init__(self, problem: Problem) -> None:
        self._problem, operation, device = problem, problem.operation(), problem.device
        scheme, sizes = operation.b.scheme, (problem.tokens, *problem.b.shape)
        (rows, length, columns), bits = sizes, scheme.element.bits
        length = round_up(packed_bytes(length, bits), ALIGNMENT) * 8 // bits
        self._shape = round_up(rows, ALIGNMENT), length, round_up(columns, ALIGNMENT)
        if 0 in sizes:
            return
        self._request = request = Request(_in_gemm_layout(operation), self._shape)
        self._task, self._gemm = _gemm_for(request, problem.framework.cublas(device), device)
        # Rows of any rank lie as a matrix's do, unless each matrix has its own tiles of scales.
        is_laid_out = operation == request.operation and len(problem.shape) == 2
        if self._shape == sizes and (is_laid_out or not scheme.has_gemm_layout):
            self.direct = self._gemm

    @functools.cached_property
    def _run(self) -> Callable[[Sequence[Array]], Sequence[Any]]:
        """For operands that suit cuBLAS: the library itself, or else the framework's call of it."""
        framework, device = self._problem.framework, self._problem.device
        if self._gemm is None:
            return framework.scaled_product(self._task)
        return DirectCall(framework, device, [self._request], launcher=self._gemm).run

    def run(self, inputs: Sequence[Array], outputs: Any = None, numbers: Any = ()) -> list[Array]:
        problem, framework = self._problem, self._problem.framework
        if 0 in self._shape:
            return [framework.zeros(Field(problem.shape, problem.dtype), inputs[0])]
        try:
            (product,) = self._run(inputs if self.direct else self._suited(inputs))
        except Misaligned:
            (product,) = self._run(self._suited(inputs))
        if problem.shape == self._shape[::2]:
            return [product]
        product = framework.contiguous(product[: problem.tokens, : problem.shape[-1]])
        # Detached so that it is no view, which autograd would not let a caller change in place.
        return [framework.detached(product.reshape(problem.shape))]

    @functools.cached_property
    def _sides(self) -> tuple[Placement, Placement, Placement, list[int]]:
        """a, a as a matrix, b, and the bytes of their arrays."""
        a, b = cast(tuple[Placement, Placement], (self._problem.a, self._problem.b))
        needed = [field.nbytes for q in (a, b) for field in q.plan.fields.values()]
        return a, a._replace(shape=(self._problem.tokens, a.shape[-1])), b, needed

    def _suited(self, inputs: Sequence[Array]) -> list[Array]:
        framework, (a, matrix, b, needed) = self._problem.framework, self._sides
        if framework.addresses(inputs, needed) is None:
            raise ValueError("the storage of a or b was freed or shrunk, so its values are gone")
        count, layout = len(a.header.names), a.header.scale_layout
        left, right = inputs[:count], relaid(b, inputs[count:], b.header.scale_layout, "gemm")
        if len(a.shape) != 2:  # Compact scales have the bytes of the matrix's.
            left, layout = relaid(a, left, layout, "compact"), "compact"
        arrays, task = [*relaid(matrix, left, layout, "gemm"), *right], self._task
        named = zip(task.operation.inputs, arrays, strict=True)
        return [_padded(framework, array, task.fields[name]) for name, array in named]


def _padded(framework: Framework, array: Array, field: Field) -> Array:
    """The array at an aligned address, filled out with zeros, which add nothing to a product."""
    if array.ndim != len(field.shape):
        array = array.reshape((-1, array.shape[-1]) if field.shape else ())
    if array.shape == field.shape and framework.address(array) % ALIGNMENT == 0:
        return array
    padded = framework.zeros(field, array)
    framework.write(padded, tuple(map(slice, array.shape)), array)
    return padded
