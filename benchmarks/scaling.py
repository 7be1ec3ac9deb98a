"""How the time of a call grows with blocks and streams, on any device."""

import ctypes
import statistics

from report import Report, spread

CASES = [(2000, 1), (20_000, 1), (200_000, 1), (2000, 1000)]


def step_times(library: str, device: int, largest: int) -> list[float]:
    """One round over the cases. `library` has scaling.cpp."""
    step_time = ctypes.CDLL(library).step_time
    step_time.restype = ctypes.c_double
    return [step_time(device, *case, largest) for case in CASES]


def add_table(report: Report, title: str, rounds: list[list[float]]) -> None:
    rows = []
    for index, (blocks, streams) in enumerate(CASES):
        ratios = [times[index] / times[0] for times in rounds]
        report.expect(statistics.median(ratios) <= 2, f"{blocks} blocks on {streams} stream(s)")
        rows.append(
            {
                "Live blocks": f"{blocks:,}",
                "Streams": f"{streams:,}",
                "Time": spread([times[index] for times in rounds], ",.0f"),
                "Against the first": spread(ratios, ".1f"),
            }
        )
    report.table(title, rows)
