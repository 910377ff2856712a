"""The verbs under `torch.compile`, as custom operators whose bodies are the eager engine.

An operator costs more than a small kernel, so only a call that is being traced comes here. It
takes tensors, numbers and strings alone: a format crosses as its name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from lowprec import engine, formats
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice
from lowprec.core.layout import SCALE_LAYOUTS, make_plan
from lowprec.formats import Format
from lowprec.interop.torch import DTYPES
from lowprec.options import Options
from lowprec.pair import QuantizedPair
from lowprec.quantized import Header, QuantizedArray, negative_axis
from lowprec.state import check_seed

_WORD = 1 << 32  # An operator's integers are signed, so a 64-bit seed crosses as two words.


def can_trace(x: Any, format: Any, axis: Any, options: Options, out: Any) -> bool:
    """Whether a call is a pure function of tensors and numbers, as an operator must be."""
    return (
        isinstance(x, Tensor)
        and isinstance(format, (str, Format))
        and (axis is None or type(axis) is int)
        and out is None
        and options.noop is None
        and (options.seed is None or type(options.seed) is int)
        and (
            options.amax is None
            or isinstance(options.amax, Tensor)
            or type(options.amax) in (int, float)
        )
    )


@torch.compiler.disable(
    reason="lowprec compiles calls on tensors only, and not quantize_many, out=, noop=, a "
    "RandomState or a DelayedScaling. Drop fullgraph=True, or pass amax= and an int seed= instead"
)
def untraced(verb: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Break the graph and run a verb eagerly."""
    return verb(*arguments, **options)


# What Dynamo traces.


def quantize(x: Tensor, format: Format | str, axis: int | None, options: Options) -> Any:
    """A QuantizedArray, or a QuantizedPair where `axis` is None."""
    name, axis = _name(format), _fixed(axis)
    arrays = _quantize(x.detach(), name, axis, *_flatten_options(options))
    format, dtype, layout = _parse(name), _dtype_name(x.dtype), options.scale_layout
    names = _field_names(name)

    def half(axis: int, arrays: list[Tensor]) -> QuantizedArray:
        header = Header(format, dtype, axis, layout, x.shape[axis], names)
        return QuantizedArray._wrap(header, arrays)

    if axis is None:
        return QuantizedPair._wrap(half(-1, arrays[: len(names)]), half(-2, arrays[len(names) :]))
    return half(axis % x.ndim - x.ndim, arrays)


def fake_quantize(x: Tensor, format: Format | str, axis: int, options: Options) -> Tensor:
    return _fake_quantize(x, _name(format), _fixed(axis), *_flatten_options(options))


def dequantize(q: QuantizedArray, dtype: Any, out: Any) -> Any:
    if out is not None or not isinstance(q.data, Tensor):
        return untraced(engine.dequantize, q, dtype, out)
    return _dequantize(*flatten(q), _dtype_name(q.dtype if dtype is None else dtype))


def amax(x: Any) -> Any:
    return _amax(x.detach()) if isinstance(x, Tensor) else untraced(engine.amax, x)


def flatten(q: QuantizedArray) -> tuple[list[Tensor], str, int]:
    """A result as an operator's arguments: its arrays, a label and its blocked axis's length."""
    label = " ".join((_name(q.format), q.dtype, str(_fixed(q.axis)), q.scale_layout))
    return [array.detach() for array in q._arrays], label, q._header.length


def unflatten(arrays: Sequence[Tensor], label: str, length: int) -> QuantizedArray:
    name, dtype, axis, layout = label.split()
    header = Header(Format.parse(name), dtype, int(axis), layout, length, _field_names(name))
    return QuantizedArray._wrap(header, arrays)


def _parse(name: str) -> Format:
    """`Format.parse` in a form that Dynamo can follow."""
    kind, keywords, values = _declaration(name)
    # By keyword, because PyTorch 2.11 misplaces the positional arguments of MXFP4.
    return getattr(formats, kind)(**dict(zip(keywords, values, strict=True)))


def _name(format: Format | str) -> str:
    """`str`, likewise."""
    if isinstance(format, str):
        return format
    return _spell(format._family, *_fixed(_arguments(format)))


