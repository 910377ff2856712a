"""Whole models on packed weights: making, loading and saving them."""
