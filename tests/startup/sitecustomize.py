"""Python runs this at the start of each process that a test spawns, since conftest.py puts it on PYTHONPATH."""

import gc

gc.set_threshold(200_000)  # at the default, a third of the time to import a trainer goes on collections
