"""The route of two results to the framework's own scaled product, on GPUs other than Hopper."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

from lowprec.arrays.derived import relaid
from lowprec.arrays.placement import Placement
from lowprec.core.elements import E4M3, E5M2
from lowprec.core.layout import Field, packed_bytes, round_up
from lowprec.core.operations import Multiply
from lowprec.core.tasks import Task
from lowprec.core.types import Array
from lowprec.dispatch import Call
from lowprec.interop import Framework
from lowprec.ops.products.problem import Problem

_ALIGNMENT = 16  # cuBLAS wants this multiple of rows, of bytes in a row and of an address.

# By scale rule and block: the kinds of scale that cuBLAS takes.
_TENSOR, _ROW, _MX = ("fp8", "tensor"), ("fp8", "row"), ("mx", (1, 32))
_NVFP4 = {("nvfp4", (1, 16)), ("nvfp4", (16, 16))}


def obstacle(problem: Problem) -> str | None:
    """Why cuBLAS cannot take two results that are blocked along K, or None if it can."""
    a, b, dtype = problem.a, problem.b, problem.dtype
    assert isinstance(a, Placement) and isinstance(b, Placement)
    if (library := problem.framework.cublas(problem.device)) is None:
        return "the tensors are not on an NVIDIA GPU"
    format, schemes = a.header.format, (a.header.scheme, b.header.scheme)
    kinds, elements = {(s.rule, s.block) for s in schemes}, {s.element for s in schemes}
    has_kernel = elements == {E4M3} and kinds in ({_ROW}, {_MX})
    has_kernel |= kinds <= _NVFP4 or (kinds == {_TENSOR} and elements in ({E4M3}, {E4M3, E5M2}))
    if not has_kernel:
        return f"this GPU has no kernel for {format} times {b.header.format}"
    if problem.offsets or len(b.shape) != 2:
        return "offsets and stacks of matrices need a Hopper GPU"
    if len(a.shape) != 2 and schemes[0].is_square:
        return f"a has shape {a.shape}, and with square blocks it must be a matrix"
    if a.tensors != 1 or b.tensors != 1:
        return "a stack of results has more than one tensor-wide scale"
    if kinds <= {_MX, *_NVFP4}:
        return None if library.capability >= (10, 0) else f"{format} needs a Blackwell GPU"
    if kinds == {_ROW} and not (dtype == "bfloat16" and library.has_own_rows):
        return f"{format} to {dtype} needs a Hopper GPU"
    return None if library.capability >= (8, 9) else "FP8 needs an Ada GPU or a later one"


@functools.lru_cache(maxsize=512)
def _in_gemm_layout(operation: Multiply) -> Multiply:
    a, b = (
        dataclasses.replace(factor, scale_layout="gemm", stacked_dims=0)  # type: ignore[type-var]
        for factor in (operation.a, operation.b)
    )
    return dataclasses.replace(operation, a=a, b=b)  # type: ignore[arg-type]


class ScaledCall(Call):
    """It copies the operands unless they are matrices of aligned sizes in the GEMM layout."""

    def __init__(self, problem: Problem) -> None:
        self._problem, operation = problem, _in_gemm_layout(problem.operation())
        self._a, self._b = cast(tuple[Placement, Placement], (problem.a, problem.b))
        (length, columns), bits = problem.b.shape, operation.b.scheme.element.bits
        length = round_up(packed_bytes(length, bits), _ALIGNMENT) * 8 // bits
        shape = round_up(problem.tokens, _ALIGNMENT), length, round_up(columns, _ALIGNMENT)
        self._task = Task(operation, shape)
        self._multiply = problem.framework.scaled_product(self._task)
        self._needed = [own.nbytes for q in (self._a, self._b) for own in q.plan.fields.values()]

    def run(self, inputs: Sequence[Array], outputs: Any = None, numbers: Any = ()) -> list[Array]:
        problem, framework = self._problem, self._problem.framework
        if 0 in self._task.shape:
            return [framework.zeros(Field(problem.shape, problem.dtype), inputs[0])]
        (product,) = self._multiply(self._suited(inputs))
        if problem.shape == self._task.shape[::2]:
            return [product]
        product = framework.contiguous(product[: problem.tokens, : problem.shape[-1]])
        # Detached so that it is no view, which autograd would not let a caller change in place.
        return [framework.detached(product.reshape(problem.shape))]

    def _suited(self, inputs: Sequence[Array]) -> list[Array]:
        framework, a, b = self._problem.framework, self._a, self._b
        if framework.addresses(inputs, self._needed) is None:
            raise ValueError("the storage of a or b was freed or shrunk, so its values are gone")
        count, layout = len(a.header.names), a.header.scale_layout
        left, right = inputs[:count], relaid(b, inputs[count:], b.header.scale_layout, "gemm")
        if len(a.shape) != 2:  # Compact scales have the bytes of the matrix's.
            left, layout = relaid(a, left, layout, "compact"), "compact"
        matrix = a._replace(shape=(self._problem.tokens, a.shape[-1]))
        arrays, task = [*relaid(matrix, left, layout, "gemm"), *right], self._task
        named = zip(task.operation.inputs, arrays, strict=True)
        return [_suited(framework, array, task.fields[name]) for name, array in named]


def _suited(framework: Framework, array: Array, field: Field) -> Array:
    if array.ndim != len(field.shape):
        array = array.reshape((-1, array.shape[-1]) if field.shape else ())
    if array.shape == field.shape and framework.address(array) % _ALIGNMENT == 0:
        return array
    return framework.padded(array, field)
