"""GPTQ (Frantar et al., 2022), in the form of LDLQ (Chee et al., 2023), which inverts nothing.

With the Hessian as `L D Lᵀ`, a row's loss is `Σ D[k] · (e[k] + Σ e[j] · L[j, k])²` over j > k. So
columns are rounded from last to first, each to cancel what those before have left in its term.
"""

import math
import numbers
from typing import Any

import numpy as np

from lowprec import dispatch, interop
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core import dtypes
from lowprec.core.layout import round_up
from lowprec.core.operations import RoundWithFeedback
from lowprec.core.types import Array, ArrayT
from lowprec.formats import Format, as_format
from lowprec.formats.base import unrotated
from lowprec.interop import Framework, outside_graph
from lowprec.ops import array_options, values
from lowprec.ops.quantizing import quantize

_RETRIED_DAMPINGS = (1e-6, 1e-4, 1e-2, 1e-1, 1.0)


@outside_graph
def gptq(
    w: ArrayT,
    format: Format | str,
    hessian: Array,
    *,
    damping: float = 0.01,
    amax: float | Array | None = None,
) -> QuantizedArray[ArrayT]:
    """Quantize a weight by GPTQ, so that `x @ w.T` changes little, and return a `QuantizedArray`.

    It takes any format, with blocks along axis -1, and follows Frantar et al. (2022) with these
    choices:

    1. The Hessian's diagonal is damped. An input that was always zero is rounded to nearest.
    2. Scales are fixed first, by a search with the damped diagonal as `importance`. A per-tensor
       format takes its usual scale.
    3. Columns are rounded in order of falling diagonal, and each passes its error to those still to
       come. They are stored in their original order, with no permutation.

    For a rotated format, the weight and the Hessian are rotated first. A block with a NaN stays NaN
    and passes nothing on.

    The bytes may differ between backends, but autocast does not change them. It waits for the
    device, and cannot be traced or captured. With CuPy it needs cuBLAS and cuSOLVER. Beside its
    arguments it holds about five float32 arrays of the Hessian's size, and as many of the weight's.

    Args:
        w: A matrix `[N, K]`.
        format: A format or its name.
        hessian: `x.T @ x` at any scale, `[K, K]`, with w's framework and device.
        damping: The fraction of the mean diagonal to add to the diagonal. It is raised until the
            Hessian is no longer too near to singular.
        amax: As for `quantize`.
    """
    format, (framework, w) = as_format(format), interop.adopt(w, "w")
    dtype, shape, _, device = framework.describe(w)
    dtypes.float_name(dtype, "the dtype of w")
    if len(shape) != 2:
        raise ValueError(f"w has shape {tuple(shape)}; it must be a matrix [N, K]")
    if not isinstance(damping, numbers.Real) or not 0 <= float(damping) < 1e30:
        raise ValueError(f"damping is {damping!r}; it must be a finite number, 0 or more")
    expected = array_options.Expected((shape[1], shape[1]), dtypes.FLOATS)
    hessian, _ = array_options.checked(hessian, "hessian", expected, framework, device, beside="w")
    w, hessian = framework.detached(w), framework.detached(framework.contiguous(hessian))
    if framework.is_followed(w, hessian) and (framework.is_traced or not framework.mutable):
        raise TypeError("gptq cannot be traced, since it reads the Hessian; call it eagerly")
    if 0 in shape:
        return quantize(w, format, amax=amax)

    with framework.selecting(device):
        hessian = _normalized(framework, hessian)
        if run := format.hadamard:
            w = values.rotate(framework, w, run)
            hessian = values.rotate(framework, values.rotate(framework, hessian, run).T, run)
        plain = unrotated(format)
        q = _Rounding(framework, device, w, plain, hessian, float(damping), amax).result()
    return QuantizedArray._wrap(q._header._replace(format=format, dtype=dtype), q._arrays)


