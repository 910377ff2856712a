"""Fixed CUDA C text. Python puts `constexpr` lines in front of it, and nothing else varies.

Each piece uses only those before it: instructions, job, chunks, statistics, elements, a rule,
scales, noise, codec, and then one kernel from rows or tiles. Functions are device functions by
default, and no header is included.
"""
