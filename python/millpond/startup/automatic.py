"""Importing this starts millpond, once. Python's start-up does, for MILLPOND=on and `run`."""

import sys

from . import run_options

try:
    run_options.start()
except (ValueError, OSError) as error:  # Python would print a traceback, and carry on too.
    print(f"millpond did not start: {error}", file=sys.stderr)
