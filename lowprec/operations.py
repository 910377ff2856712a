"""Kept for one reason: a `DelayedScaling` pickled by the first release names this class."""


class UpdateScale:
    """Holds that pickle's settings until `DelayedScaling.__setstate__` takes them."""
