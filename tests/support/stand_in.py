"""A stand-in for CuPy, with two GPUs in host memory. It runs no kernel, but records each launch."""

import contextlib
import ctypes
import functools
import re
import struct
import sys
import threading
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np

import lowprec as lp
from lowprec.core.operands import OPERANDS
from lowprec.kernels.runtime import compiler, early, launcher, tensor_maps

H100 = {"multiProcessorCount": 132, "sharedMemPerBlockOptin": 227 << 10}
H100 |= {"name": b"H100", "major": 9, "minor": 0}


class Memset(NamedTuple):
    address: int
    nbytes: int
    stream: int


class Launched(NamedTuple):
    """`jobs` has each one's operands, by the names of their slots, read as the kernel would."""

    name: str
    constants: dict
    blocks: int
    jobs: list
    first_blocks: list
    stream: int
    device: int
    shared_bytes: int
    attributes: dict
    parameters: bytes


class Array:
    __module__ = "cupy"

    def __init__(self, host, device=0):
        self.host, self.data = host, SimpleNamespace(ptr=host.ctypes.data, device_id=device)
        for name in ("shape", "strides", "dtype", "itemsize", "ndim"):
            setattr(self, name, getattr(host, name))
        self.device = contextlib.nullcontext()

    def set(self, values):
        self.host[...] = values

    def swapaxes(self, first, second):
        return Array(self.host.swapaxes(first, second), self.data.device_id)

    def get(self, out):
        out[...] = self.host


@functools.cache
def declared_in(source):
    """A kernel's name, its constants, and those of them that are slots."""
    constants = dict(re.findall(r"^constexpr auto (\w+) = (.*);", source, re.MULTILINE))
    slots = {
        name: int(slot)
        for name, slot in constants.items()
        if re.sub("straight_|turned_", "", name.lower()) in OPERANDS and slot != "-1"
    }
    return re.search(r"\b(\w+)\(const __grid_constant__", source)[1], constants, slots


class StandIn(ModuleType):
    ndarray = Array

    def __init__(self):
        super().__init__("cupy")
        self.events, self.sources, self.stream, self._thread = [], [], 5, threading.local()
        self.contexts = set()  # The GPUs on which CUDA would have made one.
        runtime = SimpleNamespace(
            getDevice=lambda: getattr(self._thread, "device", 0),
            getDeviceCount=lambda: 2,
            setDevice=self._select,
            deviceSynchronize=self._use,
            memsetAsync=lambda at, _, nbytes, stream: self.events.append(
                Memset(at, nbytes, stream)
            ),
            getDeviceProperties=lambda device: H100,
            streamIsCapturing=lambda stream: False,
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            driver=SimpleNamespace(launchKernel=self._launch),
            Device=self._selecting,
            alloc_pinned_memory=lambda nbytes: self._use() or bytearray(nbytes),
            get_current_stream=lambda device: SimpleNamespace(ptr=self.stream + device),
        )

    @classmethod
    def install(cls, patch):
        self = cls()
        patch.setitem(sys.modules, "cupy", self)
        patch.delitem(sys.modules, "lowprec.interop.cupy", raising=False)
        patch.setattr(lp.interop, "_BY_TYPE", {})
        patch.setenv("LOWPREC_ARCH", "sm_90a")
        patch.setattr(compiler, "compiled_file", lambda source, architecture: source)
        patch.setattr(launcher, "_thread", launcher._Thread())
        patch.setattr(launcher, "driver_version", lambda: 13000)
        patch.setattr(early, "driver_version", lambda: 13000)
        driver = SimpleNamespace(cuLaunchKernelEx=lambda *rest: self._launch_early(*rest))
        driver.cuTensorMapEncodeTiled = self._encode
        for module in (early, tensor_maps):
            patch.setattr(module, "load_driver", lambda: driver)
        return self

    def empty(self, shape, dtype):
        self._use()
        return Array(np.empty(shape, dtype), self.cuda.runtime.getDevice())

    def RawModule(self, path):
        self.sources.append((path, self.cuda.runtime.getDevice()))
        function = SimpleNamespace(kernel=SimpleNamespace(ptr=len(self.sources) - 1))
        return SimpleNamespace(get_function=lambda name: function)

    def _use(self):
        self.contexts.add(self.cuda.runtime.getDevice())

    def _select(self, device):
        self._thread.device = device
        self._use()  # As from CUDA 12.

    @contextlib.contextmanager
    def _selecting(self, device):
        before = self.cuda.runtime.getDevice()
        self.cuda.runtime.setDevice(device)
        yield
        self.cuda.runtime.setDevice(before)

    @staticmethod
    def _encode(target, _dtype, _rank, address, sizes, _strides, box, *_):
        """A tensor map here is its address, its two sizes and those of its box."""
        ctypes.memmove(target, struct.pack("Q", address.value) + sizes + box, 32)
        return 0

    def _launch_early(self, config, function, pointers, _):
        *sizes, stream, first, count = struct.unpack_from("7IPPI", config)
        attributes = dict(struct.iter_unpack("I4xI60x", ctypes.string_at(first, 72 * count)))
        self._launch(function.value or 0, *sizes, stream, pointers.value, 0)
        self.events[-1].attributes.update(attributes)

    def _launch(self, function, blocks, _y, _z, threads, _ty, _tz, shared, stream, pointers, _):
        source, device = self.sources[function]
        assert device == self._thread.device, "the thread has no context on the kernel's GPU"
        name, constants, slots = declared_in(source)
        assert threads == int(constants["THREADS"])
        room, size = int(constants["JOBS"]), int(constants["ARGUMENT_BYTES"])
        parameters = ctypes.string_at(
            ctypes.c_void_p.from_address(pointers).value, room * (size + 4)
        )
        starts = [
            n for n in struct.unpack_from(f"{room}I", parameters, room * size) if n + 1 < 2**32
        ]
        jobs = [
            {name: struct.unpack_from("Q", parameters, at + 8 * n)[0] for name, n in slots.items()}
            for at in range(0, len(starts) * size, size)
        ]
        self.events.append(
            Launched(name, constants, blocks, jobs, starts, stream, device, shared, {}, parameters)
        )
