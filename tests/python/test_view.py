"""`millpond view`, in a real browser."""

import collections
import pickle
import random
import shutil

import pytest

from millpond.cli import main
from millpond.traces import history
from support import MIB, PROJECT

RECORDING = (PROJECT / "tests/python/data/recording-1.csv").read_text()
PEAK_OF_BOTH = RECORDING.replace("117440512", "1024")
WITH_ROLES = (PROJECT / "tests/python/data/recording-2.csv").read_text()
LEFT, COLUMNS = 85, 880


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
    requests, faults = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", faults.append)
    page.on("console", faults.append)

    def open_page(content, name="trace.csv", is_empty=False):
        (tmp_path / name).write_text(content)
        assert main(["view", str(tmp_path / name)]) == 0
        page.goto((tmp_path / f"{name}.html").as_uri())
        if not is_empty:
            page.wait_for_selector("#controls")
        assert requests == [page.url]
        return page

    yield open_page
    page.context.close()
    assert faults == []


def rows(page, table):
    return [row.split("\t") for row in page.locator(f"#{table} tbody tr").all_inner_texts()]


def point(page, share):
    """The place on the screen that is this far along the chart."""
    box = page.locator("#chart").bounding_box()
    return box["x"] + box["width"] * (LEFT + COLUMNS * share) / 1000, box["y"] + box["height"] / 2


def ticks(page):
    return [float(text.replace(",", "")) for text in page.locator(".tick").all_text_contents()]


def shown(page):
    """The chosen event of a trace without times, and the blocks of each size then."""
    event = int(page.inner_text("#when").split()[-1].replace(",", ""))
    return event, {row[4].strip(): int(row[2].replace(",", "")) for row in rows(page, "holders")}


def random_trace(length, sizes):
    """Its text, and what `shown` should give for each event."""
    chooser, live, lines, states = random.Random(7), [], ["op,id,bytes,stream"], []
    for number in range(length):
        if chooser.randrange(40) < len(live):
            lines.append(f"free,{live.pop(chooser.randrange(len(live)))[0]},,")
        else:
            live.append((number, chooser.choice(sizes)))
            lines.append(f"alloc,{number},{live[-1][1]},0")
        states.append(collections.Counter(f"{size:,} bytes each" for _, size in live))
    return "\n".join(lines), states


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
    assert page.locator("img, u, script:not([type=module])").count() == 0
    assert page.title() == "<u>.csv, cuda:0"
    assert rows(page, "libraries")[0][0] == name
    assert page.locator("summary").first.inner_text() == f"{name} (/job/data.py:12)"
    assert page.locator("#legend span").first.inner_text() == name


def test_a_modules_name_stays_text(view):
    name = "</template><img src=x>"
    page = view(WITH_ROLES.replace("Net.head", name))
    assert page.locator("img").count() == 0
    assert rows(page, "modules")[1][3] == name


def test_without_scripts_the_page_shows_the_same_peak(view, browser):
    page = view(WITH_ROLES)
    still = browser.new_context(java_script_enabled=False).new_page()
    still.goto(page.url)
    assert len(rows(still, "holders")) == 5
    assert rows(still, "holders") == rows(page, "holders")
    assert still.locator(".live").count() == 2
    assert not still.locator("#controls").is_visible()
    still.context.close()


def test_a_click_shows_who_held_what_then(view):
    page = view(RECORDING)
    page.mouse.click(*point(page, 0.05))
    assert page.inner_text("#totals") == "96.00 MiB live, 96.00 MiB held"
    assert [row[3:] for row in rows(page, "holders")] == [["cupy", "\nload (/job/data.py:12)"]]
    page.mouse.click(*point(page, 0.38))
    assert page.inner_text("#when") == "Who held what at 0.000003 s"
    assert page.inner_text("#totals") == "32.00 MiB live, 32.00 MiB held"
    page.click("#to-failure")
    assert "when a request failed" in page.inner_text("#when")
    assert [row[:3] for row in rows(page, "holders")] == [["96.00 MiB", "100.0%", "2"]]
    page.click("#to-peak")
    assert page.inner_text("#totals") == "144.00 MiB live, 160.00 MiB held"


def test_zooming_reaches_each_event(view):
    text, states = random_trace(5000, range(1000, 1020))
    page = view(text)
    everything = ticks(page)
    page.mouse.move(*point(page, 0.4))
    page.mouse.down()
    page.mouse.move(*point(page, 0.5))
    page.mouse.up()
    assert 2000 <= ticks(page)[0] < ticks(page)[-1] <= 2530
    for _ in range(4):
        before = page.locator(".live").get_attribute("d")
        page.mouse.wheel(0, -200)
        page.wait_for_selector(f'.live:not([d="{before}"])')
    events = []
    for share in (0.5, 0.532, 0.564):  # 505 events were in view, and now a 16th of them.
        page.mouse.click(*point(page, share))
        event, blocks = shown(page)
        assert blocks == states[event]
        events.append(event)
    assert events == [events[0], events[0] + 1, events[0] + 2]
    assert events[0] == pytest.approx(2272, abs=5)
    page.click("#whole")
    assert ticks(page) == everything


