"""The one plan for all row layouts. A plain layout is a mixture of one source, so one shuffle serves both."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tokenloom.arrays import Ints, groups
from tokenloom.corpus.corpus import Corpus
from tokenloom.corpus.store import common_contents
from tokenloom.layouts.draws import ENDLESS, Draws, Turns
from tokenloom.layouts.layout import RowLayout, RowTable
from tokenloom.layouts.mix import Mix
from tokenloom.layouts.plan import MAIN, Deal, Dealing, Plan, Source, Stretch
from tokenloom.loading.feeds import CorpusFeed, Feed, Held
from tokenloom.loading.locality import block_shape
from tokenloom.loading.stream_feed import StreamFeed
from tokenloom.order import derive_key, permute, permute_in_blocks, subkeys
from tokenloom.spans import Spans


class Batcher(Plan):
    """A unit is one draw: it picks a source, and takes the next row in that source's own order."""

    def __init__(self, layout: RowLayout | Mix, dealing: Dealing) -> None:
        self._mix = layout if isinstance(layout, Mix) else None
        self._layouts = dict(layout.sources) if isinstance(layout, Mix) else {MAIN: layout}
        self._dealing = dealing
        # A weighted mixture draws on through its epochs. Other orders start each epoch with a new pass.
        self._endless = self._mix is not None and self._mix.order == "weighted"
        self._before = dict((self._mix and self._mix.start) or {})
        self._keys = np.concatenate([derive_key(dealing.seed, "rows", name) for name in self._layouts])
        self._shapes = np.array([block_shape(each) for each in self._layouts.values() if dealing.in_blocks])
        self._feeds_epoch, self._feeds, self._read_to = 0, self._open_feeds(0), 0
        self._ordered: tuple[list[int], Draws, int] | None = None
        self.form = next(iter(self._layouts.values()))._form
        self.contents = common_contents({name: layout._contents for name, layout in self._layouts.items()})
        self.sources = [Source(name, feed.tables[0].view) for name, feed in self._corpus_feeds().items()]
        buffers = [
            layout.corpus.buffer_tokens for layout in self._layouts.values() if not isinstance(layout.corpus, Corpus)
        ]
        self.stream_tokens = sum(buffers) // 4 + 1 if buffers else None
        self.stateless = not buffers

    def round_units(self, epoch: int) -> int:
        return self._dealing.batch_size * self._dealing.world_size

    def size(self, epoch: int) -> int:
        return self._order()[1]

    def settings(self) -> dict[str, Any]:
        return {}

    def dropped(self, epoch: int) -> dict[str, dict[str, int]]:
        return {name: dict(feed.tables[0].dropped) for name, feed in self._corpus_feeds().items()}

    def rest(self) -> None:
        for feed in self._feeds:
            feed.rest()

    def stretch(self, epoch: int, start: int, stop: int, mark: Any) -> Stretch:
        if self.stream_tokens is None:
            held = [feed.hold(start, stop, None) for feed in self._feeds]
            order, size = self._order()
            return Stretch(min(stop, size), partial(self._deal, held, order, *self._origin(epoch)))
        if not self._endless and epoch != self._feeds_epoch:
            self.rest()
            self._feeds_epoch, self._feeds, self._read_to = epoch, self._open_feeds(epoch), 0
        marks = mark[1] if mark and (self._endless or mark[0] == epoch) else [None] * len(self._feeds)
        draws: Draws | None = None
        # Reading may find a stream's end, which changes the draws after it.
        while draws is not self._order()[0]:
            draws, size = self._order()
            first_draw, before = self._origin(epoch)
            firsts, lasts = (draws.counts(np.minimum([start, stop], size) + first_draw) + before).tolist()
            wanted = zip(self._feeds, firsts, lasts, marks, strict=True)
            held = [feed.hold(first, last, own_mark) for feed, first, last, own_mark in wanted]
        order, self._read_to = self._order()[0], max(self._read_to, stop)

        def mark_of(unit: int) -> Any:
            numbers = order.counts(np.array([first_draw + unit]))[0] + before
            return [epoch, [part.mark(number) for part, number in zip(held, numbers.tolist(), strict=True)]]

        return Stretch(min(stop, size), partial(self._deal, held, order, first_draw, before), mark_of)

    def consumed(self, epoch: int, units: int, mark: Any) -> dict[str, int]:
        # Counts depend on which streams have ended by then.
        unread = epoch != self._feeds_epoch or units > self._read_to
        if self.stream_tokens is not None and not self._endless and units and unread:
            self.stretch(epoch, units, units, mark)
        first_draw, before = self._origin(epoch)
        if epoch and not self._endless:
            before += [epoch * feed.lap_rows() if isinstance(feed, StreamFeed) else 0 for feed in self._feeds]
        counts = self._order()[0].counts(np.array([first_draw + units]))[0] + before
        return self._before | dict(zip(self._layouts, counts.tolist(), strict=True))

    def find(self, epoch: int, source: int, start: int, stop: int) -> Ints:
        (draws, size), (first_draw, before) = self._order(), self._origin(epoch)
        table = list(self._corpus_feeds().values())[source].tables[0]
        first, last = draws.counts(np.array([first_draw, first_draw + size]))[:, source] + before[source]
        rows, count = table.rows_at(start, stop), max(table.num_rows, 1)
        passes = np.repeat(np.arange(first // count, last // count + 1), len(rows))
        places = self._shuffle(np.resize(rows, len(passes)), count, np.array([source]), passes, inverse=True)
        numbers = passes * count + places
        numbers = numbers[(numbers >= first) & (numbers < last)] - before[source]
        return np.sort(draws.find(source, numbers, first_draw, first_draw + size) - first_draw)

    def _deal(self, held: Sequence[Held], draws: Draws, first_draw: int, before: Ints, units: Ints) -> Deal:
        feeds, numbers = draws.locate(units + first_draw)
        numbers += before[feeds]
        tables: list[RowTable] = []
        sources: list[Source] = []
        names = list(self._layouts)
        chosen, rows, orders = np.empty_like(units), np.empty_like(units), np.empty_like(units)
        for feed, index in groups(feeds):
            table, rows[index], orders[index] = held[feed].locate(numbers[index])
            chosen[index] = table + len(tables)
            tables += held[feed].tables
            sources += [Source(names[feed], table.view) for table in held[feed].tables]
        sizes = np.array([table.num_rows for table in tables], np.int64)
        rows = self._shuffle(rows, sizes if len(sizes) == 1 else sizes[chosen], feeds, orders)
        parts, sides = [], self.form.sides
        for table, index in groups(chosen):
            spans = tables[table].spans(rows[index])
            if not isinstance(index, slice):
                row = index[spans.row] if sides == 1 else index[spans.row // sides] * sides + spans.row % sides
                spans = spans._replace(row=row)
            spans.source[:] = table
            parts.append(spans)
        return Deal(Spans.join(parts or [Spans.of(units, 0, units, 0, shift=False)]), sources)

    def _shuffle(self, places: Ints, sizes: Any, feeds: Ints, orders: Ints, *, inverse: bool = False) -> Ints:
        if not self._dealing.shuffle or len(places) == 0:
            return places
        keys = subkeys(self._keys[feeds], orders)
        if self._dealing.in_blocks:
            return permute_in_blocks(places, sizes, keys, self._shapes[feeds], inverse=inverse)
        return permute(places, sizes, keys, inverse=inverse)

    def _order(self) -> tuple[Draws, int]:
        """The draws and the length of an epoch, as far as the sources' sizes are known."""
        sizes = [ENDLESS if feed.size is None else feed.size for feed in self._feeds]
        if self._ordered is None or self._ordered[0] != sizes:
            self._ordered = (sizes, *(self._mix._draws(sizes) if self._mix else (Turns(sizes, ENDLESS), sizes[0])))
        return self._ordered[1:]

    def _origin(self, epoch: int) -> tuple[int, Ints]:
        """An epoch's first draw, and the rows that each feed gave before draw 0."""
        if self._endless:
            return epoch * self.size(epoch), np.array([self._before.get(name, 0) for name in self._layouts], np.int64)
        return 0, np.array([epoch * feed.size if isinstance(feed, CorpusFeed) else 0 for feed in self._feeds])

    def _open_feeds(self, lap: int) -> list[Feed]:
        return [
            CorpusFeed(layout._table)
            if isinstance(layout.corpus, Corpus)
            else StreamFeed(name, layout, layout.corpus, lap, self._endless or layout.corpus.repeat)
            for name, layout in self._layouts.items()
        ]

    def _corpus_feeds(self) -> dict[str, CorpusFeed]:
        named = zip(self._layouts, self._feeds, strict=True)
        return {name: feed for name, feed in named if isinstance(feed, CorpusFeed)}
