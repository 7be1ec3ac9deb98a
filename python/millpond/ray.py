"""Ray workers on the pool."""

from collections.abc import Callable, Iterable

from .startup.installation import deferred_install

__all__ = ["setup_hook"]


def setup_hook(
    libraries: Iterable[str] | str | None = None, limit: int | str | None = None
) -> Callable[[], None]:
    """For `ray.init(runtime_env={"worker_process_setup_hook": millpond.ray.setup_hook()})`."""
    install = deferred_install(libraries, limit)

    def install_millpond() -> None:  # Ray wants a function with a name.
        install()

    return install_millpond
