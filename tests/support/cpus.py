"""Choosing what runs on the CPU, and arrays that lie against memory that may not be touched."""

import contextlib
import ctypes
import itertools
import math
import mmap
import shutil
from pathlib import Path

import numpy as np
import pytest
from backends import Backend

from lowprec import cpu
from lowprec.cpu.simd import casts, compiler, libraries, products
from lowprec.interop.numpy import NumPy

needs_compiler = pytest.mark.skipif(bool(cpu.why_not_compiled()), reason="NumPy is the backend")


@contextlib.contextmanager
def on_reference():
    """NumPy's arrays go to the NumPy backend, as those do that compiled code cannot read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NumPy, "are_native", lambda *_: False)
        yield


def other_compilers():
    """Each with every set of instructions that runs here, but for the pair in use."""
    if cpu.why_not_compiled():
        return []
    usual = libraries.chosen_compiler()
    paths = dict.fromkeys([usual.path, *map(Path, filter(None, [shutil.which("c++")]))])
    pairs = itertools.product(paths, compiler.targets_here())
    return [each for each in itertools.starmap(compiler.Compiler, pairs) if each != usual]


def shrink_pieces(kernel_patch):
    """Divide small arrays among pieces, chunks, items and threads as large ones are."""
    kernel_patch.setattr(casts, "PIECE_VALUES", 256)
    kernel_patch.setattr(casts, "ITEM_VALUES", 512)
    kernel_patch.setattr(NumPy, "host_threads", lambda _: (3, None))
    small = {"most_tokens": 32, "most_columns": 100, "longest_chunk": 128, "least_work": 1}
    small |= {"dotted_values": 512, "dotted_weights": 1536, "streamed_spans": 12}
    for name, tuning in products.TUNINGS.items():
        kernel_patch.setitem(products.TUNINGS, name, tuning._replace(**small))


def _guarded(shape, dtype, is_at_end):
    nbytes, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return memory[page + (inner - nbytes) * is_at_end :][:nbytes].view(dtype).reshape(shape)


def guarded_backend(kernel_patch, is_at_end):
    """NumPy, but a byte past that end of any array, given or allocated, stops the process."""

    class Guarded(Backend):
        def array(self, values):
            array = _guarded(np.shape(values), np.asarray(values).dtype, is_at_end)
            array[...] = values
            return array

    def allocator(self, fields, device):
        return lambda: [_guarded(*field, is_at_end) for field in fields]

    kernel_patch.setattr(NumPy, "allocator", allocator)
    return Guarded("numpy", on_gpu=False)
