"""Peer access that is enabled through cuda.bindings, as Numba does and users of RMM do.

Enabling it between two contexts does not cover mapped memory, which the pool's is.
"""

import sys
from collections.abc import Callable
from typing import Any

from .. import _native
from ..base import import_hook
from ..interop.monkeypatch import Function, wraps

_ENABLED = (0, 704)  # Success, and "already enabled", in both the driver and the runtime.


def follow_peer_access() -> None:
    """Several adapters may call this."""
    import_hook.after_import("cuda.bindings.driver", _follow_driver)
    import_hook.after_import("cuda.bindings.runtime", _follow_runtime)


def _follow_driver() -> None:
    driver = sys.modules["cuda.bindings.driver"]

    def gpus(peerContext: Any, Flags: int) -> tuple[int, int]:
        current = driver.cuCtxGetDevice()[1]
        driver.cuCtxPushCurrent(peerContext)
        peer = driver.cuCtxGetDevice()[1]
        driver.cuCtxPopCurrent()
        return int(peer), int(current)

    _grant_after(driver, "cuCtxEnablePeerAccess", gpus)


def _follow_runtime() -> None:
    runtime = sys.modules["cuda.bindings.runtime"]

    def gpus(peerDevice: int, flags: int) -> tuple[int, int]:
        return peerDevice, runtime.cudaGetDevice()[1]

    _grant_after(runtime, "cudaDeviceEnablePeerAccess", gpus)


def _grant_after(module: object, name: str, gpus: Callable[..., tuple[int, int]]) -> None:
    """`gpus` takes the call's arguments, and gives the owner of the memory and its user."""
    if hasattr(getattr(module, name), "__wrapped__"):
        return

    @wraps(module, name)
    def _(original: Function) -> Function:
        def enable(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if int(result[0]) in _ENABLED:
                _native.allow_peer(*gpus(*args, **kwargs))
            return result

        return enable