def _arguments(format: Format) -> tuple[Any, ...]:
    names: tuple[str, ...] = format.__match_args__
    return tuple([getattr(format, name) for name in names])


def _fixed(value: Any) -> Any:
    """Dynamo makes a number symbolic once it has seen it change; this compiles for its value."""
    if isinstance(value, tuple):
        return tuple([_fixed(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _flatten_options(options: Options) -> tuple[Any, ...]:
    layout, amax, rounding, seed, _ = options
    tensor = amax.detach() if isinstance(amax, Tensor) else None
    number = None if amax is None or tensor is not None else float(amax)
    return layout, tensor, number, rounding, [] if seed is None else [seed // _WORD, seed % _WORD]


# Run once, while tracing. Only plain values go in and out: Dynamo would not guard on an object.


@torch.compiler.assume_constant_result
def _declaration(name: str) -> tuple[Any, ...]:
    """A format's class name, and the names and values of its arguments."""
    format = Format.parse(name)
    return type(format).__name__, format.__match_args__, _arguments(format)


@torch.compiler.assume_constant_result
def _spell(family: str, *arguments: Any) -> str:
    return str(type(Format.parse(family))(*arguments))


@torch.compiler.assume_constant_result
def _field_names(name: str) -> tuple[str, ...]:
    return tuple(make_plan(Format.parse(name)._scheme, (0, 0), -1, "compact").fields)


@torch.compiler.assume_constant_result
def _dtype_name(dtype: Any) -> str:
    return dtypes.float_name(dtype)


# The operators, each with the shapes of its results.

_CAST = (
    "(Tensor x, str format, int? axis, str scale_layout, Tensor? amax_tensor, float? amax_number, "
    "str rounding, SymInt[] seed)"
)


def _options(layout: str, amax: Any, number: Any, rounding: str, words: list[int]) -> Options:
    seed = check_seed(words[0] * _WORD + words[1]) if words else None
    return Options(layout, number if amax is None else amax, rounding, seed)


@torch.library.custom_op("lowprec::quantize", mutates_args=(), schema=f"{_CAST} -> Tensor[]")
def _quantize(x: Tensor, format: str, axis: int | None, *options: Any) -> list[Tensor]:
    (result,) = engine.run_calls([engine.Call(x, format, axis, _options(*options), None)], None)
    return [array for half in (result if axis is None else [result]) for array in half._arrays]


@_quantize.register_fake
def _(x: Tensor, name: str, axis: int | None, scale_layout: str, *options: Any) -> list[Tensor]:
    check_choice("scale_layout", scale_layout, SCALE_LAYOUTS)
    format, shape = Format.parse(name), tuple(x.shape)
    plans = [
        make_plan(format._scheme, shape, negative_axis(each, shape, format), scale_layout)
        for each in ((-1, -2) if axis is None else (axis,))
    ]
    fields = [field for plan in plans for field in plan.fields.values()]
    return [x.new_empty(field.shape, dtype=DTYPES[field.dtype]) for field in fields]


@torch.library.custom_op("lowprec::fake_quantize", mutates_args=(), schema=f"{_CAST} -> Tensor")
def _fake_quantize(x: Tensor, format: str, axis: int, *options: Any) -> Tensor:
    call = engine.Call(x, format, axis, _options(*options), None, fake=True)
    return engine.run_calls([call], None)[0]


@_fake_quantize.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape)


@_fake_quantize.register_autograd
def _(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


@torch.library.custom_op("lowprec::dequantize", mutates_args=())
def _dequantize(arrays: list[Tensor], label: str, length: int, dtype: str) -> Tensor:
    return engine.dequantize(unflatten(arrays, label, length), dtype, None)


@_dequantize.register_fake
def _(arrays: list[Tensor], label: str, length: int, dtype: str) -> Tensor:
    return arrays[0].new_empty(unflatten(arrays, label, length).shape, dtype=DTYPES[dtype])


@torch.library.custom_op("lowprec::amax", mutates_args=())
def _amax(x: Tensor) -> Tensor:
    return engine.amax(x)


@_amax.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty((), dtype=torch.float32)
