"""State that kernels update in place: delayed scaling, and the counter of stochastic rounding."""

import functools
import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from lowprec import dispatch, interop, kernels
from lowprec.core.arguments import as_size, check_choice, is_integer, is_size
from lowprec.core.layout import HOST
from lowprec.core.operations import UpdateScale, interned
from lowprec.core.types import Array
from lowprec.formats import FP8, Format, as_format
from lowprec.interop import Framework, device_label, in_graph, outside_graph

_BINDING = threading.Lock()  # Threads that race to a first use must end with the same arrays.
# States that a call has bound, and their old arrays.
Fresh = list[tuple["State", list[np.ndarray]]]


def check_seed(seed: int, argument: str = "seed") -> int:
    if not is_size(seed):
        raise TypeError(f"{argument} is {seed!r}; it must be an integer")
    if not 0 <= seed < 1 << 64:
        raise ValueError(f"{argument} is {seed}; it must be from 0 to 2**64 - 1")
    return as_size(seed)


def is_unset(scale: Any, history: Any) -> Any:
    """Whether a stored delayed scale of NumPy or PyTorch is the 1 that stands for none yet."""
    past = history[1:]
    return (scale == 1) & ~((past > 0) & (past < math.inf)).any()


class State:
    """Arrays that stay in NumPy until `like=` or a first use gives them a framework and device."""

    _instead_in_jax: str

    def __init__(self, arrays: list[np.ndarray], like: Array | None) -> None:
        self._arrays: list[Any] = arrays
        self._home: tuple[str, int] | None = None  # A framework's name and a device.
        if like is not None:
            self._bind_beside(like)

    @outside_graph
    def _bind_beside(self, like: Array) -> None:
        framework, like = interop.adopt(like, "like")
        self._bind(framework, framework.describe(like).device, [])

    def __setstate__(self, members: dict[str, Any]) -> None:
        """The arrays may have been loaded onto another device."""
        vars(self).update(members)
        framework, device = self._place()
        self._home = (framework.name, device) if self._home else None

    def _place(self) -> tuple[Framework, int]:
        framework, array = interop.adopt(self._arrays[0])
        return framework, framework.describe(array).device

    def _bind(self, framework: Framework, device: int, fresh: Fresh) -> list[Any]:
        """The arrays, for use beside one of this framework on this device."""
        if self._home is None:
            with _BINDING:
                if self._home is None:
                    self._move(framework, device, fresh)
        if self._home != (framework.name, device):
            self._check_mutable(framework)
            name, home = self._home or ("", HOST)
            raise ValueError(
                f"this {type(self).__name__} lives in {name} on {device_label(home)}, but the "
                f"array is in {framework.name} on {device_label(device)}; make another for it"
            )
        return self._arrays

    def _check_mutable(self, framework: Framework) -> None:
        if not framework.mutable:
            name = type(self).__name__
            raise TypeError(
                f"JAX arrays cannot be changed, so {name} cannot; {self._instead_in_jax}"
            )

    def _move(self, framework: Framework, device: int, fresh: Fresh) -> None:
        self._check_mutable(framework)
        is_live = device != HOST and not framework.is_traced
        if is_live and kernels.is_capturing(framework.stream(device)):
            raise RuntimeError(
                f"this {type(self).__name__} is first used during graph capture; make it with "
                "like=x instead"
            )
        fresh.append((self, self._arrays))
        self._arrays = [framework.new_state(array, device) for array in self._arrays]
        self._home = (framework.name, device)

    def _read(self) -> list[np.ndarray]:
        return [self._place()[0].to_numpy(array) for array in self._arrays]

    def _write(self, values: list[np.ndarray]) -> None:
        for array, value in zip(self._arrays, values, strict=True):
            self._place()[0].assign(array, value)

    def _entries(self, state: object, *keys: str) -> list[Any]:
        if not isinstance(state, Mapping) or not all(key in state for key in keys):
            raise ValueError(
                f"state must be a {type(self).__name__}.state_dict(), with keys {keys}"
            )
        return [state[key] for key in keys]


