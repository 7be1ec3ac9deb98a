"""Dask workers on the pool: `client.register_plugin(millpond.dask.Plugin())`."""

from collections.abc import Iterable

from distributed import WorkerPlugin

from .startup.installation import deferred_install
from .startup.lending import Lending

__all__ = ["Plugin"]


class Plugin(WorkerPlugin):  # type: ignore[misc]
    """Calls `install` in every worker, present and future.

    `lend`, `keep` and `patience` are the settings of those names. None leaves a worker's own.
    """

    name = "millpond"

    def __init__(
        self,
        libraries: Iterable[str] | str | None = None,
        limit: int | str | None = None,
        lend: bool | None = None,
        keep: int | str | None = None,
        patience: float | None = None,
    ) -> None:
        self._install = deferred_install(libraries, limit)
        self._lending = Lending(lend, keep, patience)

    def setup(self, worker: object) -> None:
        self._install()
        self._lending.apply()
