"""Reading traces: CSV with the columns op, id, bytes and stream, plain or compressed with xz."""

import csv
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_COLUMNS = ("op", "id", "bytes", "stream")

Row = tuple[int, bool, str, int, str]
"""The line, whether it allocates, the block's id, its size (0 in a free), and the stream."""


class TraceError(ValueError):
    def __init__(self, path: Path, line: int, fault: str) -> None:
        super().__init__(f"{path}, line {line}: {fault}")


def read(path: Path) -> Iterator[Row]:
    opener: Any = lzma.open if path.suffix.lower() == ".xz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(_with_commas(file), skipinitialspace=True, strict=True)
        rows = filter(any, ([cell.strip() for cell in row] for row in reader))
        try:
            header = [name.lower() for name in next(rows, [])]
            if any(header.count(name) != 1 for name in _COLUMNS):
                raise ValueError(f"the header must name {','.join(_COLUMNS)}, once each")
            op, name, size, stream = map(header.index, _COLUMNS)
            for row in rows:
                if len(row) != len(header):
                    raise ValueError(f"{len(row)} fields, where the header has {len(header)}")
                yield _parse(reader.line_num, row[op].lower(), row[name], row[size], row[stream])
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text") from None
        except (lzma.LZMAError, EOFError) as error:
            raise ValueError(f"{path} is not a whole xz file: {error}") from None
        except (ValueError, csv.Error) as error:
            raise TraceError(path, max(reader.line_num, 1), str(error)) from None


def _with_commas(lines: Iterator[str]) -> Iterator[str]:
    """Spreadsheets also save with semicolons or tabs, which the header then shows."""
    for line in lines:
        separator = max(",;\t", key=line.count)
        yield line.replace(separator, ",")
        if line.strip():
            yield from lines if separator == "," else (row.replace(separator, ",") for row in lines)


def _parse(line: int, op: str, name: str, size: str, stream: str) -> Row:
    if op not in ("alloc", "free"):
        raise ValueError(f"the op is alloc or free, not {op!r}")
    if not name:
        raise ValueError("the id is empty")
    if op == "free" and not size:
        size = "0"
    size = size.removesuffix(".0")
    if not size.isdecimal() or int(size) >= 2**63:
        raise ValueError(f"bytes is a whole number from 0 to 2**63 - 1, not {size!r}")
    if op == "alloc" and not stream:
        raise ValueError("the stream is empty")
    return line, op == "alloc", name, int(size), stream
