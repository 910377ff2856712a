"""The route of two results that cuBLAS multiplies as they are, on the tensor cores."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from lowprec.arrays.derived import relaid
from lowprec.arrays.placement import Placement
from lowprec.core.elements import E4M3, E5M2
from lowprec.core.layout import Field, Shape, packed_bytes, round_up
from lowprec.core.operations import Factor, Multiply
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


@functools.lru_cache(maxsize=1024)
def _call_for(
    framework: Framework, library: Cublas, device: int, operation: Multiply, shape: Shape
) -> tuple[Task, Gemm | None, Any]:
    """What multiplies matrices that suit cuBLAS: the library itself, or else the framework."""
    task = Task(operation, shape)
    if gemm := cublas.gemm_for(task, library, device):
        return task, gemm, DirectCall(framework, device, [Request(operation, shape)], (), gemm).run
    return task, None, framework.scaled_product(task)


class TensorCoreCall(Call):
    """It copies the operands unless they are matrices of aligned sizes in the GEMM layout."""

    direct: Gemm | None = None  # Where it is the whole product, given arrays at aligned addresses.

    def __init__(self, problem: Problem) -> None:
        self._problem, operation, framework = problem, problem.operation, problem.framework
        assert isinstance(operation.a, Factor)
        sizes, bits = (problem.tokens, *problem.b.shape), operation.b.scheme.element.bits
        rows, length, columns = sizes
        length = round_up(packed_bytes(length, bits), ALIGNMENT) * 8 // bits
        self._shape = round_up(rows, ALIGNMENT), length, round_up(columns, ALIGNMENT)
        self._is_ready = False
        if 0 in sizes:
            return
        a, b = (
            dataclasses.replace(factor, scale_layout="gemm", stacked_dims=0)
            for factor in (operation.a, operation.b)
        )
        library, in_layout = framework.cublas(problem.device), Multiply(a, b, problem.dtype)
        task, gemm, self._run = _call_for(
            framework, library, problem.device, in_layout, self._shape
        )
        self._fields = [task.fields[name] for name in in_layout.inputs]
        # Rows of any rank lie as a matrix's do, unless each matrix has its own tiles of scales.
        is_in_layout = not b.scheme.has_gemm_layout or (operation, len(problem.shape)) == (
            in_layout,
            2,
        )
        self._is_ready = gemm is not None and is_in_layout and self._shape == sizes
        self.direct = gemm if self._is_ready else None

    def run(self, inputs: Sequence[Array], outputs: Any = None, numbers: Any = ()) -> list[Array]:
        problem, product = self._problem, None
        if self._is_ready:
            try:
                (product,) = self._run(inputs)
            except Misaligned:
                pass
            else:
                if len(problem.shape) == 2:
                    return [product]
        framework = problem.framework
        with framework.selecting(problem.device):
            if 0 in self._shape:
                return [framework.zeros(Field(problem.shape, problem.dtype), inputs[0])]
            if product is None:
                (product,) = self._run(self._suited(inputs))
            product = framework.contiguous(product[: problem.tokens, : problem.shape[-1]])
        # Detached so that it is no view, which autograd would not let a caller change in place.
        return [framework.detached(product.reshape(problem.shape))]

    def _suited(self, inputs: Sequence[Array]) -> list[Array]:
        framework, (a, b, _, _) = self._problem.framework, self._problem.operands(inputs)
        if a.ndim != 2:
            a = a.with_scale_layout("compact").reshape(self._problem.tokens, b.shape[0])
        arrays = [
            own for q in (a, b) for own in relaid(q._placed(), q._arrays, q.scale_layout, "gemm")
        ]
        return list(map(functools.partial(_padded, framework), arrays, self._fields))


def _padded(framework: Framework, array: Array, field: Field) -> Array:
    """The array at an aligned address, filled out with zeros, which add nothing to a product."""
    if math.prod(framework.backed(array).shape) == math.prod(field.shape):
        array = array if array.ndim == len(field.shape) else array.reshape(field.shape)
        if framework.address(array) % ALIGNMENT == 0:
            return array
    padded = framework.zeros(field, array)
    framework.write(padded, tuple(map(slice, array.shape)), array)
    return padded
