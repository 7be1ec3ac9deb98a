"""Running a program on the stock allocators and on millpond, on a GPU or on simulated ones."""

import textwrap

from . import program, simulation


class Machine:
    """A program sees `pooled`, which says whether millpond is installed, `MIB` and `pytest`."""

    def __init__(self, is_simulated=False):
        self._is_simulated = is_simulated
        self._prelude = "import pytest; MIB = 1 << 20\n"
        if is_simulated:
            self._prelude += "from support import simulated_gpus\n"

    def run(self, source, pooled=True, before="", may_fork=True, **environment):
        """`before` runs before `install()`. `forked_program` says what a fork changes."""
        install = "import millpond; millpond.install()" if pooled else ""
        parts = [self._prelude, f"pooled = {pooled}", before, install, source]
        whole = "\n".join(map(textwrap.dedent, parts))
        if self._is_simulated:
            return simulation.simulated(whole, may_fork, **environment)
        return program(whole, **environment)

    def assert_as_on_stock(self, source, **options):
        """The program passes both ways and prints the same, with no word from millpond."""
        stock = self.run(source, pooled=False, **options)
        ours = self.run(source, **options | {"may_fork": False})  # Its exit is checked too.
        assert ours.stdout == stock.stdout
        assert "millpond" not in ours.stderr
        assert "Exception ignored" not in ours.stderr
        return ours.stdout
