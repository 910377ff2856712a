"""What the weights of a running PyTorch model are multiplied by.

Products are watched rather than modules, since experts are slices of one parameter, and some models
multiply by a Linear's weight without calling it.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowprec.torch.calibration.precision import full_precision

# For each product, the place of its left operand among the arguments. The right one follows it.
_LEFT_OPERAND = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1}
_KEYWORDS = {"linear": ("input", "weight"), "matmul": ("input", "other")}
# Rounding sees each input as if this many more tokens had come, all of the average size.
_PRIOR_TOKENS = 16

MatrixKey = tuple[str, int]  # A weight's name, and the index of a matrix in it.


class Inputs:
    """The count, amax and Hessian of the rows that one matrix has been given."""

    def __init__(self) -> None:
        self.tokens = 0
        self.products = 0
        self.amax = 0.0
        # Until they outnumber their columns, rows take less memory than their product does.
        self._rows: list[Tensor] = []
        self._product: Tensor | None = None

    def add(self, x: Tensor) -> None:
        x = x.detach().reshape(-1, x.shape[-1])
        x = x[x.any(dim=1)].float()  # Some models give an expert zeros for the others' tokens.
        self.products += 1
        if len(x):
            self.tokens += len(x)
            self.amax = float(x.abs().max().clamp(min=self.amax))  # Unlike max, this keeps a NaN.
            self._rows.append(x)
            if sum(map(len, self._rows)) >= x.shape[1]:
                self._product, self._rows = self._with_rows(self._product), []

    def _with_rows(self, product: Tensor | None) -> Tensor:
        with full_precision():  # A block may turn autocast on for itself.
            for x in self._rows:
                product = x.T @ x if product is None else product.addmm_(x.T, x)
        return product

    def hessian(self) -> Tensor:
        """xᵀx, regularised: the fewer the tokens, the less their chance correlations count."""
        hessian = self._with_rows(None if self._product is None else self._product.clone())
        diagonal = hessian.diagonal()
        diagonal += diagonal.mean() * (_PRIOR_TOKENS / self.tokens)
        diagonal *= 1 + len(hessian) / self.tokens
        return hessian


class _Addition(NamedTuple):
    before: Inputs | None
    rows: Tensor  # A copy, since the model may write to its own.
    after: Inputs


class ProductMode(torch.overrides.TorchFunctionMode):
    """While it is entered, `note` is told what each matrix of some contiguous weights multiplies.

    `axes` has the axis that a weight's products sum over. By default its first product decides.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], axes: Mapping[str, int] | None = None
    ) -> None:
        super().__init__()
        self._axes = dict(axes or {})
        self.watch(weights)

    def watch(self, weights: Mapping[str, Tensor]) -> None:
        """Watch these weights from now on, and no others."""
        self._weights = {memory_of(weight): (name, weight) for name, weight in weights.items()}

    def note(self, name: str, index: int, matrix: Tensor, rows: Tensor) -> None:
        """Called for each product. `matrix` is `[out, in]`, whichever way its weight is stored."""
        raise NotImplementedError

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if kind == "multi_head_attention_forward":
            return self.attend(function, args, kwargs)
        if (place := _LEFT_OPERAND.get(kind)) is not None:
            named = [kwargs[key] for key in _KEYWORDS.get(kind, ()) if key in kwargs]
            if len(operands := [*args, *named][place : place + 2]) == 2:
                left, right = operands
                if kind == "linear":
                    self._see(right, left)
                elif right.ndim > 1:
                    self._see(right.mT, left)
                    self._see(left, right.mT)
                else:
                    self._see(left, right)
        return function(*args, **kwargs)

    def attend(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """PyTorch's attention hides its products from a mode, so the last one is taken out."""
        *others, weight, bias = args
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        heads, attention = function(*others, identity, None, **kwargs)
        self._see(weight, heads)
        return torch.nn.functional.linear(heads, weight, bias), attention

    def _see(self, operand: Tensor, x: Tensor) -> None:
        is_plain = type(operand) in (torch.Tensor, torch.nn.Parameter)  # Others may have no memory.
        if is_plain and operand.layout == torch.strided and operand.ndim > 1:
            name, weight = self._weights.get(memory_of(operand), ("", None))
            if weight is not None:
                is_last = operand.stride(-1) == 1 and operand.shape[-1] == weight.shape[-1]
                axis = -1 if is_last else -2
                for index, matrix, rows in _by_matrix(weight, operand, x):
                    if self._axes.setdefault(name, axis) == axis:
                        self.note(name, index, matrix, rows)


class InputRecorder(ProductMode):
    """Collects the `Inputs` of each matrix.

    It counts neither a tensor that a matrix multiplies twice in one call, as under DoRA, nor the
    padding that models such as Longformer add to fill their last window.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], axes: Mapping[str, int] | None = None
    ) -> None:
        super().__init__(weights, axes)
        self.inputs: dict[MatrixKey, Inputs] = {}
        self._batch = 0
        self._seen: dict[MatrixKey, tuple[Tensor, Tensor]] = {}  # The last rows, and their sums.
        self._started: set[int] = set()  # The batches that have reached a weight.
        self._padded: dict[int, tuple[int, int, int]] = {}  # Sequences, tokens and padded length.

    def watch(self, weights: Mapping[str, Tensor]) -> None:
        super().watch(weights)
        self.matrices: dict[MatrixKey, Tensor] = {}
        self._latest: _Addition | None = None

    def take(self, name: str) -> dict[int, Inputs]:
        """Remove and return a weight's inputs, by the index of each matrix that has any."""
        taken = {key[1]: self.inputs.pop(key) for key in [*self.inputs] if key[0] == name}
        return {index: inputs for index, inputs in taken.items() if inputs.tokens}

    @contextmanager
    def recording(self, batch: int) -> Iterator[None]:
        self._batch = batch
        with self:
            yield
        self._seen.clear()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.nn.functional.pad and self._batch not in self._started:
            x, widths = args[:2]
            if x.ndim == len(widths) == 2 and widths[0] == 0 < widths[1]:
                self._padded[self._batch] = (*x.shape, result.shape[1])
        return result

    def note(self, name: str, index: int, matrix: Tensor, rows: Tensor) -> None:
        self._started.add(self._batch)
        last, sums = self._seen.get((name, index)), rows.sum(-1, dtype=torch.float32)
        # The sums show whether the model has written to the rows since.
        if last and last[0].is_set_to(rows) and torch.equal(last[1], sums):
            return
        self._seen[name, index], self.matrices[name, index] = (rows, sums), matrix
        if self._batch in self._padded:
            count, tokens, length = self._padded[self._batch]
            if rows.shape[:-1] == (count, length):
                rows = rows[:, :tokens]
            elif rows.shape[:-1] == (length, count):
                rows = rows[:tokens]
        self.inputs[name, index] = self._added(self.inputs.get((name, index)), rows)

    def _added(self, before: Inputs | None, rows: Tensor) -> Inputs:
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


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return (a.device, a.dtype) == (b.device, b.dtype) and torch.equal(a, b)


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _by_matrix(weight: Tensor, operand: Tensor, x: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each whole matrix in `operand`, a view of `weight`, with its index and its rows of x."""
    size = weight.shape[-2:].numel()
    if operand.shape[-2:].numel() != size:
        return
    if operand.ndim == 2:
        yield (operand.storage_offset() - weight.storage_offset()) // size, operand, x
    elif operand.ndim == x.ndim == 3 and len(operand) == len(x):
        for matrix, rows in zip(operand, x, strict=True):
            yield from _by_matrix(weight, matrix, rows)
