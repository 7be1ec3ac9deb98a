"""Tables for the docs, and the targets that they miss."""

import re
import statistics
from collections.abc import Iterable
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"


def spread(values: list[float], style: str) -> str:
    """The median, then the least and the most."""
    if len(values) == 1:
        return f"{values[0]:{style}}"
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


class Report:
    def __init__(self, machine: str) -> None:
        self.text = f"Measured on: {machine}.\n"
        self.misses: list[str] = []

    def expect(self, holds: bool, target: str) -> None:
        if not holds:
            self.misses.append(target)

    def table(self, title: str, rows: list[dict[str, str]]) -> None:
        def line(cells: Iterable[str]) -> str:
            return f"| {' | '.join(cells)} |\n"

        if not rows:
            return
        columns = list(dict.fromkeys(column for row in rows for column in row))
        self.text += f"\n**{title}**\n\n{line(columns)}{line('---' for _ in columns)}"
        self.text += "".join(line(row.get(column, "") for column in columns) for row in rows)

    def finish(self, section: str | None) -> int:
        """Print it, put it in that section of the page, and give the exit status."""
        print(self.text, *(f"MISSED: {miss}" for miss in self.misses), sep="\n")
        if section is not None:
            between = re.compile(rf"(?s)(?<=<!-- {section} -->\n).*?(?=<!-- end -->)")
            PAGE.write_text(between.sub(lambda _: self.text, PAGE.read_text(), count=1))
        return int(bool(self.misses))