def unbind(fresh: Fresh) -> None:
    """Undo first uses, after the call that made them was refused."""
    for state, arrays in fresh:
        state._home, state._arrays = None, arrays


@functools.lru_cache(maxsize=4096)
def float32_bits(magnitude: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(abs(magnitude)).view(np.uint32))


class RandomState(State):
    """A seed for stochastic rounding that gives new noise at each call and CUDA graph replay.

    It holds a counter on the device, and is safe on any number of threads and streams. A forked
    process repeats its parent's noise, so give each worker its own seed.

    Args:
        seed: An int from 0 to `2**64 - 1`.
        like: An array that gives its framework and device. Otherwise its first use does, which must
            not be during graph capture.
    """

    _instead_in_jax = "pass a JAX key as seed="

    def __init__(self, seed: int, *, like: Array | None = None) -> None:
        super().__init__([self._pack(seed, 0)], like)

    @classmethod
    def _over(cls, array: Array) -> "RandomState":
        """One whose seed and count are the two int64 of an array."""
        self = object.__new__(cls)
        self.__setstate__({"_arrays": [array], "_home": True})
        return self

    @staticmethod
    def _pack(seed: int, calls: int) -> np.ndarray:
        words = check_seed(seed), check_seed(calls, "calls")
        return np.array([word - (word >> 63 << 64) for word in words], np.int64)  # The same bits.

    @outside_graph
    def state_dict(self) -> dict[str, int]:
        """Return `{"seed": ..., "calls": ...}` as Python ints. It waits for the device."""
        seed, calls = self._read()[0].view(np.uint64).tolist()
        return {"seed": seed, "calls": calls}

    @outside_graph
    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Restore exactly what `state_dict` returned."""
        self._write([self._pack(*self._entries(state, "seed", "calls"))])


class DelayedScaling(State):
    """Delayed per-tensor FP8 scaling. Pass it to a quantizing function in place of a format.

    A cast uses the scale from earlier steps, and records its input's amax in the same pass. Each
    output keeps its own copy of the scale. Call `update` once a step. Until an update has set a
    scale, each cast measures its own input first, compiled and in a CUDA graph too. It then takes a
    multiplier of 1 for an amax of 0, and a NaN scale for an amax that is not finite.

    Args:
        format: Per-tensor e4m3 or e5m2, with no rotation.
        history: The number of steps whose amax is kept.
        margin: The number of powers of two to leave as headroom, from -100 to 100.
        algorithm: "max" of the history, or "most_recent".
        like: An array that gives its framework and device. Otherwise its first use does, which must
            not be during graph capture.
    """

    _mirror: kernels.Mirror | None = None  # Of the scale, where that is on a GPU.
    _instead_in_jax = "carry lowprec.amax(x) from step to step and pass it as amax="

    def __init__(
        self,
        format: Format | str = FP8(),  # noqa: B008
        history: int = 1024,
        margin: float = 0,
        algorithm: str = "max",
        *,
        like: Array | None = None,
    ) -> None:
        self._format = as_format(format)
        scheme = self._format._scheme
        if not scheme.is_per_tensor:
            raise ValueError(f"format is {self._format}; it must be per-tensor FP8, such as 'fp8'")
        if scheme.hadamard:
            raise ValueError(
                f"format is {self._format}; a delayed scale has one amax for both directions, so "
                "it takes no rotation"
            )
        if not scheme.element.has_nan:
            raise ValueError(
                f"format is {self._format}; a delayed scale needs a code for NaN, as e4m3 and e5m2 "
                "have"
            )
        if not is_integer(history) or history < 1:
            raise ValueError(f"history is {history!r}; it must be an integer, 1 or more")
        if not (is_integer(margin) or isinstance(margin, float)) or not -100 <= margin <= 100:
            raise ValueError(f"margin is {margin!r}; it must be a number from -100 to 100")
        check_choice("algorithm", algorithm, ("max", "most_recent"))
        self._settings = (  # Those of `UpdateScale`.
            algorithm == "most_recent",
            scheme.element.largest * 2.0**-margin,
            scheme.epsilon,
            scheme.power_of_two,
        )
        super().__init__([np.zeros((), np.float32), np.zeros(history, np.float32)], like)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mirror": None}

    @property
    def format(self) -> Format:
        """The plain format, which its outputs carry."""
        return self._format

    @property
    def scale(self) -> Any:
        """What the next cast multiplies by, or 0 until an update has set it.

        A quantized array's `scale` is the reciprocal.
        """
        return self._arrays[0]

    @property
    def amax_history(self) -> Any:
        """The amax of each step, which starts as zeros. Each cast raises entry 0 to its own.

        To share a scale between ranks, all-reduce this in place before `update`.
        """
        return self._arrays[1]

    @in_graph
    def update(self) -> None:
        """Take a new scale from the history and start the next step, without waiting for the GPU.

        With h the history, nothing changes if `h[0]` is 0, as after a step with no cast. Otherwise,
        in float32:

        1. a is the largest finite entry of h ("max"), or `h[0]` ("most_recent").
        2. If a is finite and positive, the scale becomes `(F·2^−margin)/max(a, epsilon)`, where F
           is the element's largest value. It is clamped from 2^−126 to the largest float32, and the
           format's `power_of_two` applies.
        3. h rotates one place to the left, and `h[0]` becomes 0.
        """
        (framework, device), shape = self._place(), tuple(self.amax_history.shape)
        dispatch.run(framework, device, self._operation(), shape, *self._arrays)
        if device == HOST or framework.is_traced or (self._mirror and self._mirror.seen):
            return
        if not kernels.is_capturing(stream := framework.stream(device)):
            self._mirror = self._mirror or kernels.Mirror(framework.address(self.scale), device)
            self._mirror.refresh(stream)

    def _operation(self) -> UpdateScale:
        return interned(UpdateScale, *self._settings)

    def _operands(self, framework: Framework, device: int, fresh: Fresh) -> dict[str, Any]:
        """Those of a cast. The device decides whether to measure, which takes a launch.

        That is spared once the host has seen a scale, but not in a graph, whose state may be reset.
        """
        scale, history = self._bind(framework, device, fresh)
        is_seen = not framework.is_traced and self._mirror and self._mirror.seen
        if is_seen and not kernels.is_capturing(framework.stream(device)):
            return {"multiplier": scale, "history": history}
        headroom = float32_bits(self._settings[1])
        return {"multiplier": scale, "history": history, "headroom_bits": headroom}

    def _arrays_alike(self, others: list["DelayedScaling"], may_measure: bool) -> list[list[Any]]:
        """The arrays of those whose `_operands` are otherwise the same as this one's."""
        home, settings = self._home, self._settings
        if may_measure:
            return [own._arrays for own in others if (own._home, own._settings) == (home, settings)]
        return [o._arrays for o in others if o._home == home and o._mirror and o._mirror.seen]

    @outside_graph
    def state_dict(self) -> dict[str, Any]:
        """Return the scale and the history as Python floats. It waits for the device.

        A scale that is not yet set is stored as 1, beside a history with no past.
        """
        scale, history = self._read()
        return {"scale": scale.tolist() or 1.0, "amax_history": history.tolist()}

    @outside_graph
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore exactly what `state_dict` returned. The history must have the same length."""
        entries = self._entries(state, "scale", "amax_history")
        scale, history = (np.array(entry, np.float32) for entry in entries)
        if scale.shape != () or not 0 < scale < math.inf:
            raise ValueError(f"state has scale {entries[0]!r}; it must be finite and above 0")
        if history.shape != self.amax_history.shape:
            raise ValueError(
                f"state has a history of shape {history.shape}, but this one's length is "
                f"{len(self.amax_history)}; make the DelayedScaling with the same history="
            )
        self._restore(scale, np.abs(history))

    def _restore(self, scale: np.ndarray, history: np.ndarray) -> None:
        self._mirror = None
        self._write([np.where(is_unset(scale, history), np.float32(0), scale), history])
