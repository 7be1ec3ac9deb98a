"""CSV as people save it: any separator, letter case and column order, and titles above."""

import csv
import itertools
import lzma
import operator
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence

from .events import TraceError, shown

Columns = tuple[str, ...]
ARCHIVE_FAULTS = (lzma.LZMAError, zlib.error, EOFError, OSError)

_MOST_TITLE_LINES = 100
_WHOLE = re.compile(r"(?:([0-9]{1,19})(?:[.,]0{1,2})?|([0-9]{1,3}(?:[, \xa0\u202f][0-9]{3}){1,6}))")
_SCIENTIFIC = re.compile(r"([0-9])[.,]([0-9]{1,30})[eE]\+?([0-9]{1,2})")


class Table:
    """The rows under the first line that names all the columns of one of `kinds`."""

    def __init__(self, lines: Iterable[str], kinds: Sequence[Columns]) -> None:
        self._lines = _up_to_padding(lines)
        self.titles: list[str] = []
        closest, closest_line = (0, kinds[0], set[str]()), 1
        for line in itertools.islice(self._lines, _MOST_TITLE_LINES):
            self._separator = max(",;\t", key=line.count)
            self._header = [
                cell.strip().strip('"').strip().lower() for cell in line.split(self._separator)
            ]
            for kind in kinds:
                found = {name for name in kind if self._header.count(name) == 1}
                if len(found) == len(kind):
                    self.kind = kind
                    return
                if (score := 2 * len(found) - len(kind)) > closest[0] or not closest[2]:
                    closest, closest_line = (score, kind, found), len(self.titles) + 1
            self.titles.append(line)
        _, kind, found = closest
        if len(found) < 2:
            headers = " or ".join(map(",".join, kinds[1:]))
            raise TraceError(1, f"no header: use `millpond run --record FILE`, or name {headers}")
        lacking = next(name for name in kind if name not in found)
        raise TraceError(closest_line, f"the header must name the column {lacking}, once")

    def rows(self, *optional: str) -> Iterator[tuple[int, list[str]]]:
        """Each row's line, and its cells: those of `kind`, then the optional ones that exist."""
        names = [*self.kind, *(name for name in optional if name in self._header)]
        columns = [self._header.index(name) for name in names]
        pick, needed, width = operator.itemgetter(*columns), max(columns) + 1, len(self._header)
        above = len(self.titles) + 1
        reader = csv.reader(self._lines, delimiter=self._separator, skipinitialspace=True)
        try:
            for row in reader:
                if len(row) < needed or (len(row) > width and "".join(row[width:]).strip()):
                    if "".join(row).strip():
                        fault = f"{len(row)} fields, where the header has {width}"
                        raise TraceError(above + reader.line_num, fault)
                elif any(cells := list(map(str.strip, pick(row)))):
                    yield above + reader.line_num, cells
        except csv.Error as error:
            raise TraceError(above + reader.line_num, str(error)) from None


def _up_to_padding(lines: Iterable[str]) -> Iterator[str]:
    """A recording that was never closed ends in zero bytes."""
    count, is_recording = 0, False
    try:
        for line in lines:
            if count == 0:
                is_recording = line.startswith("# millpond recording")
            elif is_recording and line[0] == "\0":
                return
            yield line
            count += 1
    except UnicodeDecodeError as error:
        line_number = count + 1 + error.object.count(b"\n", 0, error.start)
        raise TraceError(line_number, "it is not UTF-8 text; save it as that") from None
    except ARCHIVE_FAULTS as error:
        raise TraceError(count + 1, f"the archive is cut off or damaged: {error}") from None


def whole_number(line: int, column: str, text: str) -> int:
    """Also as a spreadsheet writes it: 4096.0, 4,096 or 4.096E+03."""
    if len(text) < 19 and text.isdecimal():
        return int(text)
    if match := _WHOLE.fullmatch(_without_exponent(text)):
        number = int(match[1] or re.sub(r"\D", "", match[2]))
        if number < 2**63:
            return number
    raise TraceError(line, f"{column} is a whole number from 0 to 2**63 - 1, not {shown(text)}")


def _without_exponent(text: str) -> str:
    """Only if every digit is there: 1.23E+09 has been rounded."""
    if match := _SCIENTIFIC.fullmatch(text):
        first, rest, places = match[1], match[2], int(match[3])
        if places <= len(rest) and not rest[places:].strip("0"):
            return first + rest[:places]
    return text
