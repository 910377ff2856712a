"""Letting the host learn a number from the GPU without ever waiting for it."""

import ctypes

from lowprec.kernels.runtime.availability import import_cupy

_PAGE_BYTES, _PORTABLE = 1 << 14, 1  # The second is cudaHostAllocPortable.
_unused: list[int] = []


def _pinned_address() -> int:
    """4 bytes of pinned memory. They are never reused, since a copy may outlive its mirror."""
    while True:
        try:
            return _unused.pop()
        except IndexError:
            page = import_cupy().cuda.runtime.hostAlloc(_PAGE_BYTES, _PORTABLE)
            _unused.extend(range(page, page + _PAGE_BYTES, 4))


class Mirror:
    """A host copy of a float32 on a GPU. `seen` is 0 until the first `refresh` has arrived."""

    def __init__(self, source: int, device: int) -> None:
        self._source, self._device = source, import_cupy().cuda.Device(device)
        with self._device:
            self.seen = ctypes.c_float.from_address(_pinned_address())
        self.seen.value = 0

    def refresh(self, stream: int) -> None:
        runtime = import_cupy().cuda.runtime
        with self._device:
            target = ctypes.addressof(self.seen)
            runtime.memcpyAsync(target, self._source, 4, runtime.memcpyDeviceToHost, stream)
