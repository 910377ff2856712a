"""From an operation to the kernels and launches that carry it out. Nothing here needs a GPU."""
