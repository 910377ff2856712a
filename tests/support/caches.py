"""Emptying lowprec's caches."""

import sys


def forget_what_was_prepared():
    for name, module in list(sys.modules.items()):
        if name.startswith("lowprec.") and module:
            for value in list(vars(module).values()):
                if type(value) is dict:  # As `dispatch.prepared` gives.
                    value = value.get(False)
                getattr(value, "cache_clear", lambda: None)()
