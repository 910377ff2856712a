"""What the PyTorch tests share."""

import pytest
import torch

import lowprec as lp

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
on_each_device = pytest.mark.parametrize("device", DEVICES)


def randn(*shape, device="cpu", dtype=torch.float32, seed=0):
    """Magnitudes vary from block to block along both axes, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator)
    for axis, size in enumerate(shape):
        factors = 2 ** (3 * torch.rand(size // 128 + 1, generator=generator))
        x *= factors.repeat_interleave(128)[:size].view(size, *[1] * (len(shape) - axis - 1))
    return x.to(device, dtype)


def fields(q):
    return [array for array in (q.data, q.scale, q.offset, q.global_scale) if array is not None]


def assert_same(actual, expected):
    """Tensors, results, or sequences of them hold exactly the same."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, lp.QuantizedArray):
        assert repr(actual) == repr(expected)
        assert_same(fields(actual), fields(expected))
    else:
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm())