def test_the_keyboard_does_all_that_the_pointer_does(view):
    text, states = random_trace(5000, range(1000, 1020))
    page = view(text)
    everything, at_peak = ticks(page), shown(page)

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        event, blocks = shown(page)
        assert blocks == states[event]
        return event

    after(*["Tab"] * 5)
    assert page.evaluate("document.activeElement.role") == "slider"
    assert after("End", "Shift+ArrowLeft", "Shift+ArrowLeft") == 4997
    assert 5 < after("Home", *["ArrowRight"] * 3) < 25
    start = after("PageDown")
    assert 500 < start < 535
    assert after(*"+" * 8, "ArrowRight") == start + 1
    assert start - 20 < ticks(page)[0] < ticks(page)[-1] < start + 20
    assert after(*["ArrowRight"] * 25) == start + 26
    assert ticks(page)[-1] > start + 20
    assert f"at event {start + 26}" in page.get_attribute("#chart", "aria-valuetext")
    assert after("p", "-", "0") == at_peak[0]
    assert ticks(page) == everything


def test_a_trace_too_long_for_a_page_keeps_exact_moments(view, monkeypatch):
    monkeypatch.setattr(history, "MOST_NUMBERED", 2000)
    text, states = random_trace(20000, range(1000, 1020))
    page = view(text)
    assert "Of 20,000 moments the page has" in page.inner_text("body")
    assert 250 < int(page.get_attribute("#chart", "aria-valuemax")) < 1000
    peak, _ = shown(page)
    page.locator("#chart").press("Shift+ArrowLeft")
    assert shown(page) == (peak - 1, states[peak - 1])
    for tenth in range(10):
        page.mouse.click(*point(page, tenth / 10))
        event, blocks = shown(page)
        assert event == pytest.approx(2020 * tenth, abs=700)
        assert blocks == states[event]


def test_too_many_holders_are_merged_but_for_those_of_the_peak(view, monkeypatch):
    monkeypatch.setattr(history, "MOST_HOLDERS", 2)
    early = "".join(f"alloc,{n},{n},0\n" for n in range(5000, 5003))
    early += "".join(f"free,{n},,\n" for n in range(5000, 5003))
    page = view(f"op,id,bytes,stream\n{early}alloc,a,{MIB},0\nalloc,b,7,0")
    assert shown(page) == (7, {"1,048,576 bytes each": 1, "7 bytes each": 1})
    page.mouse.click(*point(page, 0.3))
    assert shown(page) == (2, {"4,096 to 8,191 bytes each": 3})


def test_the_peak_is_split_by_role_and_module(view):
    page = view(WITH_ROLES)
    assert (
        "parameters 20.00 MiB, gradients 8.00 MiB, optimiser state 16.00 MiB, the rest 64.00 MiB"
    ) in page.inner_text("#summary")
    assert rows(page, "roles") == [
        ["20.00 MiB", "17.9%", "parameters"],
        ["8.00 MiB", "7.1%", "gradients"],
        ["16.00 MiB", "14.3%", "optimiser state"],
        ["64.00 MiB", "57.1%", "the rest"],
    ]
    assert rows(page, "modules") == [
        ["16.00 MiB", "8.00 MiB", "16.00 MiB", "Net.layers.*"],
        ["4.00 MiB", "0 B", "0 B", "Net.head"],
    ]
    assert "forward (/job/net.py:9), in MmBackward0" in page.locator("summary").all_inner_texts()
    page.locator("#chart").press("End")
    assert [row[0] for row in rows(page, "roles")] == ["20.00 MiB", "0 B", "16.00 MiB", "0 B"]


def test_a_version_1_recording_has_no_split(view):
    page = view(RECORDING)
    assert page.locator("#roles, #modules").count() == 0
    assert "PyTorch" not in page.inner_text("body")


def test_roles_change_no_replay(replay):
    plain = [
        line
        for line in WITH_ROLES.splitlines()
        if not line.startswith(("parameter", "gradient", "optimizer"))
    ]
    assert replay(WITH_ROLES) == replay("\n".join(plain))
    assert replay(WITH_ROLES)["peak_live_bytes"] == 112 * MIB
    assert "line 24: the id is empty" in replay(WITH_ROLES + "gradient,,,,,0,1,,,\n")


def test_a_long_trace_keeps_its_one_spike_in_a_small_page(view):
    calm = "".join(f"alloc,{n},{MIB},0\nfree,{n},,\n" for n in range(20000))
    page = view(f"op,id,bytes,stream\n{calm}alloc,s,{64 * MIB},0\nfree,s,,\n{calm}")
    assert rows(page, "holders")[0][:3] == ["64.00 MiB", "100.0%", "1"]
    heights = page.eval_on_selector_all(".live, .held", "all => all.map(p => p.getBBox().height)")
    assert heights[0] / heights[1] == pytest.approx(64 / 66, 0.01)
    assert len(page.content()) < 100_000


def test_an_empty_trace_has_a_page(view):
    assert "over 0 allocations" in view("op,id,bytes,stream\n", is_empty=True).inner_text(
        "#summary"
    )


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
