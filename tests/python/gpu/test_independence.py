"""A stream that is busy or stalled is nobody else's business."""

import re
from pathlib import Path

import pytest

from support import command

PROGRAM = Path(__file__).parent / "programs/independence.py"


@pytest.mark.parametrize("case", re.findall(r"@case\ndef (\w+)", PROGRAM.read_text()))
def test_as_on_stock(case):
    command("run", PROGRAM, case)
