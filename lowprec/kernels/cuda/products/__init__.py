"""The kernels that multiply a, `[tokens, length]`, by each expert's packed `[rows, length]`.

All start from `tile`, and those for the tensor cores from `instructions` too. For a dense a,
`tensor_cores` is built of `pairs` and `stages`, and `plain` serves what it cannot. With `coded` it
takes a few tokens of a quantized a. `persistent` has Hopper's kernels for more, of either kind.
"""
