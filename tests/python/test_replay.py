import gzip
import lzma

import pytest

from millpond.cli import main
from millpond.traces import progress
from support import MIB, PROJECT

TRACES = sorted((PROJECT / "benchmarks/traces").glob("*.csv.xz"))
OPS = ("alloc", "free")
CLEAN = "op,id,bytes,stream\nalloc,1,40000000,0\nalloc,2,100,7\nfree,1,40000000,0\nalloc,1,5,7\n"


def peak_live(text):
    sizes, live, peak = {}, 0, 0
    for op, name, size, _ in (line.split(",") for line in text.split()[1:]):
        live += sizes.setdefault(name, int(size)) if op == "alloc" else -sizes.pop(name)
        peak = max(peak, live)
    return peak


@pytest.mark.parametrize("trace", TRACES, ids=lambda path: path.name)
def test_recorded_jobs_hold_little_more_than_they_use(replay, trace):
    result = replay(trace.read_bytes(), name=trace.name)
    live = peak_live(lzma.decompress(trace.read_bytes()).decode())
    assert result["peak_live_bytes"] == live
    assert live <= result["peak_held_bytes"] <= 1.02 * live + 32 * MIB


def in_phases(*sizes):
    """Each phase allocates 1 GiB in blocks of its size, and frees it."""
    rows = [f"{op},{n},{s},0" for s in sizes for op in OPS for n in range(1024 * MIB // s)]
    return "\n".join(["op,id,bytes,stream", *rows])


@pytest.mark.parametrize("sizes", [(MIB // 2, 64 * MIB), (64 * MIB, MIB // 2)])
def test_memory_follows_a_job_between_small_and_large_blocks(replay, sizes):
    assert replay(in_phases(*sizes))["peak_held_bytes"] <= (1.02 * 1024 + 32) * MIB


def test_memory_comes_back_after_a_long_phase(replay):
    trace = in_phases(64 * MIB, *[MIB // 4] * 20, 64 * MIB)
    assert replay(trace)["peak_held_bytes"] <= (1.02 * 1024 + 32) * MIB


def test_a_job_that_keeps_changing_phase_stops_mapping(replay):
    short, long = (replay(in_phases(*[MIB // 2, 64 * MIB] * rounds)) for rounds in (6, 18))
    assert long["pages_mapped"] < 1.25 * short["pages_mapped"]


def test_pages_are_those_of_cuda(replay):
    expected = {"peak_live_bytes": 40000100, "peak_held_bytes": 50 * MIB, "pages_mapped": 4}
    assert replay(CLEAN) == expected


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " , ").upper(),
        "\n" + CLEAN.replace("\n", "\n\n") + ",,,\n",
        CLEAN.rstrip(),
        "Job 7, second run\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("40000000", '"40,000,000"'),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",", ";"),
        "\n" + CLEAN.replace(",", "\t"),
        CLEAN.replace("00,", "00.0,"),
        CLEAN.replace("40000000", "4.0000000E+07").replace(",5,", f",{5:.18e},"),
        CLEAN.replace("free,1,40000000,0", "free,1,,"),
        "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.split()),
        "\n".join(",".join(["x", *reversed(line.split(","))]) for line in CLEAN.split()),
    ],
)
def test_a_trace_may_be_saved_in_the_usual_ways(replay, saved):
    assert replay(saved) == replay(CLEAN)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ("free,9,1,0", "block 9 is freed while it is not live"),
        ("alloc,2,1,0", "block 2 is allocated while it is live"),
        ("alloc,3,-1,0", "not '-1'"),
        ("alloc,3,1.5,0", "not '1.5'"),
        ("alloc,3,1.23E+09,0", "not '1.23E+09'"),
        ("alloc,3,1.25E+01,0", "not '1.25E+01'"),
        (f"alloc,3,{2**64},0", "whole number"),
        (f"alloc,3,{2**62},0", "out of memory"),
        ("grow,3,1,0", "alloc or free"),
        ("alloc,3,1", "3 fields"),
        ("alloc,,1,0", "id is empty"),
    ],
)
def test_a_bad_row_is_named(replay, row, text):
    error = replay(f"{CLEAN}{row}\n")
    assert "trace.csv, line 6: " in error
    assert text in error


def test_a_bad_file_is_named(replay, capsys):
    assert "line 1: no header" in replay("")
    assert "line 2: the header must name the column bytes" in replay("\nop,id,stream\n")
    assert "line 1: the header must name the column upper" in replay("id,lower,size\n")
    assert "line 1: it is not UTF-8" in replay(CLEAN.encode("utf-16"))
    assert "line 6: it is not UTF-8" in replay(CLEAN.encode() + b"alloc,\xe9,1,0\n")
    assert main(["replay", "no-such-trace.csv"]) == 1
    assert "no-such-trace.csv" in capsys.readouterr().err


def test_a_limit_holds(replay):
    assert "line 2: out of memory" in replay(CLEAN, "--limit", "32MiB")
    assert replay(CLEAN, "--limit", "44MiB")["peak_held_bytes"] <= 44 * MIB


def test_too_many_streams_are_refused(replay):
    rows = "".join(f"alloc,{n},1,{n}\n" for n in range(5000))
    assert "4096 streams" in replay(f"op,id,bytes,stream\n{rows}")


@pytest.mark.parametrize(("suffix", "module"), [(".xz", lzma), (".gz", gzip)])
def test_a_cut_off_archive_is_named_with_the_row_it_reached(replay, suffix, module):
    rows = "".join(f"alloc,{n},{n},0\nfree,{n},,\n" for n in range(10, 20000))
    archive = module.compress((CLEAN + rows).encode())
    assert replay(archive, name=f"t{suffix}")["pages_mapped"] == 4
    for length in (5, len(archive) // 2, len(archive) - 1):
        error = replay(archive[:length], name=f"t{suffix}")
        assert "the archive is cut off" in error
        line = int(error.split(f"t{suffix}, line ")[1].split(":")[0])
        assert line == 1 if length == 5 else line > 1000


def test_long_work_shows_progress_on_standard_error(tmp_path, capsys, monkeypatch):
    (tmp_path / "t.csv").write_text(CLEAN)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert main(["replay", str(tmp_path / "t.csv"), "--limit", "1GiB"]) == 0
    output, errors = capsys.readouterr()
    assert errors == "t.csv: 0 lines (100%)\n"
    assert "It fits in 1.00 GiB" in output


@pytest.mark.parametrize("verb", ["replay", "view"])
def test_the_recordings_of_a_launchers_processes_are_pointed_out(tmp_path, capsys, verb):
    for name in ("job[1].csv", "job[1].123.csv", "job[1].old.csv", "job1.45.csv"):
        (tmp_path / name).write_text(CLEAN)
    assert main([verb, str(tmp_path / "job[1].csv")]) == 0
    assert capsys.readouterr().err.endswith(f" recorded {tmp_path / 'job[1].123.csv'}\n")
    assert main([verb, str(tmp_path / "job[1].123.csv")]) == 0
    assert not capsys.readouterr().err
