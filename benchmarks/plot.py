"""Draw docs/memory.svg from replays of the GPU jobs, and the peers' peaks in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from report import PAGE

from millpond.traces.source import Trace
from millpond.traces.timeline import Timeline

TRACES = Path(__file__).parent / "traces"
PEERS = {"PyTorch": "#cc3311", "expandable": "#ee7733", "cudaMallocAsync": "#aa3377"}
GIB = 2**30
COLUMNS_PER_POINT = 6


def measured_jobs() -> list[dict[str, str]]:
    table = PAGE.read_text().partition("**Peak held / peak live**")[2].strip().partition("\n\n")[0]
    header, _, *rows = (re.findall(r"\| ([^|]*) (?=\|)", line) for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def draw(axes: Axes, job: dict[str, str]) -> None:
    with Trace(TRACES / f"{job['Job']}.csv.xz").events() as events:
        timeline = Timeline(events)
    columns = list(timeline.columns.values())
    starts = range(0, len(columns), COLUMNS_PER_POINT)
    groups = [columns[start : start + COLUMNS_PER_POINT] for start in starts]
    live = [max(sum(column.highest) for column in group) / GIB for group in groups]
    held = [max(column.highest_held for column in group) / GIB for group in groups]
    axes.fill_between(starts, live, step="mid", color="#bbd4ee", label="live")
    axes.step(starts, held, where="mid", color="#004488", label="millpond holds (replay)")
    for peer, colour in PEERS.items():
        peak = float(job[peer]) * float(job["Peak live, GiB"])
        axes.axhline(peak, color=colour, linestyle="--", linewidth=1, label=f"{peer}: peak")
    axes.set(title=job["Job"], xticks=[], xlim=(0, starts[-1]), ylim=(0, None))


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "millpond", "font.size": 9})
    figure, grid = plt.subplots(2, 3, figsize=(9.5, 4.8), layout="constrained")
    for axes, job in zip(grid.flat, measured_jobs(), strict=True):
        draw(axes, job)
    figure.supylabel("GiB")
    figure.supxlabel("allocations and frees, in order")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(PAGE.with_name("memory.svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
