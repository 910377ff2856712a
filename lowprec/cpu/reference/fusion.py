"""What a fused cast quantizes. Each step is in float32, and is rounded where PyTorch rounds it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowprec.core.fusion import Fusion
from lowprec.core.tasks import Task
from lowprec.cpu.reference.elements import look_up
from lowprec.cpu.reference.pieces import Piece, cut, for_each, load, whole

ERF = np.frompyfunc(math.erf, 1, 1)  # NumPy has none.


def _erf(x: np.ndarray) -> np.ndarray:
    return ERF(x).astype(np.float32)


def _tanh(x: np.ndarray) -> np.ndarray:
    """In float64, since adding 1 would expose the error of NumPy's float32 tanh."""
    return np.tanh(x, dtype=np.float64).astype(np.float32)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: (
        0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    ),
}


@functools.cache
def _table(activation: str, dtype: str) -> np.ndarray:
    """The rounded activation of every 16-bit value, by its bits."""
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
    return _ACTIVATIONS[activation](every).astype(dtype).astype(np.float32)


def _activated(activation: str, gate: np.ndarray, piece: Piece) -> np.ndarray:
    if gate.itemsize > 2:
        return _ACTIVATIONS[activation](load(gate, piece))
    dtype = gate.dtype.name  # In this machine's order of bytes.
    return look_up(_table(activation, dtype), gate[piece].astype(dtype, copy=False).view(np.uint16))


def fused(fusion: Fusion, operands: dict[str, Any]) -> np.ndarray:
    """The values to quantize. It also fills any `summed`."""
    result = np.empty(operands["x"].shape, operands["x"].dtype.name, like=operands["x"])
    names = ("x", "up", "weight", "residual", "summed")
    arrays = {name: np.atleast_2d(operands[name]) for name in names if name in operands}
    x, target = arrays["x"], np.atleast_2d(result)

    def gate(piece: Piece) -> None:
        target[piece] = _activated(fusion.name, x, piece) * load(arrays["up"], piece)

    def normalize(rows: Piece) -> None:
        if "residual" in arrays:
            arrays["summed"][rows] = load(x, rows) + load(arrays["residual"], rows)
        values = load(arrays.get("summed", x), rows)
        mean_square = np.square(values).sum(axis=-1, keepdims=True) / np.float32(x.shape[-1])
        values *= 1 / np.sqrt(mean_square + np.float32(fusion.eps))
        target[rows] = values * arrays["weight"].astype(np.float32)

    unit = 1, max(x.shape[-1], 1) if fusion.normalizes else 1
    for_each(normalize if fusion.normalizes else gate, cut(whole(x.shape), unit))
    return result


def swiglu_gradient(task: Task, operands: dict[str, Any]) -> None:
    gate, up = np.hsplit(operands["x"].astype(np.float32), 2)
    gradient, sigmoid = operands["partner"].astype(np.float32), 1 / (1 + np.exp(-gate))
    of_gate = gradient * up * (sigmoid * (1 + gate * (1 - sigmoid)))
    operands["restored"][...] = np.hstack([of_gate, gradient * (gate * sigmoid)])
