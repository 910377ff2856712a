"""What the weights of a running PyTorch model are multiplied by.

Products are watched rather than modules, since experts are slices of one parameter, and some models
multiply by a Linear's weight without calling it.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

# For each product, the place of its left operand among the arguments. The right one follows it.
_LEFT_OPERAND = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1}
# Rounding sees each input as if this many more tokens had come, all of the average size.
_PRIOR_TOKENS = 16


class Inputs:
    """The rows that one matrix has been given."""

    def __init__(self) -> None:
        self.tokens = 0
        self.amax = 0.0
        # Until they outnumber their columns, rows take less memory than their product does.
        self._rows: list[Any] = []
        self._product: Any = None

    def add(self, x: Any) -> None:
        x = x.detach().reshape(-1, x.shape[-1])
        x = x[x.any(dim=1)].float()  # Some models give an expert zeros for the others' tokens.
        if len(x):
            self.tokens += len(x)
            self.amax = float(x.abs().max().clamp(min=self.amax))  # Unlike max, this keeps a NaN.
            self._rows.append(x)
            if sum(map(len, self._rows)) >= x.shape[1]:
                self._product, self._rows = self._with_rows(self._product), []

    def _with_rows(self, product: Any) -> Any:
        for x in self._rows:
            product = x.T @ x if product is None else product.addmm_(x.T, x)
        return product

    def hessian(self) -> Any:
        """xᵀx, regularised: the fewer the tokens, the less their chance correlations count."""
        hessian = self._with_rows(None if self._product is None else self._product.clone())
        diagonal = hessian.diagonal()
        diagonal += diagonal.mean() * (_PRIOR_TOKENS / self.tokens)
        diagonal *= 1 + len(hessian) / self.tokens
        return hessian


class _Addition(NamedTuple):
    before: Inputs | None
    rows: Any  # A copy, since the model may write to its own.
    after: Inputs


class Watcher(torch.overrides.TorchFunctionMode):
    """While it is entered, it collects the inputs of matrices, and of each matrix of 3-D weights.

    The weights must be contiguous.
    """

    def __init__(self, weights: Mapping[str, Any]) -> None:
        super().__init__()
        self._weights = {_memory_of(weight): (name, weight) for name, weight in weights.items()}
        # By name and index. A matrix is `[out, in]`, whichever way its weight is stored.
        self.inputs: dict[tuple[str, int], Inputs] = {}
        self.matrices: dict[tuple[str, int], Any] = {}
        self._latest: _Addition | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind = getattr(function, "__name__", "")
        if (place := _LEFT_OPERAND.get(kind)) is not None and len(args) > place + 1:
            left, right = args[place : place + 2]
            if left.ndim > 1 and right.ndim > 1:
                right = right.mT if kind == "linear" else right
                self._note(right.mT, left)
                self._note(left, right.mT)
        return function(*args, **(kwargs or {}))

    def _note(self, operand: Any, x: Any) -> None:
        is_plain = type(operand) in (torch.Tensor, torch.nn.Parameter)  # Others may have no memory.
        if is_plain and (found := self._weights.get(_memory_of(operand))):
            for index, matrix, rows in _by_matrix(found[1], operand, x):
                self.matrices[found[0], index] = matrix
                self.inputs[found[0], index] = self._added(self.inputs.get((found[0], index)), rows)

    def _added(self, before: Inputs | None, rows: Any) -> Inputs:
        """Matrices that are given equal rows in turn, as q, k and v are, share one sum."""
        latest, self._latest = self._latest, None
        if latest and latest.before is before and _is_equal(latest.rows, rows):
            self._latest = latest
            return latest.after
        if before and sum(each is before for each in self.inputs.values()) == 1:
            before.add(rows)
            return before
        after = copy.deepcopy(before) or Inputs()
        after.add(rows)
        self._latest = _Addition(before, rows.clone(), after)
        return after


def _is_equal(a: Any, b: Any) -> bool:
    return (a.device, a.dtype) == (b.device, b.dtype) and torch.equal(a, b)


def _memory_of(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr()


def _by_matrix(weight: Any, operand: Any, x: Any) -> Iterator[tuple[int, Any, Any]]:
    """`operand` is a view of `weight`. A view that is less than a whole matrix gives nothing."""
    size = weight.shape[-2:].numel()
    if operand.shape[-2:].numel() != size:
        return
    if operand.ndim == 2:
        yield (operand.storage_offset() - weight.storage_offset()) // size, operand, x
    elif operand.ndim == x.ndim == 3 and len(operand) == len(x):
        for matrix, rows in zip(operand, x, strict=True):
            yield from _by_matrix(weight, matrix, rows)
