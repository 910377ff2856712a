"""Fixed C++ text, with no headers. `libraries` says which pieces make each library.

Elements and scale rules are the GPU's own text, over the stand-ins in `instructions`. Loops over
single values are left to the compiler to vectorize. Instructions are named only in `vectors`.
"""
