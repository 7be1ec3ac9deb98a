"""The ways to start: any command under `millpond run`, MILLPOND=on, and limits as percentages."""

import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import millpond
from millpond.cli.commands import resolve
from millpond.libraries import INSTALLABLE, MODULES
from support import PROJECT, command, program

IS_INSTALLED = (
    "import ctypes, sys; installation = sys.modules.get('millpond.startup.installation');"
    "print(bool(installation and installation._requested))"
)


def write(path, text, mode=0o755):
    path.write_text(text)
    path.chmod(mode)
    return path


def new_environment(folder):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    return folder / "bin/python", packages


@pytest.fixture
def python_with_the_package(tmp_path):
    """As an editable install has it: one file adds the path, and ours follows."""
    python, packages = new_environment(tmp_path / "environment")
    (packages / "_path.pth").write_text(str(Path(millpond.__file__).parents[1]))
    shutil.copy(PROJECT / "python/millpond.pth", packages)
    return python


def output_of(*arguments, **environment):
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("name", "content", "interpreter"),
    [
        ("job.py", "#!/bin/sh", [sys.executable]),
        ("job", "print(1)", [sys.executable]),
        ("job", "#!/usr/bin/env python3", [sys.executable]),
        ("job", "#!/usr/bin/python3 -u", [sys.executable]),
        ("job", "#!{here}/python3", ["{here}/python3"]),
        ("job", "#! /usr/bin/env bash", ["/usr/bin/env", "bash"]),
        ("job.sh", "echo", ["/bin/sh"]),
    ],
)
def test_a_file_gets_its_interpreter(tmp_path, name, content, interpreter):
    file = str(write(tmp_path / name, content.format(here=tmp_path) + "\n", 0o644))
    assert resolve([file, "-x"]) == [*(x.format(here=tmp_path) for x in interpreter), file, "-x"]


def test_what_python_ran_before_still_goes_to_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("sh", "env"):
        (tmp_path / folder).mkdir()
    (tmp_path / "env/__main__.py").touch()
    os.mkfifo(tmp_path / "pipe")
    for words in (["env"], ["pipe"], ["-u", "job.py"], ["-c", "pass"], ["-"], ["missing.py"]):
        assert resolve(words) == [sys.executable, *words]
    assert resolve(["--", "sh", "-c"]) == [shutil.which("sh"), "-c"]


def test_an_environments_commands_are_found_when_it_is_not_activated(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Path(resolve(["pytest"])[0]).name == "pytest"


def test_run_reaches_a_python_under_a_shell_script(tmp_path):
    job = write(tmp_path / "job.sh", '#!/bin/sh\n"$1" -c "$2"; echo "$3"; exit 7\n', 0o644)
    result = command("run", job, sys.executable, IS_INSTALLED, "$(true) a;b", status=7)
    assert result.stdout == "True\n$(true) a;b\n"


def test_run_reaches_a_python_whose_script_replaces_pythonpath(python_with_the_package):
    shell = ["sh", "-c", 'PYTHONPATH=. "$0" -c "$1"', python_with_the_package, IS_INSTALLED]
    assert command("run", *shell).stdout == "True\n"


def test_a_python_that_starts_both_ways_reports_once(python_with_the_package):
    result = command("run", "--report", python_with_the_package, "-c", "pass")
    assert result.stderr == "millpond: this process did not use the pool\n"


@pytest.mark.parametrize(
    ("words", "settings", "error"),
    [
        (["--limt", "2GiB"], "", "there is no option --limt"),
        (["--keep", "2GiB"], "", "--keep needs --lend"),
        ([], "lend=on", "lend takes no value"),
    ],
)
def test_a_slip_in_the_options_is_named(words, settings, error):
    assert error in command("run", *words, "-c", "pass", status=1, MILLPOND=settings).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGPIPE])
