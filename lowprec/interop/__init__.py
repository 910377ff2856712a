"""One small adapter for each framework, imported when its first array is seen."""

import importlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowprec.core.layout import HOST
from lowprec.core.types import Array
from lowprec.interop import dlpack
from lowprec.interop.base import Framework, WrappedArray, check_together, device_label
from lowprec.interop.boundary import in_graph, outside_graph

__all__ = [
    "Framework",
    "WrappedArray",
    "adopt",
    "check_together",
    "common_framework",
    "convert",
    "device_label",
    "framework_named",
    "in_graph",
    "is_device",
    "outside_graph",
    "read_device",
]

_NAMES = ("numpy", "cupy", "torch", "jax")
_PACKAGES = {"cupy": "cupy", "torch": "torch", "jax": "jax", "jaxlib": "jax"}
_DEVICE_PREFIXES = ("cpu", "cuda", "gpu")
_BY_TYPE: dict[type, Framework] = {}


def framework_named(name: str) -> Framework:
    if not isinstance(name, str) or name not in _NAMES:
        raise ValueError(f"framework is {name!r}; it must be one of {', '.join(_NAMES)}")
    return importlib.import_module(f"lowprec.interop.{name}").FRAMEWORK


def adopt(array: object, argument: str = "x") -> tuple[Framework, Any]:
    """An array's framework, and the array as that framework's own. Nothing is copied."""
    known = _BY_TYPE.get(type(array))
    if known is not None:
        return known.current(), array
    if isinstance(array, np.ndarray | np.generic):
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(
                f"{argument} is a masked array; fill it first, with {argument}.filled(0)"
            )
        _BY_TYPE[np.ndarray] = framework_named("numpy")
        return _BY_TYPE[np.ndarray], np.asarray(array)
    for kind in type(array).__mro__:
        name = _PACKAGES.get(kind.__module__.partition(".")[0])
        if name and (known := framework_named(name).adapter_for(array)):
            _BY_TYPE[type(array)] = known
            return known.current(), array
    if hasattr(array, "__dlpack__"):
        if dlpack.is_on_host(array):
            return framework_named("numpy"), dlpack.host_array(array)
        return framework_named("cupy"), framework_named("cupy").from_dlpack(array)
    raise TypeError(
        f"{argument} is of type {type(array).__name__}; it must be a NumPy, CuPy, PyTorch or JAX "
        "array, or have __dlpack__"
    )


def common_framework(arrays: Sequence[object]) -> Framework | None:
    """The framework of them all, if a look at their types shows that none needs adopting."""
    known = set(map(_BY_TYPE.get, set(map(type, arrays))))
    framework = known.pop() if len(known) == 1 else None
    return framework and framework.current()


def convert(array: Array, framework: str, device: object = None) -> Any:
    """The array in another framework or on another device; shared where the device stays."""
    source, array = adopt(array)
    target = framework_named(framework)
    here = source.describe(array).device
    there = target.default_device(here) if device is None else read_device(device)
    target.check_device(there)
    if target.name == source.name:
        return array if there == here else source.move(array, there)
    if there == here != HOST and 0 not in array.shape:  # Importers differ on null pointers.
        with source.selecting(here), target.selecting(here):
            return target.from_dlpack(source.exportable(array))
    shares = there == here == HOST
    return target.from_numpy(source.share(array) if shares else source.to_numpy(array), there)


def is_device(value: object) -> bool:
    """Whether it is meant as a device, and not as the name of a framework."""
    if isinstance(value, str):
        return value.lower().startswith(_DEVICE_PREFIXES)
    return isinstance(value, int) or type(value).__name__.lower().endswith("device")


def read_device(device: Any) -> int:
    if isinstance(device, int) and not isinstance(device, bool) and device >= 0:
        return device
    if type(device).__module__.startswith("cupy"):
        return device.id
    # PyTorch's and JAX's devices print in these forms too.
    match = re.fullmatch(r"(?:tfrt_)?(cpu|cuda|gpu)(?:[:_]([0-9]+))?", str(device).lower())
    if match is None:
        raise ValueError(
            f"device is {device!r}; it must be 'cpu', 'cuda', 'cuda:N' or a GPU's index"
        )
    if match[1] == "cpu":
        return HOST
    return int(match[2]) if match[2] else framework_named("cupy").default_device(HOST)
