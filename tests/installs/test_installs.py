"""Each way of installing, into a fresh environment outside the checkout. Needs a package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(autouse=True)
def _unoptimised_builds(monkeypatch):
    """They package the same files sooner. `make package` covers the optimised build."""
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")


def run(*command, cwd=None, **environment):
    environment = {**os.environ, **environment}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel_from_the_sdist(folder):
    """pip installs an sdist by building this same wheel."""
    run(sys.executable, "-m", "build", "--outdir", folder, PROJECT)
    (wheel,) = folder.glob("*.whl")
    return wheel


def last_commit(_folder):
    if not (PROJECT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{PROJECT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_the_sdist, last_commit])
def test_the_main_job_runs(source, tmp_path):
    programs = tmp_path / "environment/bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", source(tmp_path), "numpy")
    for folder in ("examples", "benchmarks/traces"):
        shutil.copytree(PROJECT / folder, tmp_path / folder)
    assert " held " in run(programs / "millpond", "run", "examples/demo.py", cwd=tmp_path)
    assert "millpond" in run(programs / "millpond", "doctor", cwd=tmp_path)
    # A Python starts millpond once it loads native code, as ctypes does.
    probe = "import ctypes, sys; print('millpond' in sys.modules)"
    has_started = [programs / "python", "-c", probe]
    assert run(*has_started, cwd=tmp_path, MILLPOND="on") == "True\n"
    assert run(*has_started, cwd=tmp_path, MILLPOND="limit=1GiB") == "False\n"

    (package,) = programs.parent.glob("lib/*/site-packages/millpond")
    for name in ("py.typed", "_native.pyi", "shims/torch/allocator.cpp", "include/millpond"):
        assert (package / name).exists()
    assert list(package.parent.glob("millpond-*.dist-info/licenses/LICENSE"))
