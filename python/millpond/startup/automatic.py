"""Importing this starts millpond, once. `_millpond_start` does, for MILLPOND=on and `run`."""

import os
import sys

from . import run_options

try:
    run_options.start()
except (ValueError, OSError) as error:  # Python would print a traceback, and carry on too.
    print(f"millpond did not start: {error}", file=sys.stderr)
else:  # The settings are good, so the Pythons under this one need not start to check them.
    os.environ.setdefault(*run_options.Launch().as_environment().popitem())
