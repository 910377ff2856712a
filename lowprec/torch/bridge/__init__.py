"""What only PyTorch has: operators for its tracers, autograd, and tensors that wrap others.

The operators are opaque to the compiler, so compiled and eager calls run the same kernels.
"""

from lowprec.dispatch import DirectCall
from lowprec.interop.torch import internals
from lowprec.torch.bridge.operators import RecordedCall
from lowprec.torch.bridge.products import RecordedProduct, multiply
from lowprec.torch.distributed.dtensors import fake_quantize_wrapped

__all__ = ["RecordedCall", "RecordedProduct", "fake_quantize_wrapped", "multiply"]

# Whatever led there, a graph would miss what is written through a pointer, and Dynamo would rewrite
# the NumPy backend as PyTorch, whose arithmetic differs.
internals.hide_from_dynamo(DirectCall.run)
