"""Quantized and plain arrays in one safetensors file."""

from lowprec.files.arrays import load, save

__all__ = ["load", "save"]
