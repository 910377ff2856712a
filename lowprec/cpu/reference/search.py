"""Choosing, among a few scales for each block, the one with the least squared error."""

from typing import Any

import numpy as np

from lowprec.core.scheme import Scheme
from lowprec.core.search import SUMMED_IN_PAIRS, candidates
from lowprec.cpu.reference import elements, rules
from lowprec.cpu.reference.pieces import Piece, extents
from lowprec.cpu.reference.rules import MAX, Scale, Statistics


def _sum_in_pairs(terms: np.ndarray) -> np.ndarray:
    """Sum the first axis in the kernels' order: neighbours, then their sums, and so on."""
    while len(terms) > 1:
        sums = terms[:-1:2] + terms[1::2]
        terms = np.concatenate([sums, terms[-1:]]) if len(terms) % 2 else sums
    return terms[0]


class Search:
    """The search for some blocks: `add` their values, a piece at a time, and then ask `best`."""

    def __init__(
        self,
        scheme: Scheme,
        statistics: Statistics,
        tensor_amax: np.ndarray | None,
        global_scale: np.ndarray | None,
    ) -> None:
        self._scheme, self._statistics, self._global_scale = scheme, statistics, global_scale
        self._usual = rules.scale_for(scheme, statistics, tensor_amax)
        self._numbers = np.array(candidates(scheme), np.float32)
        self._scales = [self._candidate(*numbers) for numbers in self._numbers]
        self._errors = [np.zeros_like(statistics[0]) for _ in self._numbers]
        # Errors are in units of a power of two near the amax, so that their squares stay in range.
        reach = np.abs(np.stack(statistics)).max(axis=0)
        self._size = np.clip(rules.clear_mantissa(reach), rules.SMALLEST_NORMAL, 2.0**126)

    def _candidate(self, first: Any, second: Any = None) -> Scale:
        scheme, statistics = self._scheme, self._statistics
        if scheme.scale_storage == "uint8":
            stored = np.clip(self._usual.stored + first, 0, rules.NAN_BYTES[scheme.scale_dtype] - 1)
            stored = stored.astype(np.uint8)
            return rules.from_stored(scheme, stored, None, self._global_scale, statistics)
        if scheme.has_offset:
            half = statistics[0] * 0.5 + statistics[1] * 0.5
            trimmed = statistics[0] - half * first, statistics[1] - half * second
            return rules.scale_for(scheme, trimmed, None)
        scale = rules.scale_for(scheme, (statistics[0] * np.abs(first),), None)
        stored = np.where(first < 0, -scale.stored, scale.stored)
        return scale._replace(multiplier=scale.multiplier * np.sign(first), stored=stored)

    def add(self, piece: Piece, blocks: np.ndarray, importance: np.ndarray | None) -> None:
        """`blocks` are a piece's values as `Blocking` splits them."""
        *_, rows, count, columns = blocks.shape
        *_, height, width = extents(piece)
        # As `[columns, rows, blocks...]`, NumPy's loops run along the scales.
        values = np.multiply(np.moveaxis(blocks, (-1, -3), (0, 1)), 1 / self._size, order="C")
        weights = None
        if importance is not None:
            weights = np.resize(self._weights(importance[piece[-1]]), (count, columns))
            weights = weights.T.reshape(columns, *[1] * (values.ndim - 2), count).copy()
        for scale, error in zip(self._scales, self._errors, strict=True):
            squares = self._squares(values, scale)
            if weights is not None:
                squares *= weights
            squares[width % columns or columns :, ..., -1] = 0  # What `Blocking` added.
            squares[:, height % rows or rows :, ..., -1, :] = 0
            for start in range(0, columns, SUMMED_IN_PAIRS):
                error += _sum_in_pairs(_sum_in_pairs(squares[start : start + SUMMED_IN_PAIRS]))

    def _weights(self, importance: np.ndarray) -> np.ndarray:
        """Dequantizing spreads a rotated value's error evenly over its run."""
        weights = np.abs(importance.astype(np.float32))
        if run := self._scheme.hadamard:
            runs = weights[: len(weights) // run * run].reshape(-1, run).T
            runs[...] = _sum_in_pairs(runs) / run
        return weights

    def _squares(self, values: np.ndarray, scale: Scale) -> np.ndarray:
        unit = 1 / self._size
        if scale.center is not None:
            values = values - scale.center * unit
        multiplier = np.clip(scale.multiplier * self._size, -MAX, MAX)
        errors = elements.nearest(values * multiplier, self._scheme.element, scale.zero)
        errors *= rules.step_of(scale.stored, self._scheme, self._global_scale) * unit
        errors -= values
        return np.square(errors, out=errors)

    def best(self) -> Scale:
        least, numbers = self._errors[0], np.zeros_like(self._errors[0], np.intp)
        for number, error in enumerate(self._errors):
            is_less = error < least
            least, numbers[is_less] = np.where(is_less, error, least), number
        return self._candidate(*[elements.look_up(each, numbers) for each in self._numbers.T])
