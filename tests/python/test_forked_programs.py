"""A program that the tests run in a fork fails, prints and ends as it would in a new process."""

import pytest

from support import forked_program, program

pytest.importorskip("cuda")

OPENING = "import millpond; millpond.install(); import os, cuda\n"


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("print(__name__, sys.argv, os.getenv('GIVEN')); print(2, file=sys.stderr)", 0),
        ("class Late:\n    def __del__(self): print('destroyed')\nlate = Late()", 0),
        ("assert not hasattr(cuda, 'mark'); cuda.mark = 1; sys.exit(3)", 3),
        ("\n\nassert False, sys._getframe().f_lineno", 1),
        ("os.kill(os.getpid(), 9)", -9),
        ("import cuda.missing", 1),
    ],
)
def test_a_fork_behaves_as_a_new_process(source, status):
    def outcome(run):
        result = run(OPENING + source, status=status, GIVEN="1")
        return result.stdout, result.stderr.splitlines()[-1:]

    assert outcome(forked_program) == outcome(forked_program) == outcome(program)
