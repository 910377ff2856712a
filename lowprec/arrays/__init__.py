"""Quantized arrays, pairs and state objects, and indexing, reshaping and joining them."""
