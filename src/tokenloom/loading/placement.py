"""Places spans in batches. The cells of all batches that are planned together are numbered as one flat run."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from tokenloom.arrays import Ints, ceil_div, expand, groups, offsets_of, sum_by
from tokenloom.documents import Contents
from tokenloom.layouts.plan import Deal, Form
from tokenloom.spans import Spans

_FILLER_WIDTH = 2  # The narrowest row from which a model can compute a loss.


class Placement:
    """Batches of `unit_counts` units each. A batch of none is a filler of `filler_rows` rows, all padding."""

    def __init__(self, deal: Deal, unit_counts: Ints, form: Form, contents: Contents, filler_rows: int) -> None:
        self.form, self.contents, self.sources = form, contents, deal.sources
        first_units = offsets_of(unit_counts)
        first_rows = first_units * form.sides if deal.unit_rows is None else deal.unit_rows[first_units]
        dealt = np.diff(first_rows)
        self.fillers = dealt == 0
        self.rows = np.where(self.fillers, filler_rows * form.sides, dealt)
        spans, row_batch = deal.spans, np.repeat(np.arange(len(dealt)), dealt)
        if form.sides > 1:
            batch = row_batch[spans.row]
            unit, side = np.divmod(spans.row - first_rows[batch], form.sides)
            spans = spans._replace(row=first_rows[batch] + side * (dealt[batch] // form.sides) + unit).ordered()
        self.widths = np.full(len(dealt), form.width or 0)
        if form.width is None:
            extents = row_extents(spans, len(row_batch))
            self.widths[self.fillers] = _FILLER_WIDTH
            np.maximum.at(self.widths, row_batch, extents)
            self.widths = ceil_div(self.widths, form.multiple_of) * form.multiple_of
            if form.left:
                spans = spans._replace(column=spans.column + (self.widths[row_batch] - extents)[spans.row])
        if not spans.length.all():
            spans = spans.take(spans.length > 0)
        self.batch = row_batch[spans.row]
        self.spans = spans._replace(row=spans.row - first_rows[self.batch])
        self.first_cells = offsets_of(self.rows * self.widths)
        self.cell = self.first_cells[self.batch] + self.spans.row * self.widths[self.batch] + spans.column

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def row_cells(self) -> Ints:
        """The first cell of each row, and then the number of cells."""
        batch, row = expand(self.rows)
        return np.append(self.first_cells[batch] + row * self.widths[batch], self.first_cells[-1])

    def gaps(self, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """The starts and lengths of what rising runs of cells leave free, cut at the ends of rows."""
        if lengths.sum() == self.first_cells[-1]:
            return starts[:0], starts[:0]
        # Each row's edge is an empty run, which ends the gap before it.
        edges = self.row_cells
        lows = np.sort(np.concatenate([edges, starts + lengths]), kind="stable")[:-1]
        highs = np.sort(np.concatenate([edges, starts]), kind="stable")[1:]
        free = highs > lows
        return lows[free], (highs - lows)[free]

    @cached_property
    def padding(self) -> tuple[Ints, Ints]:
        """The runs of cells that no span covers."""
        return self.gaps(self.cell, self.spans.length)

    @cached_property
    def segment_cells(self) -> Ints:
        """The first cell of each segment, and then the number of cells. A run of padding is a segment too."""
        if not (self.form.isolate or self.form.left):
            return self.row_cells
        starts = [self.cell[self.spans.opens], self.padding[0], self.first_cells[-1:]]
        return np.sort(np.concatenate(starts), kind="stable")

    @cached_property
    def num_targets(self) -> Ints:
        """The predictions that each batch scores."""
        return sum_by(self.batch, count_targets(Deal(self.spans, self.sources), self.form, self.contents), len(self))

    def spans_of(self, index: int) -> Spans:
        """The spans of one batch."""
        return self.spans.take(slice(*self.batch.searchsorted([index, index + 1])))


def row_extents(spans: Spans, rows: int) -> Ints:
    """How wide each row is without padding."""
    extents = np.zeros(rows, np.int64)
    np.maximum.at(extents, spans.row, spans.column + spans.length)
    return extents


def target_ranges(spans: Spans, form: Form, contents: Contents) -> tuple[Ints, Ints]:
    """The start and length of the tokens that each span has a model predict, before the loss mask."""
    if form.shift or contents.kind == "vectors":
        return spans.target + spans.context, spans.scored
    # The label of a row's first token stays in place, but nothing stands before it to predict it from.
    first = (spans.column == 0) & (spans.context == 0) & (spans.scored > 0)
    return spans.target + spans.context + first, spans.scored - first


def count_targets(deal: Deal, form: Form, contents: Contents) -> Ints:
    """The predictions that each span scores. No ids are read."""
    starts, counts = target_ranges(deal.spans, form, contents)
    if any(source.view.store.masked for source in deal.sources):
        counts = counts.copy()
        for source, index in groups(deal.spans.source):
            counts[index] = deal.sources[source].view.count_scored(starts[index], counts[index])
    return counts
