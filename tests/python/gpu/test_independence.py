"""A stream that is busy or stalled is nobody else's business."""

import re
from pathlib import Path

import pytest

from support import command

PROGRAMS = Path(__file__).parent / "programs"
CASES = [
    (program, case)
    for program in ("independence.py", "bystanders.py")
    for case in re.findall(r"@case\ndef (\w+)", (PROGRAMS / program).read_text())
]


@pytest.mark.parametrize(("program", "case"), CASES)
def test_as_on_stock(program, case):
    command("run", PROGRAMS / program, case)
