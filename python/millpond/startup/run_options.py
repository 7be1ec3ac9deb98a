"""What `millpond run` and `compare` ask of the interpreters under them."""

import atexit
import dataclasses
import json
import os
import sys
from pathlib import Path

from .. import _native
from ..memory import inspectors
from ..memory.reports import describe
from .installation import install

_VARIABLE = "_MILLPOND_LAUNCH"


@dataclasses.dataclass
class Launch:
    pid: int = 0
    """Of the program itself."""
    reports: bool = False
    recording: str | None = None
    stacks: bool = False
    witness: str | None = None
    """A file that every Python makes once it has millpond."""

    def as_environment(self) -> dict[str, str]:
        """Leaves out what is not asked for, since a child's start only looks for the names."""
        asked = {name: value for name, value in dataclasses.asdict(self).items() if value}
        return {_VARIABLE: json.dumps(asked)}


def start() -> None:
    install()
    launch = Launch(**json.loads(os.environ.get(_VARIABLE, "{}")))
    if launch.witness is not None:
        Path(launch.witness).touch()
    if launch.recording is not None:
        arguments = Path(launch.recording), launch
        _record(*arguments)
        os.register_at_fork(after_in_child=lambda: _record(*arguments))
        inspectors.demand(is_recording=True, wants_stacks=launch.stacks)
        atexit.register(inspectors.demand, is_recording=False)
    if launch.reports:
        inspectors.demand(wants_peaks=True)
        atexit.register(_report, launch)


def _record(path: Path, launch: Launch) -> None:
    """A child gets a file of its own, if it uses the pool."""
    is_child = os.getpid() != launch.pid
    if is_child:
        path = path.with_name(f"{path.stem}.{os.getpid()}{path.suffix}")
    _native.start_recording(os.fsencode(path), launch.stacks, is_child)


def _report(launch: Launch) -> None:
    used = [
        d
        for d in sorted(_native.devices_in_use())
        if _native.stats(d)["pages_mapped"] or _native.held(d)
    ]
    reports = [describe(device) for device in used]
    if os.getpid() == launch.pid:
        print(
            *reports or ["millpond: this process did not use the pool"], sep="\n", file=sys.stderr
        )
    elif reports:
        sys.stderr.write("\n".join([f"In process {os.getpid()}:", *reports, ""]))
