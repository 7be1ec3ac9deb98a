"""JAX: its allocator, and its exchanges."""

import contextlib
import ctypes
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy

from .. import _native
from ..interop.adapter import Adapter
from ..interop.cuda_array_interface import order_interface
from ..interop.late_start import LateStart
from ..interop.monkeypatch import Function, wraps
from ..interop.versions import require_version

PLUGIN = "xla_cuda_plugin.so"
_GPU_ALIGNMENT = 16  # XLA checks this when it runs a computation, and not when it takes an array.
_STOCK_FRACTION = 0.75
_MEMORY_POOLS_SUPPORTED = 115  # CUdevice_attribute


class _Jax(Adapter):
    name = "jax"
    reads_interfaces = True
    array_types = (object,)  # The concrete type is private, and only JAX's own types get here.
    is_immutable = True
    mode = "not started"
    """Then "one pool", "cooperating" or "left alone"."""

    def __init__(self) -> None:
        self._shares: dict[int, int] = {}
        """The bytes that JAX's memory fraction comes to, on each GPU whose allocator we chose."""
        self._compute_streams: dict[int, int] = {}

    def from_array(self, array: Any) -> Any:
        if jax.dtypes.canonicalize_dtype(array.dtype).name != array.dtype:
            raise BufferError("it would be narrowed, unless jax_enable_x64 is set")
        if array.readonly:  # JAX takes only the old capsule, which has no place for the mark.
            array._hand_over(_native.LEGACY)
            array = type(array)(array._alias(array.__dlpack_device__(), False))
        taken = jax.dlpack.from_dlpack(array, copy=False)
        is_on_host = array._pool_device == _native.HOST and taken.size > 0
        if is_on_host and taken.unsafe_buffer_pointer() != array.ptr:  # JAX 0.7 does not refuse.
            raise BufferError("it would be copied, since its address is misaligned: pass copy=True")
        return taken

    def alignment(self, array: Any) -> int:
        return 1 if array._pool_device == _native.HOST else _GPU_ALIGNMENT

    def current_handle(self, device: int) -> int:
        handle = self._compute_streams.get(device, _native.LEGACY)
        return handle if _native.is_kept(device, handle) else _native.LEGACY

    def prepare(self) -> None:
        require_version("jax", jax.__version__, (0, 7))
        if client := jax._src.xla_bridge._backends.get("cuda"):
            self.late_start = LateStart(
                "JAX keeps its own pool, for new arrays too, and what it has preallocated. To "
                "change that, call millpond.install() before its first computation.",
                [device.local_hardware_id for device in client.local_devices()],
            )

    def install(self) -> None:
        bridge = jax._src.xla_bridge
        after_start: list[Callable[[], None]] = []

        @wraps(bridge.xla_client, "make_c_api_client")
        def _(original: Function) -> Function:
            def make_client(plugin_name: str, options: Any = None, *args: Any, **more: Any) -> Any:
                if plugin_name != "cuda":
                    return original(plugin_name, options, *args, **more)
                asked = dict(options or {})
                client = original(plugin_name, self._choose(asked), *args, **more)
                after_start.append(lambda: self._adopt(client, asked))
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
        self._complete_statistics()
        if self.late_start:
            self.mode = "left alone"
            self._adopt(bridge._backends["cuda"], {})

    def _choose(self, options: dict[str, Any]) -> dict[str, Any]:
        self.mode = "left alone"
        if _asks_for_another_allocator(options):
            return options
        if _has_gpu_without_pools():
            _warn("leaves JAX alone: a GPU lacks the memory pools that XLA's cuda_async needs")
            return options
        self.mode = "cooperating"
        if _wants_the_pool():
            with contextlib.suppress(ValueError):  # A plug-in of another name fails the proof.
                _native.adopt_library(PLUGIN, "jax")
        return {**options, "allocator": "cuda_async", "preallocate": False}

    def _adopt(self, client: Any, options: dict[str, Any]) -> None:
        """The proof allocates on every GPU, so the pool gives each access to the others."""
        if client.device_count() > 1:
            _native.all_streams_may_stall()  # In a collective.
        # XLA's own cuda_async takes the fraction for what it may cache, and not for a cap.
        is_capped = "memory_fraction" in options and options.get("allocator") != "cuda_async"
        for device in client.local_devices():
            gpu = device.local_hardware_id
            if self.mode != "left alone":
                capacity = _native.device_info(gpu)[1]
                self._shares[gpu] = int(options.get("memory_fraction", _STOCK_FRACTION) * capacity)
            if self.mode != "left alone" and (stream := _stream_on_the_pool(device)) is not None:
                self.mode = "one pool"
                self._compute_streams[gpu] = stream
                _native.set_library_limit(
                    gpu, "jax", self._shares[gpu] if is_capped else _native.NO_LIMIT
                )
            else:
                _native.begin_unkept_use(gpu)  # Nothing tells which stream JAX computes on.
        if self.mode == "cooperating" and _wants_the_pool():
            _warn(
                "could not put this JAX on its pool. JAX keeps a pool of its own, which "
                "preallocates nothing, has no cap, and is trimmed when the card is full"
            )
        elif self.mode == "cooperating" and is_capped:
            _warn(
                "cannot cap a cooperating JAX at its memory fraction. For a cap, remove "
                "jax=cooperate and native=off from MILLPOND, or set XLA_PYTHON_CLIENT_ALLOCATOR=bfc"
            )

    def _complete_statistics(self) -> None:
        """Add the figures that XLA's default allocator has and cuda_async lacks."""

        @wraps(jax.Device, "memory_stats")
        def _(original: Function) -> Function:
            def memory_stats(device: Any) -> Any:
                stats = original(device)
                gpu = device.local_hardware_id if device.platform in ("gpu", "cuda") else None
                if stats and gpu in self._shares:
                    stats["bytes_limit"] = self._shares[gpu]
                    stats.setdefault("pool_bytes", stats["bytes_in_use"])
                    stats.setdefault("peak_pool_bytes", stats["peak_bytes_in_use"])
                return stats

            return memory_stats

    def _order_exports(self) -> None:
        from jax._src import array, dlpack

        @wraps(dlpack, "_to_dlpack")
        def _(original: Function) -> Function:
            def export(x: Any, stream: Any, *args: Any, **kwargs: Any) -> object:
                # JAX would take -1 for a handle.
                capsule = original(x, None if stream == -1 else stream, *args, **kwargs)
                return _native.pass_to_stream(capsule, self.current_handle, stream)

            return export

        order_interface(array.ArrayImpl, self)


