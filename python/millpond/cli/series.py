"""The rows of `ps` as Prometheus's series."""

import threading
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector as Base

from . import processes
from .processes import Row

_LABELS = ("pid", "device", "gpu", "rank")
_GAUGES = {
    "live_bytes": "What the program's arrays take.",
    "held_bytes": "What the pool holds on the device, live or idle.",
    "peak_live_bytes": "The most that was live.",
    "peak_held_bytes": "The most that was held.",
    "pinned_bytes": "The process's pinned host memory, counted with its first GPU.",
    "paused_bytes": "What is paused.",
    "spilled_bytes": "What is spilled to the host.",
    "outside_bytes": "What libraries hold outside the pool.",
    "lendable_bytes": "What the process could lend to a neighbour.",
    "awaited_bytes": "What a request is waiting for its neighbours to free.",
}
_COUNTERS = {
    "failures": "Requests that ran out of memory.",
    "wait_seconds": "How long threads have waited inside the pool, or are waiting.",
}
_PARTS = {
    "library": ("live_bytes", "The live bytes of each library."),
    "tag": ("live_bytes", "The live bytes of the largest tags."),
    "file": ("outside_bytes", "What the largest holders outside the pool hold, by their files."),
}


class Collector(Base):
    """Asks the processes anew for each scrape."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ranks: dict[int, int | None] = {}
        """As last heard, since a silent process's rank is the one that people want."""

    def collect(self) -> Iterator[Metric]:
        rows = [row for row in processes.rows() if row["millpond"]]
        with self._lock:
            heard = {row["pid"]: row["rank"] for row in rows if row["device"]}
            known = self._ranks | heard
            self._ranks = {row["pid"]: known.get(row["pid"]) for row in rows}
        rows = [{**row, "rank": known.get(row["pid"])} for row in rows]
        # Processes of other containers may all have the id 0, and a series may come only once.
        rows = list({tuple(_labels_of(row)): row for row in rows}.values())
        pools = [row for row in rows if row["device"]]

        yield _answering(rows, pools)
        for kind, figures in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in figures.items():
                family = kind(f"millpond_{name}", meaning, labels=_LABELS)
                for row in pools:
                    family.add_metric(_labels_of(row), row.get(name) or 0)
                yield family
        yield _totals(rows)
        for part, (name, meaning) in _PARTS.items():
            parts = GaugeMetricFamily(f"millpond_{part}_{name}", meaning, labels=(*_LABELS, part))
            for row in pools:
                for label, size in row.get(f"by_{part}", {}).items():
                    parts.add_metric([*_labels_of(row), label], size)
            yield parts


def _labels_of(row: Row, names: tuple[str, ...] = _LABELS) -> list[str]:
    return ["" if row[name] is None else str(row[name]) for name in names]


def _answering(rows: list[Row], pools: list[Row]) -> Metric:
    names = "pid", "rank"
    family = GaugeMetricFamily("millpond_up", "0 if the process does not answer.", labels=names)
    answered = {row["pid"] for row in pools}
    for pid, row in {row["pid"]: row for row in rows}.items():
        family.add_metric(_labels_of(row, names), pid in answered)
    return family


def _totals(rows: list[Row]) -> Metric:
    meaning = "All that the process has on the GPU, with its context, as NVML tells it."
    family = GaugeMetricFamily("millpond_total_bytes", meaning, labels=_LABELS)
    for row in rows:
        if "total_bytes" in row:
            family.add_metric(_labels_of(row), row["total_bytes"])
    return family
