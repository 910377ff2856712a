"""What only PyTorch has: autograd, operators for its tracers, and cuBLAS's FP8 products.

The operators are opaque to the compiler, so compiled and eager calls run the same kernels.
"""