def _wants_the_pool() -> bool:
    return _native.redirects_xla() and _native.tap_info()[0] != "off"


def _asks_for_another_allocator(options: dict[str, Any]) -> bool:
    """Only XLA's default allocator spills to the host, and only its default client has ours."""
    return bool(
        options.get("allocator", "default") not in ("default", "cuda_async")
        or options.get("preallocate")
        or options.get("use_tfrt_gpu_client")
        or os.environ.get("TF_FORCE_UNIFIED_MEMORY", "").lower() in ("1", "true")
    )


def _has_gpu_without_pools() -> bool:
    """XLA's cuda_async would abort the process there. This asks the driver that XLA loads."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:  # XLA will say so in its turn.
        return False
    count, has_pools = ctypes.c_int(0), ctypes.c_int(0)
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))
    return any(
        driver.cuDeviceGetAttribute(ctypes.byref(has_pools), _MEMORY_POOLS_SUPPORTED, gpu) != 0
        or not has_pools.value
        for gpu in range(count.value)
    )


def _warn(text: str) -> None:
    warnings.warn(f"millpond {text}", RuntimeWarning, stacklevel=3)


def _stream_on_the_pool(device: Any) -> int | None:
    """XLA allocates on its compute stream. None if that memory is not the pool's."""
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        witness = jax.device_put(numpy.ones(64, "float32"), device).block_until_ready()
    return _native.stream_of(witness.unsafe_buffer_pointer())


ADAPTER = _Jax()
