"""Fixed CUDA C text. Python puts `constexpr` lines in front of it, and nothing else varies.

Each piece uses only those before it: instructions, job, chunks, statistics, fusion, elements,
a rule, scales, noise, quantizer, and then one kernel from rows or tiles. Each asserts what it needs
of the constants. Functions are device functions by default, and no header is included. The kernels
that multiply are in `products`.

The compiled CPU backend takes the elements, the rules and their helpers as they are, and gives its
own for each instruction that they use.
"""
