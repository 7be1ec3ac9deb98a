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
    assert result.returncode == status, result.stdout + result.stderr
    return result


def program(source, **options):
    """Run source that may import this package."""
    prelude = f"import sys; sys.path.append({str(PROJECT / 'tests/python')!r})\n"
    return python("-c", prelude + textwrap.dedent(source), **options)


def shared_library(source, folder, *libraries):
    output = str(folder / "library.so")
    compiler = ["c++", "-shared", "-fPIC", "-o", output, "-xc++", "-", "-xnone"]
    subprocess.run(
        [*compiler, "-Wl,--no-as-needed", *libraries], input=source, text=True, check=True
    )
    return output


def command(*arguments, **options):
    return python("-m", "millpond", *arguments, **options)
