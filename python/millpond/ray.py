"""Ray workers on the pool."""

from collections.abc import Callable, Iterable

from .startup.installation import deferred_install
from .startup.lending import Lending

__all__ = ["setup_hook"]


def setup_hook(
    libraries: Iterable[str] | str | None = None,
    limit: int | str | None = None,
    lend: bool | None = None,
    keep: int | str | None = None,
    patience: float | None = None,
) -> Callable[[], None]:
    """For `ray.init(runtime_env={"worker_process_setup_hook": millpond.ray.setup_hook()})`.

    `lend`, `keep` and `patience` are the settings of those names. None leaves a worker's own.
    """
    install = deferred_install(libraries, limit)
    lending = Lending(lend, keep, patience)

    def install_millpond() -> None:  # Ray wants a function with a name.
        install()
        lending.apply()

    return install_millpond
