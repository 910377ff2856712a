"""Where a `DelayedScaling` pickled by the first release looks for the class of its settings."""

from lowprec.core.operations import UpdateScale

__all__ = ["UpdateScale"]
