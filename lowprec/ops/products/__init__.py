"""Products in which one operand is quantized, or both.

`problem` checks the arguments, and the table in `routes` gives the call that computes them.
"""

from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.types import Array, ArrayT, DTypeLike
from lowprec.interop import in_graph
from lowprec.ops.products import routes
from lowprec.ops.products.problem import read

__all__ = ["matmul"]


@in_graph
def matmul(
    a: ArrayT | QuantizedArray[ArrayT],
    b: Array | QuantizedArray,
    *,
    bias: Array | None = None,
    offsets: Array | None = None,
    out_dtype: DTypeLike = None,
    out: Array | None = None,
) -> ArrayT:
    """Compute `a @ b + bias`, where one operand or both are quantized arrays.

    `x @ q.T` applies a weight `[N, K]`. All arrays have one framework and device. The call never
    waits for the GPU.

    In PyTorch and JAX, gradients flow to a dense operand and to the bias, and none to a quantized
    operand or its scales. The backward pass keeps the weight quantized. In PyTorch, higher
    derivatives, `torch.autograd.forward_ad`, dynamic shapes and `torch.export` work. Autocast
    leaves the dtype alone, and `@` between two quantized arrays breaks a compiled graph, where this
    function does not. In JAX, `jit`, `grad`, `jvp`, `hessian`, `vmap`, `scan` and `shard_map` work.

    **Accuracy.** The output is the product of the operands' values, summed in float32 (float64 for
    a float64 operand) and rounded once. It is the same from run to run. Its last bits differ
    between backends, and with the number of rows.

    - A NaN block makes its own outputs NaN and no others. A sum beyond the output's range is
      infinite.
    - A dense operand is not rounded, and float32 does not pass through TF32: the tensor cores take
      it as three bfloat16 parts, whose sum is exact. Where weights are split likewise, an infinity
      in `a` may give NaN in its row.
    - Scales may have any size, with float16 activations too. With bfloat16 ones, MX weights below
      2^−125 lose their last bits. With two quantized operands, so do terms whose scales have a
      product below 2^−126.
    - The FP8 tensor cores keep about 14 bits of a sum. As in cuBLAS by default, every 128 terms are
      added to a float32 total, so that error does not grow with K. Sums of integers are exact until
      they are scaled, though on a GPU with up to 16 rows only below 2^24.
    - On a GPU, with bfloat16 input and output, the weights and the bias may first be rounded to
      bfloat16, as `dequantize` would round them: int4 is from about 17 rows on, and any format is
      where it is dequantized. So may NF4's levels, the scales of blocks along N, and a rotated copy
      of `a`. `out_dtype="float32"` avoids all that.
    - float16 does the same for weights that were float16, and rounds their scales. Those among its
      subnormals may lose two more bits.
    - Where PyTorch's own product runs, its settings for TF32 and reduced-precision sums apply.

    **Experts.** `offsets` holds E running ends of T tokens. Each is clamped to the range from the
    end before it to T, so bad offsets reach outside no array. A GPU reads them on the device, so a
    CUDA graph replays with other routing.

    - For `[T, K]` by `[E, K, N]`, rows `offsets[e - 1]:offsets[e]` use `b[e]`. Rows past the last
      end are zero, whatever `a` and the bias hold. One launch serves all experts, and the weights
      of an expert with no rows are not read. A dense `b`, or one blocked along its first axis,
      takes E times the work.
    - For `[M, T]` by `[T, N]`, each expert's tokens give one matrix of `[E, M, N]`, as weight
      gradients need. An expert with no tokens gets zeros, and there is no bias. The ends may be
      anywhere, but experts whose tokens share a block share its scale. This is one launch for two
      operands that Hopper multiplies as stored, and one pass on the CPU for two that are blocked
      along T. Anything else takes E times the work, and dequantizes all of `b`.

    Args:
        a: `[..., K]`.
        b: `[..., K, N]`, or a vector `[K]`, which takes no bias. Leading dimensions broadcast as in
            `numpy.matmul`.
        bias: `[N]`, or with experts also `[E, N]`, of any float dtype.
        offsets: For experts, an integer array `[E]`.
        out_dtype: The default is the dense operand's dtype, or else that of `a`.
        out: A plain array, which sets the dtype. Unless it is contiguous and the codes are read as
            stored, the product is computed first and then copied into it.
    """
    problem, inputs, target = read(a, b, bias, offsets, out_dtype, out)
    product = routes.run(problem, inputs, target)
    if out is None:
        return product
    if product is not target:
        problem.framework.write(problem.framework.backed(target), ..., product)
    return out  # type: ignore[return-value]
