"""ggml's 4-bit types, through the libraries in llama-cpp-python. pip builds them for this CPU."""

import contextlib
import ctypes
import functools
import importlib.util
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

TYPES = {"q4_0": 2, "q4_K": 12, "iq4_nl": 20, "mxfp4": 39}
_FLOAT32 = 0
_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)(lambda *_: None)


class _Settings(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", ctypes.c_bool))


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


@functools.cache
def _library() -> ctypes.CDLL:
    spec: Any = importlib.util.find_spec("llama_cpp")
    library = ctypes.CDLL(str(Path(spec.origin).with_name("lib") / "libggml-cpu.so"))
    library.ggml_log_set(_SILENCE, None)
    return library


def _call(name: str, *arguments: Any) -> Any:
    """Its result is taken as a pointer."""
    function = _library()[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def _address(array: np.ndarray) -> c_void_p:
    return c_void_p(array.ctypes.data)


def quantize(x: np.ndarray, kind: str, out: np.ndarray | None = None) -> np.ndarray:
    rows, length = map(c_int64, x.shape)
    if out is None:
        out = np.empty(len(x) * _call("row_size", TYPES[kind], length).value, np.uint8)
    _call("quantize_chunk", TYPES[kind], _address(x), _address(out), c_int64(), rows, length, None)
    return out


def dequantize_q4_0(packed: np.ndarray, out: np.ndarray) -> None:
    _library().dequantize_row_q4_0(_address(packed), _address(out), c_int64(out.size))


def _repacking() -> c_void_p:
    """The kind of buffer that interleaves weights for ggml's fastest kernels."""
    backend = _call("backend_cpu_reg")
    found = _call("backend_reg_get_proc_address", backend, b"ggml_backend_dev_get_extra_bufts")
    kinds = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(found.value)
    return c_void_p(kinds(_call("backend_reg_dev_get", backend, c_size_t()))[0])


@contextlib.contextmanager
def product(x: np.ndarray, packed: np.ndarray, kind: str, repacks: bool) -> Iterator[Callable]:
    """`x @ weights.T`, for a count of threads. Each call rounds x to int8, as ggml always does."""
    own, rest = (_call("init", _Settings(1 << 20, None, True)) for _ in range(2))
    tokens, length = map(c_int64, x.shape)
    rows = packed.nbytes // _call("row_size", TYPES[kind], length).value
    weights = _call("new_tensor_2d", own, TYPES[kind], length, c_int64(rows))
    inputs = _call("new_tensor_2d", rest, _FLOAT32, length, tokens)
    outputs, graph = _call("mul_mat", rest, weights, inputs), _call("new_graph", rest)
    _call("build_forward_expand", graph, outputs)
    backend, plain = _call("backend_cpu_init"), _call("backend_cpu_buffer_type")
    buffers = [
        _call("backend_alloc_ctx_tensors_from_buft", *each)
        for each in ((own, _repacking() if repacks else plain), (rest, plain))
    ]
    for tensor, array in ((weights, packed), (inputs, x)):
        _call("backend_tensor_set", tensor, _address(array), c_size_t(), c_size_t(array.nbytes))
    result = ctypes.cast(_call("get_data", outputs), POINTER(ctypes.c_float))
    view = np.ctypeslib.as_array(result, (len(x), rows))
    set_threads = _library().ggml_backend_cpu_set_n_threads
    compute = _library().ggml_backend_graph_compute

    def run(threads: int) -> np.ndarray:
        set_threads(backend, c_int(threads))
        compute(backend, graph)
        return view

    yield run
    for buffer in buffers:
        _call("backend_buffer_free", buffer)