def _normalized(framework: Framework, hessian: Any) -> Any:
    """In float32, with no entry beyond 1."""
    if framework.describe(hessian).dtype != "float64":
        hessian = framework.astype(hessian, "float32")
    largest = float(abs(hessian).max())
    if not math.isfinite(largest):
        raise ValueError("hessian holds a NaN or an infinity; sum it in float32, of finite inputs")
    hessian = framework.astype(hessian / (largest or 1), "float32")
    if float(abs(hessian - hessian.T).max()) > 0.01:
        raise ValueError("hessian is not symmetric; it must be all of x.T @ x")
    return hessian


class _Rounding:
    """Its arrays have a row for each column of the weight, in order of rising importance."""

    def __init__(
        self,
        framework: Framework,
        device: int,
        w: Array,
        format: Format,
        hessian: Any,
        damping: float,
        amax: float | Array | None,
    ) -> None:
        self._framework, self._device, self._shape = framework, device, tuple(w.shape)
        self._operation, scheme = RoundWithFeedback(format._scheme), format._scheme
        diagonal = framework.to_numpy(framework.contiguous(hessian.diagonal())).copy()
        order = np.argsort(diagonal, kind="stable").astype(np.int32)
        self._columns, self._places = map(self._array, (order, np.argsort(order).astype(np.int32)))
        ordered = hessian[self._columns][:, self._columns]
        self._feedback, added = self._factor(ordered, diagonal[order], damping)

        self._amax = values.amax(w) if amax is None and scheme.needs_tensor_amax else amax
        search = not scheme.is_per_tensor
        importance = self._array(diagonal + np.float32(added)) if search else None
        self._scaled = quantize(w, format, amax=self._amax, search=search, importance=importance)
        self._originals = framework.contiguous(framework.astype(w, "float32").T[self._columns])

    def _array(self, values: np.ndarray) -> Any:
        return self._framework.from_numpy(values, self._device)

    def _factor(self, hessian: Any, diagonal: np.ndarray, damping: float) -> tuple[Any, float]:
        """L, with ones on its diagonal, and what was added to the Hessian's."""
        framework, mean = self._framework, float(diagonal.mean())
        places = framework.arange(len(diagonal), hessian)
        for part in (damping, *[each for each in _RETRIED_DAMPINGS if each > damping]):
            added = part * mean if mean else 1.0
            # A dead input has a row of zeros, so any diagonal leaves it to round by itself.
            damped = self._array(np.where(diagonal == 0, 1, diagonal + added).astype(np.float32))
            lower = framework.cholesky(
                framework.namespace.where(places[:, None] == places, damped, hessian)
            )
            # A pivot that is only rounding error would feed noise forward.
            if lower is not None and bool((lower.diagonal() ** 2 > 1e-6 * damped).all()):
                return lower / lower.diagonal(), added
        raise ValueError("hessian is far from positive semidefinite; it must be x.T @ x")

    def result(self) -> QuantizedArray:
        rounded, _ = self._round(0, self._shape[1], self._originals)
        scaled = self._scaled
        amax = None if scaled.format._scheme.is_per_tensor else self._amax
        w = rounded[self._places].T
        return quantize(w, scaled.format, amax=amax, scale=scaled.scale, offset=scaled.offset)

    def _round(self, start: int, stop: int, wanted: Any) -> Any:
        """The rounded values of some columns, and their errors."""
        framework, most = self._framework, RoundWithFeedback.MOST_COLUMNS
        if stop - start <= most:
            own = slice(start, stop)
            parts = wanted, self._originals[own], self._feedback[own, own], self._columns[own]
            inputs = *map(framework.contiguous, parts), *self._scaled._arrays[1:]
            shape = (*self._shape, stop - start)
            return dispatch.run(framework, self._device, self._operation, shape, *inputs)
        middle = start + round_up((stop - start) // 2, most)
        later = self._round(middle, stop, wanted[middle - start :])
        feedback = self._feedback[middle:stop, start:middle]
        pushed = framework.product(feedback.T, later[1])
        earlier = self._round(start, middle, wanted[: middle - start] + pushed)
        return [framework.concatenate(both, 0) for both in zip(earlier, later, strict=True)]
