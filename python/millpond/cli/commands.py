"""What to execute for a user's command, which may be a Python script or any other program."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyz")
_PYTHONS_LONG_OPTIONS = ("--version", "--help", "--check-hash-based-pycs")
_LONGEST_SHEBANG = 256


class CommandNotFound(FileNotFoundError):
    """Shells give status 127 for it."""


def split_options(
    words: list[str], with_values: tuple[str, ...], switches: tuple[str, ...]
) -> tuple[list[str], list[str]]:
    """Separate a subcommand's words from the user's command, which argparse must not see."""
    end = 1
    while end < len(words) and words[end].partition("=")[0] in (*with_values, *switches):
        end += 2 if words[end] in with_values else 1
    return words[:end], words[end:]


def resolve(command: list[str]) -> list[str]:
    """The arguments of a new process. The first is the path of its program."""
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise ValueError("name a script, a command, or a module with -m")
    name, path = command[0], Path(command[0])
    if name.startswith("--") and not name.startswith(_PYTHONS_LONG_OPTIONS) and not path.exists():
        raise ValueError(f"there is no option {name}: --help lists them")
    if path.is_file():
        if (interpreter := _interpreter_of(path)) is None:
            return [os.path.abspath(name), *command[1:]]
        return [*interpreter, *command]
    is_source = (path / "__main__.py").exists() if path.is_dir() else path.exists()
    if is_source or name.startswith("-"):
        return [sys.executable, *command]
    # The second place serves an environment that is not activated.
    if found := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return [found, *command[1:]]
    if name.endswith(_PYTHON_SUFFIXES):
        return [sys.executable, *command]  # Python says that it is missing.
    raise CommandNotFound(f"there is no file or command named {name!r}")


def _interpreter_of(file: Path) -> list[str] | None:
    """None for a binary program. A script need not be executable."""
    if file.suffix in _PYTHON_SUFFIXES:
        return [sys.executable]
    with file.open("rb") as content:
        line = os.fsdecode(content.readline(_LONGEST_SHEBANG))
    if line.startswith("\x7fELF"):
        return None
    named = line[2:].strip().split(maxsplit=1) if line.startswith("#!") else []
    if not named:
        return ["/bin/sh" if file.suffix == ".sh" else sys.executable]
    is_python = any(Path(word).name.startswith("python") for word in line[2:].split())
    # A command of another environment lies beside the Python that has its packages.
    is_installed = Path(named[0]).parent.resolve() == file.resolve().parent
    return [sys.executable] if is_python and not is_installed else named
