"""Four processes that each need two thirds of a card in turn, with lending and without."""

import argparse
import contextlib
import ctypes
import statistics
import sys
import time

import apart
from report import Report, spread

import millpond
from millpond import _native

PROCESSES, ROUNDS = 4, 3


def use(size: int) -> float | None:
    """The milliseconds to get the memory, which is then left idle. None if it does not fit."""
    start = time.perf_counter()
    with contextlib.suppress(millpond.OutOfMemoryError):
        _native.free(_native.allocate(0, size, _native.LEGACY, "job"))
        return (time.perf_counter() - start) * 1e3
    return None


def leave_only(size: int) -> None:
    """Takes the rest from the driver, for as long as this process lives."""
    _native.enter_device(0)
    driver, free = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(ctypes.c_size_t()))
    rest = ctypes.c_size_t(max(free.value - size, 0))
    if driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_size_t()), rest) != 0:
        raise SystemExit(f"the card has only {free.value:,} bytes free")


def take_turns(settings: str, size: int) -> list[float | None]:
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(apart.start(settings)) for _ in range(PROCESSES)]
        for process in processes:
            process.submit(use, 1).result()  # Each has its context from now on.
        processes[0].submit(leave_only, size * 3 // 2).result()
        return [process.submit(use, size).result() for process in processes * ROUNDS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=8, help="what each process needs")
    size = parser.parse_args().gib << 30
    report = Report(_native.device_info(0)[0])
    without, (first, *loans) = take_turns("", size), take_turns("lend", size)
    times = [one for one in loans if one is not None]
    report.expect(None in without, "without lending, a process fails")
    report.expect(first is not None and times == loans, "with lending, none fails")
    report.expect(bool(times) and statistics.median(times) < 100, "a loan takes under 100 ms")
    row = {
        "Failed without lending": f"{without.count(None)} of {len(without)}",
        "With it": f"{[first, *loans].count(None)} of {len(without)}",
        "Borrowing and mapping, ms": spread(times, ".0f") if times else "",
    }
    report.table(f"Turns of {size >> 30} GiB", [row])
    return report.finish(None)


if __name__ == "__main__":
    sys.exit(main())
