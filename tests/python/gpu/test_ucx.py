"""Real UCX, from its wheel, between two processes on one card."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import command, python

PROGRAMS = Path(__file__).parent / "programs"


def test_tensors_go_by_stocks_transport_and_arrive_right_after_a_trim(tmp_path):
    ucx = Path(pytest.importorskip("libucx").__file__).parent
    endpoint = tmp_path / "endpoint.so"
    build = ["c++", "-shared", "-fPIC", "-o", endpoint, PROGRAMS / "ucx_endpoint.cpp"]
    subprocess.run([*build, f"-I{ucx}/include", f"-L{ucx}/lib", "-lucp"], check=True)
    job = PROGRAMS / "over_ucx.py", endpoint
    with ThreadPoolExecutor() as beside:
        runs = beside.submit(python, *job), beside.submit(command, "run", *job)
    outputs = [run.result().stdout for run in runs]
    print(*outputs)
    stock, ours = (json.loads(re.search(r"^\{.*", output, re.M)[0]) for output in outputs)
    assert "ERROR" not in outputs[1]
    assert ours == stock
    assert ours["wrong"] == []
    assert ours["opened_early_blocks"] and ours["reused_an_address"]
    assert all("cuda_ipc" in protocol for protocol in ours["protocols"])