def test_a_signal_reaches_the_command_with_its_default_action(number):
    words = [sys.executable, "-m", "millpond", "run", "sh", "-c", "echo $$; read never"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait(60) == -number


def test_a_command_that_cannot_start_gets_a_shells_status(tmp_path):
    recording = tmp_path / "job.csv"
    result = command("run", "--record", recording, "no-such-command", status=127)
    assert result.stderr == "millpond run: there is no file or command named 'no-such-command'\n"
    assert not recording.exists()
    binary = write(tmp_path / "binary", "\x7fELF", 0o644)
    assert "Permission denied" in command("run", binary, status=126).stderr
    assert "would overwrite" in command("run", "--record", binary, "true", status=1).stderr


@pytest.mark.parametrize("package", [None, "from . import _native"], ids=["missing", "other ABI"])
def test_a_python_that_cannot_import_millpond_runs_without_it(tmp_path, package):
    python, packages = new_environment(tmp_path / "environment")
    (packages / "sitecustomize.py").write_text("print('its own')")
    if package:
        (packages / "millpond").mkdir()
        (packages / "millpond/__init__.py").write_text(package)
    home = str(Path(millpond.__file__).parents[1])
    launcher = f"import sys; sys.path.append({home!r}); import millpond.__main__"
    run = [sys.executable, "-c", launcher, "run"]
    direct = output_of(*run, python, "-c", IS_INSTALLED)
    assert direct.stdout.endswith("False\n")
    assert f"{python} runs without the pool" in direct.stderr
    nested = output_of(*run, "/bin/sh", "-c", '"$0" -c "$1"; true', python, IS_INSTALLED)
    assert (nested.stdout, nested.stderr) == (output_of(python, "-c", IS_INSTALLED).stdout, "")


@pytest.mark.parametrize("setting", ["on", "limit=1GiB, On"])
def test_the_variable_alone_turns_it_on(python_with_the_package, setting):
    result = output_of(python_with_the_package, "-I", "-c", IS_INSTALLED, MILLPOND=setting)
    assert (result.stdout, result.stderr) == ("True\n", "")


@pytest.mark.parametrize("setting", [None, "", "off", "limit=1GiB", "waits=on", "check"])
def test_otherwise_start_up_imports_nothing_of_ours(python_with_the_package, setting):
    environment = {} if setting is None else {"MILLPOND": setting}
    result = output_of(python_with_the_package, "-X", "importtime", "-c", "pass", **environment)
    assert "site" in result.stderr
    assert "millpond" not in result.stderr


CHILD = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)"
HAS_PACKAGE = "import sys; print('millpond' in sys.modules)"


def test_a_python_that_loads_no_native_code_does_not_import_the_package(python_with_the_package):
    python = python_with_the_package
    source = f"import decimal, importlib.util as u; u.find_spec('millpond'); {HAS_PACKAGE}"
    assert output_of(python, "-c", source, MILLPOND="on").stdout == "False\n"
    assert output_of(python, "-c", CHILD, source, MILLPOND="on,limit=1GiB").stdout == "False\n"
    assert command("run", "-c", CHILD, source).stdout == "False\n"


@pytest.mark.parametrize("module", ["millpond", "millpond.errors", "ctypes", "numpy.linalg"])
def test_a_child_starts_before_native_code(module):
    source = f"""if True:
        import sys, importlib.machinery, {module}
        assert sys.modules["millpond.startup.installation"]._requested
        assert isinstance({module}.__spec__.loader, importlib.machinery.SourceFileLoader)
        assert sys.modules["millpond"].stats("cpu").limit == 1 << 30
    """
    assert command("run", "--limit", "1GiB", "-c", CHILD, source).stderr == ""


def test_a_child_puts_a_library_on_the_pool_when_it_imports_that():
    pytest.importorskip("triton")
    source = "import sys, triton; print(sys.modules['millpond.interop.registry']._installed)"
    assert command("run", "-c", CHILD, source).stdout == "{'triton'}\n"


def test_a_waiting_python_knows_every_library():
    source = "import _millpond_start; print(*_millpond_start.STARTS_BEFORE)"
    assert set(program(source).stdout.split()) >= {MODULES[name] for name in INSTALLABLE}


