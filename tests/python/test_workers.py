import subprocess
import sys
import textwrap

import pytest

from support import program, python

REPORT = """
def report():
    import millpond, rmm
    return millpond.stats("cpu").limit, type(rmm.mr.get_per_device_resource(0)).__name__
"""
EXPECTED = "(67108864, 'CallbackMemoryResource')"


def script(folder, body):
    pytest.importorskip("rmm")
    path = folder / "job.py"
    path.write_text(
        f"{REPORT}\nif __name__ == '__main__':\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    )
    return path


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_install_reaches_the_children_of_multiprocessing(tmp_path, method):
    body = f"""
        import multiprocessing, millpond
        millpond.install(limit="64MiB")
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            print(pool.apply(report))
    """
    assert EXPECTED in python(script(tmp_path, body)).stdout


def test_the_dask_plugin_reaches_present_and_future_workers(tmp_path):
    pytest.importorskip("distributed")
    body = """
        import distributed, millpond
        options = {"host": "127.0.0.1", "dashboard_address": None}
        cluster = distributed.LocalCluster(n_workers=1, **options)
        with cluster, cluster.get_client() as client:
            client.register_plugin(millpond.dask.Plugin(limit="64MiB"))
            cluster.scale(2)
            client.wait_for_workers(2)
            print(client.run(report))
    """
    assert python(script(tmp_path, body)).stdout.count(EXPECTED) == 2


def test_the_ray_hook_reaches_workers(tmp_path):
    pytest.importorskip("ray")
    # Ray listens on every interface and looks for cloud services, so it gets a network of its own.
    isolated = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"]).returncode != 0:
        pytest.skip("needs a network namespace")
    body = """
        import fcntl, os, socket, struct
        fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # Loopback up.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import millpond, ray
        hook = {"worker_process_setup_hook": millpond.ray.setup_hook(limit="64MiB")}
        small = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 10**8}
        ray.init("local", runtime_env=hook, **small)
        print(ray.get(ray.remote(report).remote()))
        ray.shutdown()
    """
    job = [*isolated, sys.executable, script(tmp_path, body)]
    assert EXPECTED in subprocess.check_output(job, text=True, timeout=200)


def test_a_bad_limit_is_refused_before_any_worker_gets_it():
    import millpond

    with pytest.raises(ValueError, match="lots"):
        millpond.ray.setup_hook(limit="lots")


def test_the_ipython_extension_installs():
    pytest.importorskip("IPython")
    program("""
        from IPython.core.interactiveshell import InteractiveShell
        InteractiveShell.instance().run_cell("%load_ext millpond").raise_error()
        import millpond.startup.installation
        assert "torch" in millpond.startup.installation._requested
    """)
