"""Python imports this in each interpreter that a test starts with this folder on PYTHONPATH.

Importing a framework makes a million objects, and the collector would walk them again and again.
"""

import atexit
import gc

gc.set_threshold(20_000)
atexit.register(gc.freeze)
