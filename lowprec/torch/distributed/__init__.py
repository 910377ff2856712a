"""Quantized tensors across the ranks of a process group."""
