"""Lets a library add what only it knows to reports and recordings."""

import dataclasses
from typing import Protocol


@dataclasses.dataclass(frozen=True)
class Demand:
    """What is asked for at present. With none of it, an inspector must cost nothing."""

    is_recording: bool = False
    wants_stacks: bool = False
    wants_peaks: bool = False
    """For a report at exit. It is set before the program starts, and stays."""


class Inspector(Protocol):
    def meet(self, demand: Demand) -> None: ...

    def describe(self, device: int) -> list[str]:
        """Lines for the device's report."""


_inspectors: list[Inspector] = []
_demand = Demand()


def add(inspector: Inspector) -> None:
    _inspectors.append(inspector)
    inspector.meet(_demand)


def demand(**changes: bool) -> None:
    global _demand
    _demand = dataclasses.replace(_demand, **changes)
    for inspector in _inspectors:
        inspector.meet(_demand)


def describe(device: int) -> list[str]:
    return [line for inspector in _inspectors for line in inspector.describe(device)]
