"""`millpond view`, in a real browser."""

import pickle
import shutil

import pytest

from millpond.cli import main
from support import MIB, PROJECT

RECORDING = (PROJECT / "tests/python/data/recording-1.csv").read_text()
PEAK_OF_BOTH = RECORDING.replace("117440512", "1024")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if shutil.which("chromium") is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def view(browser, tmp_path):
    page = browser.new_context(offline=True).new_page()
    requests = []
    page.on("request", lambda request: requests.append(request.url))

    def open_page(content, name="trace.csv"):
        (tmp_path / name).write_text(content)
        assert main(["view", str(tmp_path / name)]) == 0
        page.goto((tmp_path / f"{name}.html").as_uri())
        assert requests == [page.url]
        return page

    yield open_page
    page.context.close()


def rows(page, table):
    return [row.split("\t") for row in page.locator(f"#{table} tbody tr").all_inner_texts()]


def test_the_page_shows_who_held_what_at_the_peak(view):
    page = view(PEAK_OF_BOTH)
    assert "Peak live 128.00 MiB, peak held 160.00 MiB" in page.inner_text("#summary")
    assert rows(page, "libraries") == [
        ["cupy", "96.00 MiB", "96.00 MiB", "0 B"],
        ["torch", "32.00 MiB", "96.00 MiB", "32.00 MiB"],
    ]
    assert [[cell.strip() for cell in row] for row in rows(page, "holders")] == [
        ["96.00 MiB", "75.0%", "1", "cupy", "load (/job/data.py:12)"],
        ["32.00 MiB", "25.0%", "1", "torch", "step (/job/train.py:7)"],
    ]
    assert not page.get_by_text("nn.py:5").is_visible()
    page.get_by_text("step (/job").first.click()
    assert page.get_by_text("nn.py:5").is_visible()

    heights = page.eval_on_selector_all(".live, .held", "all => all.map(p => p.getBBox().height)")
    assert [160 * height / heights[-1] for height in heights] == pytest.approx([128, 96, 160], 0.01)


def test_names_stay_text(view):
    name = "</title></pre><img src=x><script>document.title='ran'</script>&amp;"
    page = view(PEAK_OF_BOTH.replace("cupy", name).replace("load", name), name="<u>.csv")
    assert page.locator("img, script, u").count() == 0
    assert page.title() == "<u>.csv, cuda:0"
    assert rows(page, "libraries")[0][0] == name
    assert page.locator("summary").first.inner_text() == f"{name} (/job/data.py:12)"


def test_a_long_trace_keeps_its_one_spike_in_a_small_page(view):
    calm = "".join(f"alloc,{n},{MIB},0\nfree,{n},,\n" for n in range(20000))
    page = view(f"op,id,bytes,stream\n{calm}alloc,s,{64 * MIB},0\nfree,s,,\n{calm}")
    assert rows(page, "holders")[0][:3] == ["64.00 MiB", "100.0%", "1"]
    heights = page.eval_on_selector_all(".live, .held", "all => all.map(p => p.getBBox().height)")
    assert heights[0] / heights[1] == pytest.approx(64 / 66, 0.01)
    assert len(page.content()) < 100_000


def test_an_empty_trace_has_a_page(view):
    assert "over 0 allocations" in view("op,id,bytes,stream\n").inner_text("#summary")


def test_a_bad_trace_or_output_loses_nothing(tmp_path, capsys):
    trace, output = tmp_path / "t.csv", tmp_path / "t.html"
    trace.write_text(RECORDING + "free,5,,,,0,1,,,\n")
    output.write_text("the last page")
    assert main(["view", str(trace), "-o", str(output)]) == 1
    assert main(["view", str(trace), "-o", str(trace)]) == 1
    errors = capsys.readouterr().err
    assert "t.csv, line 20: block 5 is freed" in errors
    assert "is the trace itself" in errors
    assert output.read_text() == "the last page"


def test_a_recording_exports_to_pytorchs_viewer(tmp_path, replay, capsys):
    viewer = pytest.importorskip("torch.cuda._memory_viz")
    (tmp_path / "r.csv").write_text(RECORDING)
    assert main(["view", str(tmp_path / "r.csv"), "--snapshot"]) == 0
    assert capsys.readouterr().out == f"{tmp_path}/r.csv.pickle\n"
    content = (tmp_path / "r.csv.pickle").read_bytes()
    snapshot = pickle.loads(content)
    assert "total_allocated: 144.0MiB" in viewer.segsum(snapshot)
    assert "96.0MiB" in viewer.trace(snapshot)
    frames = snapshot["device_traces"][0][1]["frames"]
    assert [frame["name"] for frame in frames] == ["cupy", "load", "<module>"]
    assert replay(content)["peak_live_bytes"] == 144 * MIB
