"""JAX: its allocator, and its exchanges."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy

from .. import _native
from ..errors import InstallError
from .base import Adapter
from .patching import Function, order_interface, require_version, wraps

PLUGIN = "xla_cuda_plugin.so"
_MOST_SIDE_STREAMS = 32


class _Jax(Adapter):
    name = "jax"
    reads_interfaces = True
    array_types = (object,)  # The concrete type is private, and only JAX's own types get here.
    is_immutable = True
    mode = "not started"
    """Then "one pool", "cooperating" or "left alone"."""

    def from_array(self, array: Any) -> Any:
        if jax.dtypes.canonicalize_dtype(array.dtype).name != array.dtype:
            raise BufferError("it would be narrowed, unless jax_enable_x64 is set")
        if array.readonly:  # JAX takes only the old capsule, which has no place for the mark.
            array._lend(_native.LEGACY)
            array = type(array)(array._alias(array.__dlpack_device__(), False))
        return jax.dlpack.from_dlpack(array, copy=False)

    def current_handle(self, device: int) -> int:
        return _native.xla_compute_stream(device)

    def prepare(self) -> None:
        require_version("jax", jax.__version__, (0, 10))
        if "cuda" in jax._src.xla_bridge._backends:
            raise InstallError(
                "JAX has started using the GPU with its own pool. Call millpond.install() before "
                "its first computation, or start the program with `millpond run`"
            )

    def install(self) -> None:
        bridge = jax._src.xla_bridge
        after_start: list[Callable[[], None]] = []

        @wraps(bridge.xla_client, "make_c_api_client")
        def _(original: Function) -> Function:
            def make_client(plugin: str, options: Any = None, *args: Any, **kwargs: Any) -> Any:
                if plugin != "cuda":
                    return original(plugin, options, *args, **kwargs)
                client = original(plugin, self._choose(dict(options or {})), *args, **kwargs)
                after_start.append(lambda: self._prove(client))
                return client

            return make_client

        @wraps(bridge, "backends")
        def _(original: Function) -> Function:
            def backends() -> Any:
                found = original()
                while after_start:  # Not earlier: JAX holds a lock that the proof needs.
                    after_start.pop()()
                return found

            return backends

        self._order_exports()

    def _choose(self, options: dict[str, Any]) -> dict[str, Any]:
        allocator = options.get("allocator", "default")
        if allocator not in ("default", "cuda_async") or options.get("preallocate"):
            self.mode = "left alone"
            return options
        self.mode = "cooperating"
        if _native.redirects_xla():
            _native.redirect_xla(PLUGIN, float(options.get("memory_fraction", 0)))
        return {**options, "allocator": "cuda_async", "preallocate": False}

    def _prove(self, client: Any) -> None:
        for device in client.local_devices():
            gpu = device.local_hardware_id
            if self.mode != "left alone" and _allocates_from_pool(device):
                self.mode = "one pool"
                for _ in range(_MOST_SIDE_STREAMS):  # JAX takes arrays in on these, in turn.
                    _native.keep_xla_stream(gpu, device.get_stream_for_external_ready_events())
            else:
                _native.begin_unkept_use(gpu)  # JAX's streams cannot be seen.
        if self.mode == "cooperating" and _native.redirects_xla():
            warnings.warn(
                "millpond could not put this JAX on its pool. JAX keeps a pool of its own, which "
                "preallocates nothing and is trimmed when the card is full",
                RuntimeWarning,
                stacklevel=2,
            )

    def _order_exports(self) -> None:
        from jax._src import array, dlpack

        @wraps(dlpack, "_to_dlpack")
        def _(original: Function) -> Function:
            def export(source: Any, stream: Any, **options: Any) -> object:
                # JAX would take -1 for a handle.
                capsule = original(source, None if stream == -1 else stream, **options)
                return _native.pass_to_stream(capsule, self.current_handle, stream)

            return export

        order_interface(array.ArrayImpl, self)


def _allocates_from_pool(device: Any) -> bool:
    before = _native.stats(device.local_hardware_id)["by_library"].get("jax", 0)
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        witness = jax.device_put(numpy.ones(64, "float32"), device).block_until_ready()
    after = _native.stats(device.local_hardware_id)["by_library"].get("jax", 0)
    return bool(after >= before + witness.nbytes)


ADAPTER = _Jax()
