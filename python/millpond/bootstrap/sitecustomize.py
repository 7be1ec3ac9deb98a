"""`millpond run` puts this folder on PYTHONPATH, so that every Python under it runs this.

That may be any version, even 2.7, with or without the package. Hence the plain syntax.
"""

import os
import sys

_this = sys.modules.pop("sitecustomize")
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
try:
    __import__("sitecustomize")  # The one that this hides.
except ImportError as _error:
    if not str(_error).rstrip("'").endswith("sitecustomize"):
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
    try:
        __import__("_millpond_start")
    except ImportError as _error:
        # Only of the command itself: a script may parse what the tools under it print.
        _launch = __import__("json").loads(os.environ.get("_MILLPOND_LAUNCH", "{}"))
        if _launch.get("pid") == os.getpid():
            sys.stderr.write(
                "millpond: " + sys.executable + " runs without the pool, because it cannot "
                "import this millpond (" + str(_error) + "). Install it there.\n"
            )
