"""Hopper's kernels for many tokens, or for two quantized operands.

Blocks run along the length, but those of a 4-bit b by a dense x may run ACROSS_ROWS.

The tensor cores take one operand as tall and the other as wide, and b is the tall one if TURNED.
A thread block stays on its multiprocessor, and works out one tile of TALL × WIDE after another.
`stages` has what its warps share. Those of `feeding` fill it. The workers empty it into `sums`, by
`results` for a quantized a and by `dense` for a 16-bit one, and then turn to `storing`.
"""
