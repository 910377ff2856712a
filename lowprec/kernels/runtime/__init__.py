"""Finding the GPU, compiling kernels and launching them."""
