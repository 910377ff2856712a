"""Functions of the upper layers that the lower ones offer as methods.

`format.quantize(x)` and `q.dequantize()` are conveniences for verbs that import those very
classes. The package fills these slots as it loads, so that imports still point one way.
"""

from collections.abc import Callable
from typing import Any


class _Verbs:
    quantize: Callable[..., Any]
    dequantize: Callable[..., Any]
    register_pytrees: Callable[[], object]


verbs = _Verbs()
