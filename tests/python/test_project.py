"""The examples work as the docs say, and the layers stay apart."""

import graphlib
import re
import subprocess

import pytest

import millpond
from support import PROJECT, python

LAYERS = [
    "base",
    "policy",
    "placement",
    "device",
    "gpus",
    "order",
    "pages",
    "heap",
    "inspect",
    "pool",
    "pinned",
    "exchange",
    "share",
    "intercept",
    "neighbours",
    "abi",
]


def includes(folder):
    for file in sorted((PROJECT / folder).rglob("*.[ch]*")):
        for included in re.findall(r'#include "(\w+)/', file.read_text()):
            yield file, included


def test_each_layer_uses_only_those_above_it():
    assert sorted(folder.name for folder in (PROJECT / "src").iterdir()) == sorted(LAYERS)
    allowed = {"millpond"}
    for folder in ["include", "shims", "python/native", *(f"src/{layer}" for layer in LAYERS)]:
        allowed.add(folder.removeprefix("src/"))
        assert [found for found in includes(folder) if found[1] not in allowed] == []


def sort_by_includes(root):
    """A source file counts as its header, since the two are one unit."""
    units = graphlib.TopologicalSorter()
    for file in root.rglob("*.[ch]pp"):
        unit = str(file.relative_to(root).with_suffix(""))
        units.add(unit, *set(re.findall(r'#include "(.+)\.hpp"', file.read_text())) - {unit})
    return list(units.static_order())


@pytest.mark.parametrize("folder", ["src", "shims/torch", "python/native"])
def test_no_includes_form_a_cycle(folder):
    assert len(sort_by_includes(PROJECT / folder)) > 5


def test_a_cycle_inside_a_folder_is_noticed(tmp_path):
    (tmp_path / "heap").mkdir()
    (tmp_path / "heap/a.hpp").write_text('#include "heap/b.hpp"')
    (tmp_path / "heap/b.cpp").write_text('#include "heap/a.hpp"')
    with pytest.raises(graphlib.CycleError):
        sort_by_includes(tmp_path)


@pytest.mark.parametrize(
    ("language", "name", "output"),
    [
        ("cpp", "two_streams", r"held 256 MiB\n"),
        ("c", "over_the_limit", r"(?s)Tried to allocate 48.00 MiB.* example.*\nNow it fits.\n"),
    ],
)
def test_cmake_finds_the_installed_library(tmp_path, language, name, output):
    prefix = f"-DCMAKE_PREFIX_PATH={millpond.cmake_prefix()}"
    project = PROJECT / "examples" / language
    subprocess.run(["cmake", "-S", project, "-B", tmp_path, prefix], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    assert re.fullmatch(output, subprocess.check_output(tmp_path / name, text=True))


def test_the_c_headers_are_c():
    for header in (PROJECT / "include/millpond").glob("*.h"):
        flags = ["-std=c99", "-pedantic-errors", "-fsyntax-only", f"-I{PROJECT / 'include'}"]
        assert subprocess.run(["cc", *flags, "-xc", header]).returncode == 0


def test_the_demo_holds_little_more_than_is_live():
    """The bound is the pool's aim: 2% and 32 MiB above the live peak."""
    output = python(PROJECT / "examples/demo.py").stdout.replace(",", "")
    figures = re.findall(r"live (\d+) MiB held (\d+) MiB \(([0-9.]+) x\)", output)
    assert figures
    for live, held, ratio in (map(float, one) for one in figures):
        assert live <= held <= 1.02 * live + 32
        assert ratio == pytest.approx(held / live, abs=0.005)


def test_the_manual_shows_what_each_tuned_constant_earns():
    fields = (PROJECT / "src/policy/tuning.hpp").read_text().partition("struct Tuning {")[2]
    constants = set(re.findall(r"(?m)^  [\w:]+ (\w+) = ", fields))
    tables = (PROJECT / "docs/benchmarks.md").read_text().partition("<!-- rules -->")[2]
    assert constants
    assert constants == set(re.findall(r"`(\w+) = ", tables.partition("<!-- end -->")[0]))
