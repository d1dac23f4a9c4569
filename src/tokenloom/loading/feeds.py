"""A feed is one source's rows without end: pass after pass of a corpus, or buffer after buffer of a stream."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.layouts.layout import RowTable


class Held(ABC):
    """The part of a feed that a stretch of the epoch needs. It never changes."""

    tables: Sequence[RowTable]

    @abstractmethod
    def locate(self, numbers: Ints) -> tuple[Any, Ints, Any]:
        """For each of the feed's rows: its table, its place in that table's order, and the number of that order."""

    def mark(self, number: int) -> Any:
        """JSON-ready data from which the feed finds a row again."""
        return None


class Feed(ABC):
    """One source of a layout."""

    size: int | None
    """The rows of one pass, once that is known."""

    @abstractmethod
    def hold(self, start: int, stop: int, mark: Any) -> Held:
        """Rows `start` to `stop`, or as many as there are."""

    def rest(self) -> None:  # noqa: B027 (only a stream works between calls)
        """A loop was left: stop working ahead until the next `hold`."""


class CorpusFeed(Feed, Held):
    """Every pass over a corpus has the same rows, in an order of its own."""

    size: int

    def __init__(self, table: RowTable) -> None:
        self.tables, self.size = [table], table.num_rows

    def hold(self, start: int, stop: int, mark: Any) -> Held:
        return self

    def locate(self, numbers: Ints) -> tuple[Any, Ints, Any]:
        passes, places = np.divmod(numbers, self.size)
        return 0, places, passes
