import json
import textwrap

import pytest

from support import command

EVERY_LIBRARY = ["cuda.core", "cupy", "jax", "numba", "rmm", "torch", "triton"]
REPORT = """
    import json, sys, millpond.startup.installation
    print(json.dumps([sorted(millpond.startup.installation._requested), __name__, sys.argv[1:]]))
"""


def script(folder, source, name="job.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"], ["--limit", "1GiB", "job.py"]])
def test_run_installs_and_passes_the_arguments_on_untouched(tmp_path, program):
    script(tmp_path, REPORT)
    arguments = ["--limit", "-h", "--", "$(true) a;b"]
    output = command("run", *program, *arguments, cwd=tmp_path).stdout
    assert json.loads(output) == [EVERY_LIBRARY, "__main__", arguments]


def test_run_reaches_children_and_returns_the_status(tmp_path):
    child = script(
        tmp_path,
        "import millpond; print(millpond.stats('cpu').limit)" + textwrap.dedent(REPORT),
        "child.py",
    )
    parent = script(
        tmp_path,
        f"import subprocess, sys; subprocess.run([sys.executable, {str(child)!r}]); sys.exit(3)",
    )
    limit, report = command("run", "--limit=2MiB", parent, status=3).stdout.splitlines()
    assert (int(limit), json.loads(report)[0]) == (2 << 20, EVERY_LIBRARY)


def test_run_keeps_the_users_own_sitecustomize(tmp_path):
    script(tmp_path, "import builtins; builtins.customised = True", "sitecustomize.py")
    job = script(tmp_path, "print(customised)")
    assert command("run", job, PYTHONPATH=str(tmp_path)).stdout == "True\n"


def test_run_can_be_switched_off(tmp_path):
    assert json.loads(command("run", script(tmp_path, REPORT), MILLPOND="off").stdout)[0] == []


@pytest.mark.parametrize(
    ("arguments", "setting", "text"),
    [
        ([], "", "name a script"),
        (["--limit", "much", "job.py"], "", "much"),
        (["--limit", "120%", "job.py"], "", "not a percentage"),
        (["--limit", "1GiB,off", "job.py"], "", "not a size"),
        (["--record", "job.sh", "3"], "", "would overwrite job.sh"),
        (["job.py"], "backing=paper", "backing is vmm or malloc"),
    ],
)
def test_run_refuses_before_it_starts_anything(arguments, setting, text):
    result = command("run", *arguments, status=1, MILLPOND=setting)
    assert text in result.stderr
    assert "Traceback" not in result.stderr


def test_doctor_succeeds_without_a_gpu():
    output = command("doctor", MILLPOND="driver=/no/such/libcuda.so").stdout
    assert "cuda: no GPU" in output
    assert "\ntorch: 2." in output


@pytest.mark.gpu
def test_doctor_names_the_gpu():
    output = command("doctor").stdout
    assert "cuda:0: NVIDIA" in output
    assert "launching and freeing work\n  mode: mapped pages" in output
    assert "jax: on the pool" in output or "jax: not found" in output
