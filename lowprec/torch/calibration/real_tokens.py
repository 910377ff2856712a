"""Leaving out the rows that a model adds to the tokens that it is given."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from lowprec.torch.calibration.inputs import Watcher


class TokenWatcher(Watcher):
    """Counts neither a tensor that a matrix multiplies twice in one call, as under DoRA, nor the
    padding that models such as Longformer add to fill their last window.
    """

    def __init__(self, weights: Mapping[str, Any], axes: Mapping[str, int] | None = None) -> None:
        super().__init__(weights, axes)
        self._batch = 0
        self._last: dict[tuple[str, int], tuple[Any, Any]] = {}
        self._started: set[int] = set()  # The batches that have reached a weight.
        self._padded: dict[int, tuple[int, int, int]] = {}  # Sequences, tokens and padded length.

    @contextmanager
    def during_call(self, batch: int) -> Iterator[None]:
        self._batch = batch
        with self:
            yield
        self._last.clear()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.nn.functional.pad and self._batch not in self._started:
            x, widths = args[:2]
            if x.ndim == len(widths) == 2 and widths[0] == 0 < widths[1]:
                self._padded[self._batch] = (*x.shape, result.shape[1])
        return result

    def note(self, name: str, index: int, matrix: Any, rows: Any) -> None:
        self._started.add(self._batch)
        last, sums = self._last.get((name, index)), rows.sum(-1, dtype=torch.float32)
        # The sums show whether the model has written to it since.
        if not (last and last[0].is_set_to(rows) and torch.equal(last[1], sums)):
            self._last[name, index] = rows, sums
            super().note(name, index, matrix, self._unpadded(rows))

    def _unpadded(self, rows: Any) -> Any:
        if self._batch in self._padded:
            count, tokens, length = self._padded[self._batch]
            if rows.shape[:-1] == (count, length):
                return rows[:, :tokens]
            if rows.shape[:-1] == (length, count):
                return rows[:tokens]
        return rows
