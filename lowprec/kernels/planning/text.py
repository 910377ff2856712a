"""Named pieces of text, and the `constexpr` lines in front of them, for the GPU and the CPU."""

import importlib
import textwrap
from typing import Any

import numpy as np

from lowprec.core import dtypes, search
from lowprec.core.elements import Element, FloatElement, IntElement, TableElement, emax_of
from lowprec.core.layout import Plan
from lowprec.core.scheme import Scheme

# Numbers, booleans, names from the text, tuples of floats, and namespaces of more constants.
Constants = dict[str, Any]

RULE_PIECES = ("rules.RULE_TOOLS", "rules.RULES", "rules.CHECKED")
_ELEMENT_KINDS = {IntElement: "INTEGER", FloatElement: "FLOAT", TableElement: "TABLE"}


def dtype_constant(name: str | None) -> str:
    """A value of the text's `Dtype`, which knows bool and unsigned types only by size."""
    if name is None or name.startswith(("float", "bfloat", "int")):
        return (name or "float32").upper()
    return f"BITS{8 * np.dtype(name).itemsize}"


def _literal(value: object) -> str:
    if isinstance(value, float):
        return f"{float(np.float32(value)).hex()}f".replace("nanf", '__builtin_nanf("")')
    return str(value).lower() if isinstance(value, bool) else str(value)


def _declaration(name: str, value: object) -> str:
    if isinstance(value, dict):
        return _within(name, textwrap.indent(declarations(value), "    "))
    if isinstance(value, tuple):
        entries = ", ".join(_literal(float(entry)) for entry in value)
        return f"__device__ constexpr float {name}[] = {{{entries}}};\n"
    return f"constexpr auto {name} = {_literal(value)};\n"


def declarations(constants: Constants) -> str:
    return "".join(_declaration(name, value) for name, value in constants.items())


def _within(namespace: str, text: str) -> str:
    return f"namespace {namespace} {{\n{text}}}\n"


def labelled(name: str, text: str) -> str:
    return f'#line 1 "{name}"\n' + text.removeprefix("\n")


def piece(name: str, rule: str | None = None, package: str = "lowprec.kernels.cuda") -> str:
    """By its module and member, which is also what a compiler error calls it."""
    if "::" in name:
        namespace, name = name.split("::")
        return _within(namespace, piece(name, rule, package))
    module, member = name.rsplit(".", 1)
    text = getattr(importlib.import_module(f"{package}.{module}"), member)
    if isinstance(text, dict):
        name, text = f"{name}[{rule}]", text[rule]
    return labelled(name, text)


def element_constants(element: Element) -> Constants:
    return {
        "KIND": _ELEMENT_KINDS[type(element)],
        "BITS": element.bits,
        "MANTISSA_BITS": element.mantissa_bits,
        "LARGEST": float(element.largest),
        "EXPONENT_BITS": element.exponent_bits if isinstance(element, FloatElement) else 0,
        "LARGEST_CODE": element.largest_code if isinstance(element, FloatElement) else 0,
        "LEVELS": element.levels + element.midpoints if isinstance(element, TableElement) else (0,),
    }


def scheme_constants(scheme: Scheme) -> Constants:
    return {
        **element_constants(scheme.element),
        "HAS_OFFSET": scheme.has_offset,
        "HAS_ZERO_POINT": scheme.has_zero_point,
        "PER_TENSOR": scheme.is_per_tensor,
        "HAS_GLOBAL_SCALE": scheme.has_global_scale,
        "SCALE_DTYPE": dtype_constant(scheme.scale_storage),
        "SCALE_BYTES": dtypes.itemsize(scheme.scale_storage),
        "SCALE_IS_E8M0": scheme.scale_dtype == "float8_e8m0fnu",
    }


def format_constants(plan: Plan) -> Constants:
    """The constants that describe a result's elements and scales to a kernel."""
    layout = {"ORDER": plan.grid.order.upper(), "PADDED": not plan.is_compact}
    return scheme_constants(plan.scheme) | layout | {"SCALE_HEIGHT": plan.grid.height}


def rule_constants(scheme: Scheme) -> Constants:
    """Those that choosing a scale needs besides."""
    return {
        "EMAX": emax_of(scheme.element),
        "EXPONENT_CARRY": scheme.exponent_carry,
        "EPSILON": scheme.epsilon,
        "POWER_OF_TWO": scheme.power_of_two,
        "CANDIDATES": sum(search.candidates(scheme), ()),
    }
