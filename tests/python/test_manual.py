"""The manual's snippets. A page's Python runs as one program, and prints its `text` blocks."""

import importlib.util
import re
import shlex
import subprocess

import pytest

from millpond.cli import main
from support import PROJECT, program

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").rglob("*.md"))]
A_TENSOR = (
    "import millpond, torch; millpond.install(); x = tensor = torch.empty(8, device='cuda')\n"
)
# What a page's snippets take for granted.
GIVEN = {
    "exchange.md": A_TENSOR,
    "inspecting.md": "import millpond; train_one_step = lambda: millpond.empty(8)",
    "sharing.md": f"""{A_TENSOR}
import multiprocessing
from multiprocessing.reduction import ForkingPickler
queue, weights = multiprocessing.SimpleQueue(), x""",
    "streams.md": f"""{A_TENSOR}
from millpond.torch import Copy, Wait
prev_stream, next_stream, mask = millpond.new_stream(), millpond.new_stream(), x + 1""",
}
BETWEEN = {"streams.md": "x = mask + 1"}
C_GIVEN = """
    #include <stdio.h>
    #include <millpond/millpond.h>
    enum { cudaStreamCaptureModeGlobal };
    int cudaStreamBeginCapture(void*, int), cudaStreamEndCapture(void*, void**);
"""


def blocks(page, *languages):
    return re.findall(rf"(?ms)^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text())


def pages_with(*languages):
    chosen = [page for page in PAGES if blocks(page, *languages)]
    return pytest.mark.parametrize("page", chosen, ids=[page.name for page in chosen])


@pages_with("python")
def test_python_runs_and_prints_what_the_page_says(page, machine, tmp_path):
    if not all(map(importlib.util.find_spec, ["torch", "cupy"])):
        pytest.skip("needs PyTorch and CuPy")
    snippets = f"\n{BETWEEN.get(page.name, '')}\n".join(blocks(page, "python"))
    result = machine.run(f"{GIVEN.get(page.name, '')}\n{snippets}", pooled=False, cwd=tmp_path)
    if shown := "".join(blocks(page, "text")):
        assert result.stdout == shown


@pages_with("c")
def test_c_compiles(page):
    for snippet in blocks(page, "c"):
        body = re.sub(r"#include.*", "", snippet)
        source = f"{C_GIVEN} void snippet(int device, void* stream, void* graph) {{ {body} }}"
        compiler = ["cc", "-Werror", "-fsyntax-only", f"-I{PROJECT / 'include'}", "-xc", "-"]
        subprocess.run(compiler, input=source, text=True, check=True)


@pages_with("sh", "console")
def test_commands_have_the_options_and_settings_that_they_are_shown_with(page, capsys):
    for line in "".join(blocks(page, "sh", "console")).splitlines():
        if not re.match(r"(\$ )?(millpond [a-z]|MILLPOND=|make )", line):
            continue
        words = shlex.split(line.removeprefix("$ "), comments=True)
        if words[0].startswith("MILLPOND="):
            settings = words.pop(0).removeprefix("MILLPOND=")
            program("import millpond; millpond.install([])", MILLPOND=settings)
        if words[0] == "make":
            assert f"\n{words[1]}:" in (PROJECT / "Makefile").read_text()
        elif words[0] == "millpond":
            with pytest.raises(SystemExit, match="0"):
                main([words[1], "--help"])
            own = " ".join(words).partition(" torchrun ")[0]
            assert set(re.findall(r"--[a-z-]+", own)) <= set(capsys.readouterr().out.split())
