"""Dask workers on the pool: `client.register_plugin(millpond.dask.Plugin())`."""

from collections.abc import Iterable

from distributed import WorkerPlugin

from .startup.installation import deferred_install

__all__ = ["Plugin"]


class Plugin(WorkerPlugin):  # type: ignore[misc]
    """Calls `install` with these arguments in every worker, present and future."""

    name = "millpond"

    def __init__(
        self, libraries: Iterable[str] | str | None = None, limit: int | str | None = None
    ) -> None:
        self._install = deferred_install(libraries, limit)

    def setup(self, worker: object) -> None:
        self._install()
