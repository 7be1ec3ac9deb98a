"""A measurement in a process of its own, since settings are read once."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock


def start(settings: str) -> ProcessPoolExecutor:
    """A process that has these settings after those of MILLPOND, and runs what is submitted."""
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, MILLPOND=f"{os.environ.get('MILLPOND', '')},{settings}"):
        process.submit(int).result()
    return process


def call(settings: str, function: Callable[..., Any], *arguments: object) -> Any:
    with start(settings) as process:
        return process.submit(function, *arguments).result()
