"""The plan protocol: an epoch is a sequence of units, and a plan gives the spans of any of them.

A unit is what is dealt to a rank: a row, a preference pair, or under a token budget a whole batch. A round is one batch
on every rank. The loader cuts units into rounds and steps, and fills them; it asks nothing else of a layout.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Ints, interval_at
from tokenloom.corpus.view import View
from tokenloom.documents import Contents
from tokenloom.errors import ConfigError
from tokenloom.spans import Spans

MAIN = "main"
"""The name of the one source of a layout that is no mixture."""

_UNITS_SCANNED_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Form:
    """How spans become a batch: its keys and its width."""

    shift: bool
    width: int | None = None
    """None makes each batch as wide as its widest row."""
    isolate: bool = False
    attention_mask: bool = False
    left: bool = False
    multiple_of: int = 1
    sides: int = 1
    """Rows that go together. Spans number them in turn; a batch holds all first sides and then all second ones."""


class Source(NamedTuple):
    """What a span's `source` stands for."""

    name: str
    view: View


class Deal(NamedTuple):
    """The spans of some units. Rows count from 0 through the units, in the order asked for."""

    spans: Spans
    sources: Sequence[Source]
    unit_rows: Ints | None = None
    """Where each unit's rows begin, if a unit is more than `Form.sides` rows."""


class Stretch(NamedTuple):
    """Consecutive units of an epoch. It can deal them for as long as it is held, even after a stream has moved on."""

    stop: int
    deal: Callable[[Ints], Deal]
    mark: Callable[[int], Any] = lambda unit: None
    """JSON-ready data that lets a plan which reads in order go on from a unit without starting over."""
    resets: Callable[[int], bool] = lambda unit: True
    """Whether a unit's row starts afresh, rather than continuing the same row of the round before."""


class Dealing(NamedTuple):
    """What the loader tells a layout that is a plan itself."""

    batch_size: int
    world_size: int
    seed: int
    shuffle: bool
    in_blocks: bool = False
    """Whether the shuffle keeps reads local."""


class Plan(ABC):
    """Every epoch of a layout, in order."""

    form: Form
    contents: Contents
    sources: Sequence[Source]
    """The corpora that it reads. Streams are not among them."""
    even: bool = True
    """Whether all epochs have the same number of steps."""
    stateless: bool = False
    """Whether dealing changes nothing in it, so that another thread may plan ahead."""
    stream_tokens: int | None = None
    """For a plan that reads streams, how many tokens it is worth planning ahead."""

    @abstractmethod
    def round_units(self, epoch: int) -> int:
        """The units in one batch of every rank."""

    @abstractmethod
    def size(self, epoch: int) -> int:
        """The units in an epoch. Not asked of a plan that reads streams."""

    @abstractmethod
    def stretch(self, epoch: int, start: int, stop: int, mark: Any) -> Stretch:
        """Units `start` to `stop`, or as many as the epoch has. `mark` is None, or one from at or before `start`."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The loader's settings that the order depends on, beside the seed and `shuffle`. A state must match them."""

    def rest(self) -> None:  # noqa: B027 (only a plan that reads streams works between calls)
        """A loop was left: stop working ahead until the next stretch."""

    def dropped(self, epoch: int) -> dict[str, dict[str, int]]:
        """For each source, the tokens that no row of one pass holds, by reason."""
        return {}

    def consumed(self, epoch: int, units: int, mark: Any) -> dict[str, int]:
        """The rows that each source has given before a position."""
        return {MAIN: sum(map(self.size, range(epoch))) + units}

    def find(self, epoch: int, source: int, start: int, stop: int) -> Ints:
        """The units that read tokens `start` to `stop` of a source. Plans that can invert their order do better."""
        found = [np.empty(0, np.int64)]
        for first in range(0, self.size(epoch), _UNITS_SCANNED_AT_ONCE):
            stretch = self.stretch(epoch, first, first + _UNITS_SCANNED_AT_ONCE, None)
            spans, _, unit_rows = stretch.deal(np.arange(first, stretch.stop))
            overlap = np.minimum(spans.start + spans.length, stop) > np.maximum(spans.start, start)
            rows = spans.row[overlap & (spans.source == source)]
            found.append(first + (rows // self.form.sides if unit_rows is None else interval_at(unit_rows, rows)))
        return np.unique(np.concatenate(found))


class IndexedPlan(Plan):
    """A plan that works out any unit's spans directly."""

    @abstractmethod
    def deal(self, epoch: int, units: Ints) -> Deal:
        """The spans of units."""

    def resets(self, epoch: int, unit: int) -> bool:
        """See `Stretch.resets`."""
        return True

    def stretch(self, epoch: int, start: int, stop: int, mark: Any) -> Stretch:
        return Stretch(min(stop, self.size(epoch)), partial(self.deal, epoch), resets=partial(self.resets, epoch))


def refuse_two_sides(layout: str, contents: Contents, two_sided: bool) -> None:
    """Refuse pairs where a layout would cut or join them."""
    if contents.kind == "pairs" or two_sided:
        raise ConfigError(
            f"{layout} would cut or join pairs (chosen and rejected, or source and target). Use Padded, with "
            'overflow="error", "truncate" or "drop".'
        )
