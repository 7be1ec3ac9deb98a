"""`millpond run` puts this folder on PYTHONPATH, so that every child interpreter runs this."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _run_the_hidden_sitecustomize()
finally:
    if importlib.util.find_spec("millpond") is not None:  # A child may be another Python.
        from millpond.startup import run_options

        run_options.start()
