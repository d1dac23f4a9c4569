"""Deals a queue of documents into lanes.

Which lane gets a document depends on all the documents before it, so an epoch is dealt in order, a page at a time.
A bounded number of checkpoints lets any page be dealt again.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Ints, ceil_div
from tokenloom.layouts.document_queue import Queue, Waiting
from tokenloom.layouts.plan_cache import build_table

PAGE_DOCUMENTS = 1 << 13
MOST_CHECKPOINTS = 256
_UNDEALT = -1


class Checkpoint(NamedTuple):
    """The queue and the lanes before a step. Columns count on through the epoch, `length` to a step."""

    step: int
    turn: int
    place: int
    opening: int
    """The step at which the lanes last started afresh."""
    begun: int
    """How many documents have been dealt."""
    filled: Ints
    """For each lane, the column at which its document ends."""
    stops: Ints
    """For each lane, the token at which its document's inputs end."""


class Page(NamedTuple):
    """The documents that begin in the steps between two checkpoints, in the order of dealing."""

    before: Checkpoint
    after: Checkpoint
    lanes: Ints
    columns: Ints
    starts: Ints
    pairs: Ints
    openings: list[int]
    """The steps at which further files begin."""


class Dealer:
    """One epoch. With a `cache_key` that says what decides it, a finished epoch's checkpoints are kept on disk."""

    def __init__(self, queue: Queue, lanes: int, length: int, keep_tail: bool, cache_key: Any) -> None:
        self._queue, self._lanes, self._length, self._keep_tail = queue, lanes, length, keep_tail
        self._cache_key = cache_key
        self._furthest = Checkpoint(0, 0, 0, 0, 0, np.zeros(lanes, np.int64), np.zeros(lanes, np.int64))
        self._checkpoints, self._spacing, self._pages_seen = [self._furthest], 1, 0
        self._recent: list[Page] = []
        self._surveyed = False

    def end(self) -> Checkpoint:
        """The checkpoint after the last step. Finding it deals whatever has not been dealt yet."""

        def survey(_: dict[str, int]) -> Iterator[tuple[Ints]]:
            for _page in self._pages_from(self._furthest):
                pass
            for checkpoint in [*self._checkpoints, self._furthest]:
                yield (np.hstack(checkpoint, dtype=np.int64),)

        if not self._surveyed:
            (table,), _ = build_table(survey, 1, self._cache_key)
            rows = table.reshape(-1, 5 + 2 * self._lanes)
            *self._checkpoints, self._furthest = (
                Checkpoint._make([*row[:5].tolist(), *row[5:].reshape(2, -1)]) for row in rows
            )
            self._surveyed = True
        return self._furthest

    def pages(self, first: int, stop: int) -> list[Page]:
        """One or more pages that hold steps `first` to `stop`, or as many as the epoch has."""
        known = [*self._checkpoints, *(page.before for page in self._recent)]
        origin = max((point for point in known if point.step <= first and not self._is_end(point)), key=_position)
        pages: list[Page] = []
        for page in self._pages_from(origin):
            pages = [page] if page.before.step <= first else [*pages, page]
            if page.after.step >= stop:
                break
        self._recent = pages
        return pages

    def page_of(self, document: int) -> Page:
        """The page in which a document's turn comes."""
        position = self._queue.position_of(document)
        origin = self._checkpoints[bisect_right(self._checkpoints, position, key=_position) - 1]
        return next(page for page in self._pages_from(origin) if _position(page.after) > position)

    def _is_end(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.turn == self._queue.num_files

    def _pages_from(self, checkpoint: Checkpoint) -> Iterator[Page]:
        recent = {_position(page.before): page for page in self._recent}
        while not self._is_end(checkpoint):
            page, count = recent.get(_position(checkpoint)), PAGE_DOCUMENTS + self._lanes
            while page is None:
                page = self._deal(checkpoint, self._queue.read(checkpoint.turn, checkpoint.place, count))
                count *= 4
            checkpoint = page.after
            if _position(checkpoint) > _position(self._furthest):
                self._note(checkpoint)
            yield page

    def _note(self, checkpoint: Checkpoint) -> None:
        self._furthest, self._pages_seen = checkpoint, self._pages_seen + 1
        if self._pages_seen % self._spacing == 0:
            self._checkpoints.append(checkpoint)
        if len(self._checkpoints) > MOST_CHECKPOINTS:
            self._checkpoints, self._spacing = self._checkpoints[::2], 2 * self._spacing

    def _deal(self, before: Checkpoint, waiting: Waiting) -> Page | None:
        """As many whole steps as the waiting documents decide, or None if they are too few for one."""
        lanes, width = self._lanes, self._lanes * self._length
        # A cell is column * lanes + lane, so that the loop below keeps one number for each document.
        ends, sizes = (before.filled * lanes + np.arange(lanes)).tolist(), (waiting.pairs * lanes).tolist()
        cells: list[int] = []
        openings: list[int] = []
        for file, limit in enumerate(waiting.file_ends, 1):
            whole, whole_ends, ends = _fill(ends, sizes, cells, limit, width)
            step = min(whole_ends) // width
            if waiting.cut and file == len(waiting.file_ends):
                cells, ends = cells[:whole], whole_ends
                break
            if self._keep_tail:
                step = ceil_div(max(ends) // lanes, self._length)
            else:
                cells[whole:] = [_UNDEALT] * (limit - whole)
            openings.append(step)
            ends = list(range(step * width, step * width + lanes))
        if not (cells or openings):
            return None
        taken = len(cells)
        in_file = taken > (waiting.file_ends[len(openings) - 1] if openings else 0)
        place = int(waiting.places[taken - 1]) + 1 if in_file else 0
        found = np.array(cells, np.int64)
        dealt = np.flatnonzero(found != _UNDEALT)
        column, lane = np.divmod(found[dealt], lanes)
        starts, pairs, stops = waiting.starts[dealt], waiting.pairs[dealt], before.stops.copy()
        stops[lane] = starts + pairs  # Of several values for one lane, NumPy keeps the last.
        turn, opening = before.turn + len(openings), openings[-1] if openings else before.opening
        after = Checkpoint(step, turn, place, opening, before.begun + len(dealt), np.array(ends) // lanes, stops)
        return Page(before, after, lane, column, starts, pairs, openings)


def _fill(
    ends: list[int], sizes: list[int], cells: list[int], limit: int, width: int
) -> tuple[int, list[int], list[int]]:
    """Fill step after step, lane after lane, until a lane needs document `limit`. Note each one's first cell.

    Returns the documents taken and the lanes' ends before the step that ran short, and the lanes' ends after it.
    """
    taken, note = len(cells), cells.append
    while True:
        # Steps in which every lane goes on with its document are passed over.
        edge = (min(ends) // width + 1) * width
        whole, whole_ends, ends = taken, ends, ends.copy()
        for lane, end in enumerate(whole_ends):
            while end < edge:
                if taken == limit:
                    return whole, whole_ends, ends
                note(end)
                ends[lane] = end = end + sizes[taken]
                taken += 1


def _position(checkpoint: Checkpoint) -> tuple[int, int]:
    return checkpoint.turn, checkpoint.place
