"""`millpond metrics`, and the figures that it shares with `ps`."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import pytest

from millpond.cli import main
from support import MIB
from support.cards import answer
from support.peers import Peer, eventually

parser = pytest.importorskip("prometheus_client.parser")
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
ODD_NAME = 'a"b\\c\n} 1'


def get(url):
    with DIRECT.open(url, timeout=30) as page:
        return page.read().decode()


def samples(text, job):
    families = parser.text_string_to_metric_families(text)
    every = (sample for family in families for sample in family.samples)
    return [sample for sample in every if sample.labels["pid"] == str(job.process.pid)]


def figures(text, job, device="cpu"):
    own = (one for one in samples(text, job) if one.labels.get("device", device) == device)
    return {sample.name.removeprefix("millpond_"): sample.value for sample in own}


@pytest.fixture
def output(capsys):
    def run(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    return run


@contextlib.contextmanager
def host_job(**environment):
    with Peer(**environment) as job:
        job("from support.cards import *\nhold(3, millpond._native.HOST)")
        yield job


@contextlib.contextmanager
def serving(*options):
    words = [sys.executable, "-m", "millpond", "metrics", "--port", "0", *options]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()
    assert server.returncode == 0


def test_it_prints_each_pools_figures_as_ps_does(card, output):
    job = card.process("limit=256MiB", cards=("card", "other"))
    job("""
        os.environ["RANK"] = "7"
        hold(32, 0, "cupy"), use(128), hold(16, 1), fits(512), fits(512)
        with millpond.tag("cache"): hold(16)
        millpond.pause("cache"), millpond._native.allocate_pinned(0, 4 * MIB)
    """)
    text = output("metrics")
    rows = json.loads(output("ps", "--json"))
    (row,) = (r for r in rows if (r["pid"], r["device"]) == (job.process.pid, "cuda:0"))
    found = figures(text, job, "cuda:0")
    expected = {"live_bytes": 48 * MIB, "peak_live_bytes": 160 * MIB, "paused_bytes": 16 * MIB}
    expected |= {"spilled_bytes": 0, "failures_total": 2, "tag_live_bytes": 16 * MIB, "up": 1}
    assert found | expected == found
    for name in ("held_bytes", "peak_held_bytes", "peak_live_bytes", "pinned_bytes"):
        assert found[name] == row[name] >= 4 * MIB
    assert (row["rank"], row["failures"]) == (7, 2)
    other = figures(text, job, "cuda:1")
    assert (other["live_bytes"], other["pinned_bytes"], other["failures_total"]) == (16 * MIB, 0, 0)
    labels = {"pid": str(row["pid"]), "device": "cuda:0", "gpu": row["gpu"], "rank": "7"}
    by_library = [(s.labels, s.value) for s in samples(text, job) if "library" in s.labels]
    assert ({**labels, "library": "cupy"}, 32 * MIB) in by_library
    heading = output("ps").splitlines()[0]
    assert all(title in heading for title in ("RANK", "PEAK LIVE", "PINNED", "FAILURES"))


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({}, ""),
        ({"RANK": "0", "SLURM_PROCID": "4"}, "0"),
        ({"OMPI_COMM_WORLD_RANK": "2", "SLURM_PROCID": "4"}, "2"),
        ({"RANK": "first", "PMI_RANK": "-1", "SLURM_PROCID": "4"}, "4"),
    ],
)
def test_the_rank_is_the_innermost_launchers(output, variables, rank):
    with host_job(**variables) as job:
        assert {sample.labels["rank"] for sample in samples(output("metrics"), job)} == {rank}


def test_a_stopped_process_does_not_stall_a_scrape_and_keeps_its_rank():
    with serving() as url, host_job(RANK="1") as stopped, host_job(RANK="2") as running:
        assert url.startswith("http://127.0.0.1:")
        assert figures(get(url), stopped)["up"] == 1
        stopped.stop()
        start, text = time.monotonic(), get(url)
        assert time.monotonic() - start < 0.9  # A silent process that runs gets a second.
        ((name, labels, value, *_),) = samples(text, stopped)
        assert (name, labels["rank"], value) == ("millpond_up", "1", 0)
        assert figures(text, running)["live_bytes"] == 3 * MIB
        stopped.resume()
        eventually(lambda: figures(get(url), stopped).get("live_bytes") == 3 * MIB)
        stopped.kill()
        assert samples(get(url), stopped) == []


def test_a_wait_counts_while_it_lasts(output):
    with host_job() as job:
        job("""
            stream = millpond.new_stream("cpu")
            millpond.sleep(0.2, stream), stream.synchronize()
        """)
        assert figures(output("metrics"), job)["wait_seconds_total"] == 0  # The program's own.
        job.start("""
            array = millpond.empty(64 * MIB, "uint8", stream=stream)
            millpond.sleep(1, stream)
            del array
            timed(millpond.trim)[1]
        """)
        eventually(lambda: 0 < figures(output("metrics"), job)["wait_seconds_total"] < 0.8)
        seconds = answer(job)
        assert 0.8 < figures(output("metrics"), job)["wait_seconds_total"] <= seconds
        assert "WAITED" in output("ps")


def test_prometheus_scrapes_it(tmp_path):
    if shutil.which("prometheus") is None:
        pytest.skip("needs Prometheus")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"

    def query(expression):
        with contextlib.suppress(OSError):  # It is still starting.
            page = get(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}")
            return [(r["metric"], float(r["value"][1])) for r in json.loads(page)["data"]["result"]]

    with serving() as url, host_job(RANK="5") as job, host_job() as stopped:
        job("hold(2, millpond._native.HOST, name)", name=ODD_NAME)
        stopped.stop()
        lint = subprocess.run(["promtool", "check", "metrics"], input=get(url), text=True)
        assert lint.returncode == 0
        scrape = {"job_name": "m", "static_configs": [{"targets": [url.split("/")[2]]}]}
        config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        words = ["prometheus", f"--web.listen-address={address}", "--storage.tsdb.path=data"]
        with subprocess.Popen([*words, "--config.file=prometheus.yml"], cwd=tmp_path) as server:
            try:
                own = f'{{pid="{job.process.pid}"}}'
                total = f"sum by (rank) (millpond_live_bytes{own})"
                eventually(lambda: query(total) == [({"rank": "5"}, 5 * MIB)], 60)
                parts = query(f"millpond_library_live_bytes{own}")
                sizes = {labels["library"]: size for labels, size in parts}
                assert sizes == {"job": 3 * MIB, ODD_NAME: 2 * MIB}
                assert query(f'sum(millpond_up{{pid="{stopped.process.pid}"}})') == [({}, 0)]
            finally:
                server.kill()


def test_it_listens_only_where_it_is_told_to():
    with serving("--address", "127.0.0.2") as url:
        assert "millpond_live_bytes" in get(url)
        with pytest.raises(OSError, match="refused"):
            get(url.replace("127.0.0.2", "127.0.0.3"))


def test_it_says_what_is_wrong(capsys, monkeypatch):
    def error(*options):
        assert main(["metrics", *options]) == 1
        return capsys.readouterr().err

    assert "--port is from 0 to 65535" in error("--port", "70000")
    assert "--address needs --port" in error("--address", "127.0.0.1")
    assert "--address is empty" in error("--port", "0", "--address", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in error("--port", str(taken.getsockname()[1]))
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert "pip install prometheus-client" in error()
