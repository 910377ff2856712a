"""What importing lowprec loads and exports, and what it says when CuPy is missing."""

import pytest
from processes import run_python

import lowprec as lp


def test_numpy_users_load_no_framework():
    loaded = run_python(
        "-c",
        """
import sys
at_start = set(sys.modules)
import numpy as np
import lowprec as lp
import lowprec.compat
lp.quantize_both(np.ones((2, 32)), "nvfp4").dequantize()
print(*{name.partition(".")[0] for name in sys.modules.keys() - at_start})
""",
    ).split()
    assert "numpy" in loaded
    assert not {"torch", "jax", "cupy", "cuda", "matplotlib", "huggingface_hub"} & set(loaded)


def test_the_pytorch_package_does_not_import_the_compiler():
    pytest.importorskip("torch")
    assert "torch._dynamo" not in run_python("-c", "import sys, lowprec.torch; print(*sys.modules)")


def test_a_gpu_array_without_cupy_gives_the_install_command():
    message = run_python(
        "-c",
        """
import sys
import lowprec as lp
sys.modules["cupy"] = None

class OnGpu:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        raise AssertionError("it must not be read on the host")

try:
    lp.quantize(OnGpu(), "fp8")
except ImportError as error:
    print(error)
""",
    )
    assert "needs CuPy" in message
    assert 'pip install ".[cuda1' in message


def test_the_public_names():
    """Whatever is exported stays for good, so a change here should be deliberate."""
    assert set(lp.__all__) == {
        *("Format", "Int8", "Int4", "FP8", "MXFP8", "MXFP6", "MXFP4", "NVFP4"),
        *("Int", "MXINT8", "NF4", "gptq", "matmul"),
        *("QuantizedArray", "QuantizedPair", "DelayedScaling", "RandomState"),
        *("quantize", "dequantize", "quantize_both", "quantize_many", "fake_quantize", "amax"),
        *(
            "concatenate",
            "stack",
            "empty",
            "to_blocked",
            "zeros",
            "from_blocked",
            "save",
            "load",
            "__version__",
        ),
    }
    assert all(hasattr(lp, name) for name in lp.__all__)
