"""A wrong guess about what is cold is slow, and never wrong."""

import re
from pathlib import Path

import pytest

from support import command

PROGRAM = Path(__file__).parent / "programs/too_large.py"
CASES = [
    pytest.param(case, marks=[pytest.mark.exclusive] if "full_card" in case else [])
    for case in re.findall(r"@(?:case|as_with_room.*)\ndef (\w+)", PROGRAM.read_text())
]


@pytest.mark.parametrize("case", CASES)
def test_on_a_small_card(case):
    command("run", "--spill", "8GiB", PROGRAM, case)
