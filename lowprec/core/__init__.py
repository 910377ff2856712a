"""Descriptions that hold no arrays: dtypes, elements, schemes, layouts and operations."""
