"""`dump=FOLDER`: the report of a failed request is on disk before the error is raised."""

import os
import re
import signal

import pytest

from millpond.cli import main
from support import command, program

FAIL = """
import contextlib, os, millpond
def fail(mib=100):
    with contextlib.suppress(millpond.OutOfMemoryError):
        millpond.empty(mib << 20, "uint8", device="cpu")
        raise SystemExit("it fitted")
"""


def test_a_rank_that_is_killed_at_once_has_left_its_report(tmp_path):
    source = f"{FAIL}os.chdir('/'), fail(), print(os.getpid(), flush=True), os.kill(os.getpid(), 9)"
    options = "--limit", "64MiB", "--dump", "new/folder"
    result = command("run", *options, "-c", source, status=-signal.SIGKILL, cwd=tmp_path, RANK="3")
    (file,) = (tmp_path / "new/folder").iterdir()
    pid = result.stdout.strip()
    assert re.fullmatch(rf"oom-\d{{8}}T\d{{6}}Z-.+-rank3-pid{pid}-1\.txt", file.name)
    assert file.read_text().startswith(f"Failure 1 of rank 3 (process {pid}) on ")
    assert re.search(r"(?s)Tried to allocate 100.00 MiB.*Try: raise the limit", file.read_text())


def test_the_first_and_the_latest_are_kept_of_each_process(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    source = f"{FAIL}[fail(100 + n) for n in range(30)]\nos.wait() if os.fork() else fail(500)"
    program(source, MILLPOND=f"limit=64MiB,dump={tmp_path}")
    sizes = [re.search(r"allocate (\d+)", file.read_text())[1] for file in tmp_path.glob("oom-*")]
    assert sorted(map(int, sizes)) == [100, *range(123, 130), 500]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_request_that_a_collection_saves_leaves_nothing(tmp_path):
    source = f"""{FAIL}
for _ in range(3):
    cycle = [millpond.empty(40 << 20, "uint8", device="cpu")]
    cycle.append(cycle)
    del cycle"""
    program(source, MILLPOND=f"limit=64MiB,dump={tmp_path}")
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_cannot_be_written_does_not_hide_the_error(tmp_path):
    (tmp_path / "file").touch()
    source = f"{FAIL}fail(), fail(), millpond.empty(1 << 30, device='cpu')"
    options = "--limit", "64MiB", "--dump", tmp_path / "file/below"
    errors = command("run", *options, "-c", source, status=1).stderr
    assert errors.count(f"cannot write the out-of-memory report to {tmp_path}/file/below") == 1
    assert "Not a directory" in errors
    assert "OutOfMemoryError: Tried to allocate" in errors


def test_pytorchs_error_is_written_once(machine, tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch
        held = torch.empty(MIB, device="cuda")
        pytest.raises(torch.OutOfMemoryError, torch.empty, 16 * MIB, device="cuda")
    """
    machine.run(source, MILLPOND=f"limit=64MiB,dump={tmp_path}")
    (file,) = tmp_path.iterdir()
    assert "4.00 MiB  torch" in file.read_text()


@pytest.mark.parametrize(
    ("folder", "cause"),
    [("a,b", "comma"), ("", "folder"), (__file__, "file"), ("/dev/null", "file")],
)
def test_run_refuses_what_cannot_be_a_folder(capsys, monkeypatch, folder, cause):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("it started"))
    assert main(["run", "--dump", folder, "-c", "pass"]) == 1
    assert cause in capsys.readouterr().err


def test_a_childs_relative_folder_is_where_the_child_started(tmp_path):
    (tmp_path / "run").mkdir()
    child = f"import os; os.chdir('run')\n{FAIL}fail()"
    source = f"""if True:
        import os, subprocess, sys
        subprocess.run([sys.executable, "-c", {child!r}], cwd={str(tmp_path)!r}, check=True)
    """
    command("run", "-c", source, MILLPOND="limit=64MiB,dump=dumps")
    assert len(list((tmp_path / "dumps").iterdir())) == 1


def test_a_relative_folder_in_a_deleted_one_is_a_bad_setting(tmp_path):
    source = f"""
        import os, pytest, millpond
        os.chdir({str(tmp_path)!r}), os.rmdir({str(tmp_path)!r})
        pytest.raises(ValueError, millpond.install).match("dump=dumps is in no folder")
    """
    program(source, MILLPOND="dump=dumps")
