"""XLA's allocator settings keep their meaning.

On the simulated driver, a small plug-in and client allocate as XLA's do.
"""

import pytest

from support import shared_library
from support.machines import Machine

pytest.importorskip("jax")

PLUGIN = """
#include <dlfcn.h>
template <class... Arguments>
int call(const char* name, Arguments... arguments) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}
extern "C" void* allocate(int gpu, unsigned long size) {
  static void* streams[2];
  void *block = nullptr, *pool = nullptr;
  if (streams[gpu] == nullptr) call("cuStreamCreate", &streams[gpu], 1U);
  call("cuDeviceGetDefaultMemPool", &pool, gpu);
  call("cuMemAllocFromPoolAsync", &block, size, pool, streams[gpu]);
  return block;
}
"""

CLIENT = """
    import ctypes, os, types, jax
    from jax._src import xla_bridge
    from jaxlib import xla_client
    plugin = ctypes.CDLL(os.environ["PLUGIN"]); plugin.allocate.restype = ctypes.c_void_p
    if "CUDA_STARTS_FIRST" in os.environ:
        simulated_gpus.driver.cuInit(0)
    if "OLD_GPUS" in os.environ:
        simulated_gpus.driver.simulate_old_gpus()

    def allocate(gpu, size):
        simulated_gpus.set_gpu(gpu)
        return plugin.allocate(gpu, ctypes.c_size_t(size))

    def make_client(plugin_name, options):
        devices = [
            types.SimpleNamespace(local_hardware_id=gpu, platform="gpu")
            for gpu in range(int(os.environ.get("GPUS", 1)))]
        return types.SimpleNamespace(
            options=options, local_devices=lambda: devices, device_count=lambda: len(devices))

    def device_put(array, device):
        address = allocate(device.local_hardware_id, array.nbytes)
        ready = types.SimpleNamespace(unsafe_buffer_pointer=lambda: address)
        return types.SimpleNamespace(block_until_ready=lambda: ready)

    xla_client.make_c_api_client, jax.device_put = make_client, device_put
    jax.Device.memory_stats = lambda device: {"bytes_in_use": 1, "peak_bytes_in_use": 2}
"""

START = """
    from millpond.libraries import jax as adapter
    adapter.PLUGIN, stalls = "library.so", []
    millpond._native.all_streams_may_stall = lambda: stalls.append(1)
    asked = xla_client.generate_pjrt_gpu_plugin_options()
    client = xla_client.make_c_api_client(plugin_name="cuda", options=asked)
    xla_bridge.backends()
    mode = adapter.ADAPTER.mode
"""


@pytest.fixture
def run(simulated, tmp_path):
    plugin = shared_library(PLUGIN, tmp_path)

    def run(source, **environment):
        return simulated.run(f"{START}    {source}", before=CLIENT, PLUGIN=plugin, **environment)

    return run


@pytest.mark.parametrize(
    ("variable", "value", "warnings"),
    [
        ("TF_FORCE_UNIFIED_MEMORY", "1", 0),
        ("TF_FORCE_UNIFIED_MEMORY", "True", 0),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "true", 0),
        ("XLA_PYTHON_CLIENT_ALLOCATOR", "platform", 0),
        ("XLA_PYTHON_CLIENT_USE_TFRT_GPU_CLIENT", "1", 0),
        ("OLD_GPUS", "1", 1),
    ],
)
def test_jax_is_left_alone_where_cuda_async_cannot_serve(run, variable, value, warnings):
    result = run("assert (mode, client.options) == ('left alone', asked)", **{variable: value})
    assert result.stderr.count("millpond leaves") == warnings


@pytest.mark.parametrize("variable", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_fraction_caps_jax_alone(run, variable):
    source = """
    assert mode == "one pool" and allocate(0, 1000 * MIB) and not allocate(0, 100 * MIB)
    assert millpond.empty(2048 * MIB, "uint8", device="cuda").ptr
    stats = jax.Device.memory_stats(*client.local_devices())
    assert (stats["bytes_limit"], stats["peak_pool_bytes"]) == (1024 * MIB, 2)
    """
    run(source, TF_FORCE_UNIFIED_MEMORY="0", **{variable: "0.25"})


@pytest.mark.parametrize(
    ("settings", "tap"), [({}, "in force"), ({"CUDA_STARTS_FIRST": "1"}, "failed")]
)
def test_jax_is_on_the_pool_and_its_stream_is_kept_whether_or_not_the_tap_is_in_force(
    run, settings, tap
):
    source = f"""
    assert (mode, millpond._native.tap_info()[0]) == ("one pool", {tap!r})
    assert adapter.ADAPTER.current_handle(0) > millpond._native.PER_THREAD
    assert allocate(0, MIB) and millpond.stats("cuda:0").by_library["jax"] > MIB
    """
    assert not run(source, **settings).stderr


def test_jax_cooperates_without_a_word_when_the_tap_is_off(run):
    assert not run("assert mode == 'cooperating'", MILLPOND="native=off").stderr


def test_a_fraction_is_no_cap_for_a_program_that_chose_cuda_async(run):
    settings = {"XLA_CLIENT_MEM_FRACTION": "0.25", "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}
    run("assert mode == 'one pool' and allocate(0, 2048 * MIB)", **settings)


def test_a_fraction_that_cannot_be_kept_gives_one_warning(run):
    settings = {"XLA_CLIENT_MEM_FRACTION": "0.25", "MILLPOND": "jax=cooperate"}
    assert run("assert mode == 'cooperating'", **settings).stderr.count("cannot cap") == 1


def test_jaxs_gpus_have_access_to_each_other(run):
    run(
        "assert all(simulated_gpus.can_write(1 - gpu, allocate(gpu, MIB)) for gpu in (0, 1))",
        GPUS="2",
    )


@pytest.mark.parametrize(("gpus", "stalls"), [("1", []), ("2", [1])])
def test_collectives_switch_the_pools_waits_off(run, gpus, stalls):
    run(f"assert stalls == {stalls}", GPUS=gpus)


@pytest.mark.gpu
def test_statistics_and_profiles_are_as_on_stock():
    source = """
        import jax, numpy
        (device, *_) = jax.devices("gpu")
        array = jax.device_put(numpy.ones(16 * MIB, "uint8"), device).block_until_ready()
        stats = device.memory_stats()
        assert stats["bytes_limit"] > stats["pool_bytes"] >= stats["bytes_in_use"] >= 16 * MIB
        assert stats["peak_pool_bytes"] >= stats["peak_bytes_in_use"] >= stats["bytes_in_use"]
        print(round(stats["bytes_limit"] / (256 * MIB)), [one.nbytes for one in jax.live_arrays()])
        assert jax.profiler.device_memory_profile()
    """
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "0.05"}
    Machine().assert_as_on_stock(source, **settings)


@pytest.mark.gpu
def test_unified_memory_is_xlas_own():
    source = """
        import cupy, jax
        address = jax.numpy.ones(MIB).block_until_ready().unsafe_buffer_pointer()
        print(cupy.cuda.runtime.pointerGetAttributes(address).type)
    """
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_UNIFIED_MEMORY": "1"}
    Machine().assert_as_on_stock(source, **settings)
