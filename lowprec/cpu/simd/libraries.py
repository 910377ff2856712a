"""Which text makes each library. The kernels compile once, and each format adds a small one."""

import ctypes
import functools
import os
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from lowprec.core import hadamard
from lowprec.core.elements import Element
from lowprec.core.scheme import Scheme
from lowprec.cpu.simd import compiler, structs
from lowprec.kernels.planning import text

# Each piece by its name in `cpp`, or with a star, in `kernels.cuda`.
_HEAD = ("*instructions.TYPES", "instructions.BUILT_INS")
_BASE = ("*instructions.NUMBERS", "instructions.INSTRUCTIONS", "vectors.VECTORS")
_WALKING = ("*job.SCALE_POSITION", "interface.KERNEL", "values.VALUES", "restoring.RESTORING")
_QUANTIZING = ("measuring.MEASURING", "*noise.PHILOX", "noise.NOISE", "search.SEARCH")
_ELEMENTS = ("*elements.ELEMENTS", "codec.LEVELS", "*elements.OF_FORMAT")
_RULE = ("*rules.SCALE", *(f"*{name}" for name in text.RULE_PIECES))
_CHOOSING = ("codec.STATISTICS", *_ELEMENTS, *_RULE, "codec.SCALES")
_DOTTING = (*_ELEMENTS, "vectors.BYTES", "dots.TOOLS")
_PIECES = {
    "threads": ("interface.KERNEL", "vectors.CONTROL", "threads.THREADS"),
    "casts": (*_WALKING, *_QUANTIZING, "quantizing.QUANTIZE", "restoring.DEQUANTIZE"),
    "products": (*_WALKING, "tiles.TILES", "shares.SHARES", "products.MULTIPLY"),
    "decoding": (*_ELEMENTS, "codec.PACKING", "codec.DECODING"),
    "encoding": (*_CHOOSING, "*state.RULE", "vectors.BYTES", "codec.PACKING", "codec.ENCODING"),
    "searching": (*_CHOOSING, "*search.CANDIDATE", "codec.SEARCH"),
    "float dots": (*_DOTTING, "float_dots.TURN", "dots.LOOP", "float_dots.DOT"),
    "integer dots": (*_DOTTING, "integer_dots.TURN", "dots.LOOP", "integer_dots.DOT"),
}
_COMMON = {
    "MOST_DIMS": structs.MOST_DIMS,
    "MOST_SPANS": structs.MOST_SPANS,
    "TURNED_ROWS": structs.TURNED_ROWS,
    "SIGNS_WITHIN_16": hadamard.SIGNS_WITHIN_16,
    "SIGNS_OF_SIXTEENS": hadamard.SIGNS_OF_SIXTEENS,
}


@dataclass(frozen=True)
class Library:
    name: str
    constants: str = ""
    rule: str | None = None

    @property
    def fuses(self) -> bool:
        """Only a product's last bits may differ from the reference's."""
        return self.name == "products" or self.name.endswith("dots")

    def source(self) -> str:
        constants = text.labelled("constants", text.declarations(_COMMON) + self.constants)
        parts = [*map(self._piece, _HEAD), constants, *map(self._piece, _BASE)]
        parts += [
            self._piece("interface.INTERFACE"),
            text.labelled("structs", structs.DECLARATIONS),
        ]
        return "".join([*parts, *map(self._piece, (*_PIECES[self.name], "instructions.END"))])

    def _piece(self, name: str) -> str:
        if name.startswith("*"):
            return text.piece(name[1:], self.rule)
        return text.piece(name, package="lowprec.cpu.simd.cpp")

    def __getitem__(self, function: str) -> Any:
        """The address of a function. It is compiled if need be, and never unloaded."""
        return _address(self, function) if self.name else 0


chosen_compiler = functools.cache(compiler.find)


@functools.cache
def _loaded(library: Library) -> ctypes.CDLL:
    return chosen_compiler().load(library.source(), library.fuses)


@functools.cache
def _address(library: Library, function: str) -> int | None:
    return ctypes.cast(_loaded(library)[function], ctypes.c_void_p).value


THREADS, CASTS, PRODUCTS = Library("threads"), Library("casts"), Library("products")
UNUSED = Library("")  # Whose functions are all null.


@functools.cache
def runner() -> Any:
    """`run` in `cpp.threads`. ctypes releases the GIL around it."""
    library = _loaded(THREADS)
    os.register_at_fork(after_in_child=library.forget_helpers)
    run = library["run"]
    run.argtypes = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p
    run.restype = ctypes.c_bool
    return run


def _of_scheme(name: str, scheme: Scheme, **more: object) -> Library:
    constants = text.scheme_constants(scheme) | text.rule_constants(scheme) | more
    return Library(name, text.declarations(constants), scheme.rule)


@functools.lru_cache(maxsize=4096)
def encoding(scheme: Scheme, is_stochastic: bool) -> Library:
    return _of_scheme("encoding", scheme, STOCHASTIC=is_stochastic)


@functools.lru_cache(maxsize=4096)
def searching(scheme: Scheme) -> Library:
    return _of_scheme("searching", scheme)


@functools.lru_cache(maxsize=4096)
def decoding(scheme: Scheme) -> Library:
    """One serves all rules and blocks."""
    element, dtype = scheme.element, scheme.scale_dtype
    plain = Scheme(element, "row", "", dtype, scheme.has_offset, scheme.has_global_scale)
    return Library("decoding", text.declarations(text.scheme_constants(plain)))


@functools.cache
def whole_factor(element: Element) -> float | None:
    """What makes every value of a 4-bit element a whole number below 16, if anything does."""
    for factor in (1.0, 2.0, 4.0, 8.0) if element.bits == 4 else ():
        if all(abs(v * factor) < 16 and (v * factor) % 1 == 0 for v in element.values):
            return factor
    return None


@functools.lru_cache(maxsize=4096)
def dots(element: Element, span: int, is_in_integers: bool, has_offset: bool = False) -> Library:
    values = np.array(element.values, np.float32)
    constants = text.scheme_constants(Scheme(element, "row", "", has_offset=has_offset)) | {
        "SPAN": span,
        "VALUES": element.values,
        "PLANES": (*values[:16].view(np.uint8).reshape(-1, 4).T.flat,),
        "ARE_BFLOAT16S": bool(np.all(values.astype(ml_dtypes.bfloat16) == values)),
        "WHOLE": whole_factor(element) or 0.0,
    }
    return Library(f"{'integer' if is_in_integers else 'float'} dots", text.declarations(constants))
