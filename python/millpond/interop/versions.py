"""Refusing a library that millpond cannot serve."""

import re

from ..errors import InstallError


class Unsupported(InstallError):
    """The library cannot be put on the pool, whenever that is tried. It works on without it."""


def require_version(package: str, version: str, oldest: tuple[int, int]) -> None:
    if tuple(map(int, re.findall(r"[0-9]+", version)[:2])) < oldest:
        raise Unsupported(
            f"{package} {version} is too old: upgrade to {oldest[0]}.{oldest[1]} or later, or "
            "leave it out with millpond.install(libraries=[...])"
        )
