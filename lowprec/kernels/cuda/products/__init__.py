"""The kernels that multiply x, `[tokens, length]`, by each expert's packed `[rows, length]`.

A thread block works out TOKENS × ROWS of the product. `plain` serves every case. `tensor_cores`
is built of `instructions`, `pairs` and `stages`, in that order. Both start from `tile`.
"""
