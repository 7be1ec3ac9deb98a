"""The settings `lend`, `keep` and `patience`, for a process that is already running."""

import dataclasses

from .. import _native
from ..memory.controls import parse_limit

_MOST_SECONDS = 10**9


@dataclasses.dataclass(frozen=True)
class Lending:
    """Checked when it is made, and picklable. None leaves a setting as MILLPOND has it."""

    lend: bool | None = None
    keep: int | str | None = None
    patience: float | None = None

    def __post_init__(self) -> None:
        if self.lend not in (None, False, True):
            raise TypeError(f"lend is True or False, not {self.lend!r}")
        try:
            self._keep_bytes()
        except ValueError as error:
            raise ValueError(f"keep: {error}") from None
        is_number = isinstance(self.patience, int | float)
        if self.patience is not None and not (is_number and 0 <= self.patience <= _MOST_SECONDS):
            raise ValueError(
                f"patience is a number of seconds from 0 to {_MOST_SECONDS}, not {self.patience!r}"
            )

    def apply(self) -> None:
        if not _native.is_enabled():
            return
        if self.keep is not None:  # Before the first loan.
            _native.set_keep(self._keep_bytes())
        if self.patience is not None:
            _native.set_patience(self.patience)
        if self.lend is not None:
            _native.set_lends(bool(self.lend))

    def as_settings(self) -> list[str]:
        """For MILLPOND."""
        settings = ["lend"] if self.lend else []
        if self.keep is not None:
            settings.append(f"keep={self._keep_bytes()}")
        if self.patience is not None:
            settings.append(f"patience={self.patience}")
        return settings

    def _keep_bytes(self) -> int:
        """A limit may be a percentage, but this may not."""
        return (
            _native.parse_size(self.keep) if isinstance(self.keep, str) else parse_limit(self.keep)
        )
