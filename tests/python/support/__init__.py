"""What several test files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PROJECT = Path(__file__).parents[3]
MIB = 2**20
GIB = 2**30


def python(*arguments, status=0, cwd=None, **environment):
    """Run a fresh interpreter, and check its exit status."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=280,
    )
    return _checked(result, status)


def _checked(result, status):
    assert result.returncode == status, result.stdout + result.stderr
    return result


def _with_this_package(source):
    prelude = f"import sys; sys.path.append({str(PROJECT / 'tests/python')!r})\n"
    return prelude + textwrap.dedent(source)


def program(source, **options):
    """Run source that may import this package, in a fresh interpreter."""
    return python("-c", _with_this_package(source), **options)


def forked_program(source, status=0, cwd=None, **environment):
    """As `program`, but sooner. Stacks have one more frame, and imports are not undone at exit.

    So it is not for tests of how a process starts or ends. It is not for a real GPU either.
    """
    from . import forks  # Programs import this package too, and need none of that.

    if result := forks.run(_with_this_package(source), cwd, {**os.environ, **environment}):
        return _checked(result, status)
    return program(source, status=status, cwd=cwd, **environment)


def shared_library(source, folder, *libraries):
    output = str(folder / "library.so")
    compiler = ["c++", "-shared", "-fPIC", "-o", output, "-xc++", "-", "-xnone"]
    subprocess.run(
        [*compiler, "-Wl,--no-as-needed", *libraries], input=source, text=True, check=True
    )
    return output


def command(*arguments, **options):
    return python("-m", "millpond", *arguments, **options)
