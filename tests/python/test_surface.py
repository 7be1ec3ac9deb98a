"""What the manual shows stays. A new name is added to the pinned files; no line may change,
but for the size of a struct that begins with `struct_size`."""

import dataclasses
import inspect
import re
import subprocess

import pytest

import millpond
from support import PROJECT, command

PINNED = PROJECT / "tests/python/data"
REFERENCE = (PROJECT / "docs/c-reference.md").read_text()
HEADERS = [PROJECT / path for path in re.findall(r'--8<-- "(.*\.h)"', REFERENCE)]
INTERNAL = PROJECT / "include/millpond/internal.h"


def code_of(headers):
    return " ".join(re.sub(r"(?s)/\*.*?\*/", "", "".join(h.read_text() for h in headers)).split())


def functions_in(code):
    return re.findall(r"MILLPOND_API (?!__attribute__)([^;]*);", code)


C_TEXT = code_of(HEADERS)


def pinned(name):
    return set((PINNED / name).read_text().splitlines())


def c_layouts_and_constants(folder):
    facts = []
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", C_TEXT):
        facts.append((f"sizeof {name}", f"sizeof({name})"))
        for field in filter(None, map(str.strip, body.split(";"))):
            member = re.search(r"(\w+)(?:\)\(|\[|$)", field)[1]
            facts.append((f"{name} {{ {field} }} at", f"offsetof({name}, {member})"))
    constants = re.findall(r"#define (MILLPOND_\w+)(?<!_H) (?!#|__)|(MILLPOND_\w+) =", C_TEXT)
    facts += [(name, name) for name in map("".join, constants)]
    source = "#include <stdio.h>\n" + "".join(f'#include "{header}"\n' for header in HEADERS)
    prints = "".join(f'printf("{label} %ld\\n", (long)({value}));' for label, value in facts)
    compiler = ["cc", f"-I{PROJECT / 'include'}", "-xc", "-", "-o", folder / "facts"]
    subprocess.run(compiler, input=f"{source}int main() {{{prints}}}", text=True, check=True)
    return subprocess.check_output(folder / "facts", text=True).splitlines()


def c_abi(folder):
    aliases = re.findall(r"typedef [^;{]*;", C_TEXT)
    return [*functions_in(C_TEXT), *aliases, *c_layouts_and_constants(folder)]


def described(name, thing):
    """A line for the thing and each public member, with no annotations."""
    if inspect.isfunction(thing):
        parameters = inspect.signature(thing).parameters.values()
        return [f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"]
    if not inspect.isclass(thing):
        return [name]
    if issubclass(thing, Exception):
        return [f"{name} < {base.__name__}" for base in thing.__mro__[1:-3]]
    members = {key: value for key, value in inspect.getmembers(thing) if key[0] != "_"}
    if dataclasses.is_dataclass(thing):
        members.update({field.name: None for field in dataclasses.fields(thing)})
    lines = [line for key, value in members.items() for line in described(f"{name}.{key}", value)]
    return [name, *lines]


def python_names():
    lines = [line for name in millpond.__all__ for line in described(name, getattr(millpond, name))]
    for name in ("run", "compare", "doctor", "replay", "view", "ps", "top", "metrics", "trim"):
        flags = re.findall(r"(?<= )--?[a-z]+\b", command(name, "--help").stdout)
        lines += [f"millpond {name} {flag}" for flag in sorted(set(flags))]
    return lines


def test_the_c_abi_is_as_pinned(tmp_path):
    assert set(c_abi(tmp_path)) == pinned("c_abi.txt")


def test_the_library_exports_the_declared_functions_and_nothing_else():
    library = f"{millpond.cmake_prefix()}/lib/libmillpond.so"
    exported = subprocess.check_output(["nm", "-Dj", "--defined-only", library], text=True)
    declared = functions_in(code_of([*HEADERS, INTERNAL]))
    assert set(exported.split()) == {re.search(r"(\w+)\(", text)[1] for text in declared}


def test_the_manual_shows_every_header_but_the_internal_one_and_names_nothing_from_that():
    assert set(INTERNAL.parent.glob("*.h")) - set(HEADERS) == {INTERNAL}
    names = {re.search(r"(\w+)\(", text)[1] for text in functions_in(code_of([INTERNAL]))}
    for page in (PROJECT / "docs").rglob("*.md"):
        assert not names & set(re.findall(r"\w+", page.read_text())), page


def test_the_python_names_and_flags_are_as_pinned():
    assert set(python_names()) == pinned("python_names.txt")


@pytest.mark.parametrize(
    ("module", "needs", "name", "parameters"),
    [
        ("torch", "torch", "Wait", None),
        ("torch", "torch", "Copy", None),
        ("cuda_core", "cuda.core", "MemoryResource", ["device"]),
        ("memory_saver", "torch", "configure_subprocess", []),
        ("rmm", "rmm", "memory_resource", ["device"]),
        ("dask", "distributed", "Plugin", ["libraries", "limit", "lend", "keep", "patience"]),
        ("ray", "ray", "setup_hook", ["libraries", "limit", "lend", "keep", "patience"]),
    ],
)
def test_the_modules_for_other_libraries_keep_their_names(module, needs, name, parameters):
    pytest.importorskip(needs)
    thing = getattr(getattr(millpond, module), name)
    assert parameters is None or list(inspect.signature(thing).parameters) == parameters