def test_a_bad_setting_at_start_up_is_one_line(python_with_the_package):
    result = output_of(python_with_the_package, "-c", IS_INSTALLED, MILLPOND="on,limt=1")
    assert result.stdout == "False\n"
    assert result.stderr.startswith("millpond did not start: MILLPOND: unknown setting 'limt=1'")
    assert result.stderr.count("\n") == 1


QUARTER = """
    import millpond
    {}
    assert millpond.stats("cpu").limit == millpond._native.device_info(-1)[1] // 4
    assert not millpond._native.has_started_driver()
"""


@pytest.mark.parametrize(
    "call",
    [
        "millpond.install(limit='25%')",
        "millpond.set_limit('25%')",
        "millpond.stats('cpu'); millpond.set_limit('25 %')",
        "millpond.set_limit('25%', 'cpu')",
        "millpond.ray.setup_hook(limit='25%')()",
    ],
)
def test_a_limit_is_a_percentage_in_every_call(call):
    program(QUARTER.format(call))


def test_a_percentage_reaches_the_command_and_spawned_children():
    source = "\n".join(map(str.strip, QUARTER.format("").splitlines()))
    command("run", "--limit", "25%", "-c", source)
    program(f"""
        import millpond, multiprocessing
        millpond.install(limit="25%")
        child = multiprocessing.get_context("spawn").Process(target=exec, args=({source!r}, {{}}))
        child.start(); child.join()
        assert child.exitcode == 0
    """)


def test_a_percentage_is_of_each_devices_own_capacity(machine):
    source = """
        assert not millpond._native.has_started_driver()
        capacities = {device: millpond._native.device_info(device)[1] for device in (0, -1)}
        assert millpond.stats(0).limit == capacities[0] // 8
        assert millpond.stats("cpu").limit == capacities[-1] // 8
        with pytest.raises(millpond.OutOfMemoryError):
            millpond.empty(capacities[0] // 7, "uint8", 0)
        millpond.set_limit("25%", 0)
        millpond.empty(capacities[0] // 7, "uint8", 0)
    """
    machine.run(source, MILLPOND="limit=12.5%")


HAS_LIMIT = "import millpond; assert millpond.stats('cpu').limit == 1 << 30"


@pytest.mark.parametrize(
    "disturbance",
    [
        "import os; os.environ.clear(); import ctypes; assert 'MILLPOND' not in os.environ",
        "import sys, unittest.mock\nwith unittest.mock.patch.dict(sys.modules): import ctypes",
        """if True:
            import importlib, os, signal, sys, threading, time
            class Slow:
                def find_spec(name, *_):
                    if name == "millpond.arrays.array":
                        is_importing.set()
            def halt(frame, *_):
                if is_importing.is_set() and frame.f_code.co_filename.endswith("array.py"):
                    sys.settrace(None), time.sleep(0.3)
            is_importing = threading.Event()
            sys.meta_path.insert(0, Slow), threading.settrace(halt)
            threading.Thread(target=importlib.import_module, args=("ctypes",)).start()
            is_importing.wait(), time.sleep(0.1)
            if os.fork() == 0:
                signal.alarm(20), importlib.import_module("millpond"), os._exit(0)
            assert os.wait()[1] == 0
        """,
    ],
    ids=["a cleared environment", "a patch of sys.modules", "a fork in the middle"],
)
def test_a_childs_late_import_of_the_package_survives(disturbance):
    command("run", "--limit", "1GiB", "-c", CHILD, f"{disturbance}\n{HAS_LIMIT}")


def test_starting_hides_no_module_that_pytorch_leaves_to_the_program():
    pytest.importorskip("torch")
    source = "import sys, {}; print(*(name.partition('.')[0] for name in sys.modules))"
    ours, theirs = (
        set(program(source.format(module)).stdout.split())
        for module in ("millpond.startup.automatic", "torch")
    )
    assert ours - theirs == {"millpond"}
