"""Who held what after each event of a trace, and a choice of those moments that fits a page."""

import collections
import dataclasses
import itertools
from array import array
from typing import NamedTuple

from .. import _native
from ..base.roles import family
from .events import Event

MOST_NUMBERED = 500_000
"""The moments and the changes between them that a page may have, together."""
MOST_HOLDERS = 10_000
_MOST_FAILURES = 10


class Holder(NamedTuple):
    """Blocks go together if they have one stack or, without stacks, one size."""

    library: str
    origin: str | int | range | None
    """The stack or the size. Where holders are too many, a range of sizes, or None for stacks."""
    role: str = ""
    module: str = ""


@dataclasses.dataclass
class Moments:
    """Columns of numbers. Each moment is exact, however many events lie between two of them."""

    positions: list[int] = dataclasses.field(default_factory=list)
    held: list[int] = dataclasses.field(default_factory=list)
    change_counts: list[int] = dataclasses.field(default_factory=list)
    """How many of the changes lead to each moment from the one before."""
    changed_holders: list[int] = dataclasses.field(default_factory=list)
    changed_bytes: list[int] = dataclasses.field(default_factory=list)
    changed_blocks: list[int] = dataclasses.field(default_factory=list)
    peak: int = 0
    failures: list[int] = dataclasses.field(default_factory=list)


class History:
    """It takes 29 bytes for each event."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, str | int, str, str], int] = {}
        self._live: dict[str, int] = {}
        self._holders, self._sizes, self._signs = array("I"), array("q"), array("b")
        self._positions, self._held = array("d"), array("d")
        self._peak = 0
        self._failures: list[int] = []

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, event: Event, position: int, held: int, is_peak: bool) -> None:
        if is_peak:
            self._peak = len(self)
        holder = size = sign = 0
        if event.op == "alloc":
            self._live[event.block] = len(self._holders)
            holder, size, sign = self._number_of(event), event.size, 1
        elif event.op == "free":
            allocation = self._live.pop(event.block)
            holder, size, sign = self._holders[allocation], -self._sizes[allocation], -1
        elif event.op == "oom":
            self._failures[_MOST_FAILURES - 1 :] = [len(self)]  # The first few, and the last.
        self._holders.append(holder)
        self._sizes.append(size)
        self._signs.append(sign)
        self._positions.append(position)
        self._held.append(held)

    def amend(self, allocation: Event) -> None:
        """A live block has got a role, which counts from its allocation on."""
        self._holders[self._live[allocation.block]] = self._number_of(allocation)

    def condensed(self) -> tuple[list[Holder], Moments]:
        """Every moment if they fit. Otherwise those that `_chosen` gives, as densely as fit."""
        holders, numbers = self._merged_holders()
        stretch = 1 if 2 * len(self) <= MOST_NUMBERED else 8 * len(self) // MOST_NUMBERED
        while (moments := self._moments(numbers, stretch)) is None:
            stretch *= 2
        return holders, moments

    def growing(self) -> list[tuple[Holder, int, float]]:
        """Each holder whose live bytes keep growing, those bytes, and their rise per position."""
        holders = [Holder(*key) for key in self._numbers]
        columns = (column.tobytes() for column in (self._holders, self._sizes, self._positions))
        return [(holders[n], size, rate) for n, size, rate in _native.find_growth(*columns)]

    def _number_of(self, block: Event) -> int:
        module = block.module and family(block.module)
        key = block.library, block.stack or block.size, block.role, module
        return self._numbers.setdefault(key, len(self._numbers))

    def _merged_holders(self) -> tuple[list[Holder], list[int]]:
        """The holders that remain, and the place among them of each that there was."""
        holders = [Holder(*key) for key in self._numbers]
        if len(holders) > MOST_HOLDERS:
            at_peak, largest = [0] * len(holders), [0] * len(holders)
            for index, (holder, size) in enumerate(zip(self._holders, self._sizes, strict=True)):
                at_peak[holder] += size if index <= self._peak else 0
                largest[holder] = max(largest[holder], size)
            ranked = sorted(range(len(holders)), key=lambda n: (-at_peak[n], -largest[n]))
            for number in ranked[MOST_HOLDERS:]:
                library, origin, role, _ = holders[number]
                bits = largest[number].bit_length()
                sizes = None if isinstance(origin, str) else range(2**bits // 2, 2**bits)
                holders[number] = Holder(library, sizes, role)
        places = {holder: place for place, holder in enumerate(dict.fromkeys(holders))}
        return list(places), [places[holder] for holder in holders]

    def _chosen(self, stretch: int) -> list[int]:
        """The highest and lowest moment of each stretch of events, and all around the peak."""
        count, near = len(self), MOST_NUMBERED // 16
        if stretch == 1:
            return list(range(count))
        chosen = {0, count - 1, self._held.index(max(self._held)), *self._failures}
        chosen.update(range(max(self._peak - near, 0), min(self._peak + near + 1, count)))
        for start in range(0, count, stretch):
            levels = list(itertools.accumulate(self._sizes[start : start + stretch]))
            chosen.update(start + levels.index(extreme(levels)) for extreme in (min, max))
        return sorted(chosen)

    def _moments(self, places: list[int], stretch: int) -> Moments | None:
        """None if they are too many, and a longer stretch would give fewer."""
        moments = Moments()
        events = zip(self._holders, self._sizes, self._signs, strict=True)
        for before, index in itertools.pairwise([-1, *self._chosen(stretch)]):
            changes: dict[int, list[int]] = collections.defaultdict(lambda: [0, 0])
            for holder, size, sign in itertools.islice(events, index - before):
                if sign:
                    change = changes[places[holder]]
                    change[0] += size
                    change[1] += sign
            so_far = len(moments.changed_holders)
            for holder, (size, blocks) in changes.items():
                if size or blocks:
                    moments.changed_holders.append(holder)
                    moments.changed_bytes.append(size)
                    moments.changed_blocks.append(blocks)
            moments.change_counts.append(len(moments.changed_holders) - so_far)
            if index == self._peak:
                moments.peak = len(moments.positions)
            if index in self._failures:
                moments.failures.append(len(moments.positions))
            moments.positions.append(int(self._positions[index]))
            moments.held.append(int(self._held[index]))
            numbered = len(moments.positions) + len(moments.changed_holders)
            if numbered > MOST_NUMBERED and stretch < len(self):
                return None
        return moments
