"""The span table: which tokens go where in some rows. Layouts write it; filling, provenance and counting read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Bools, Ints


class Spans(NamedTuple):
    """Runs of tokens, in order of row and then column. Cells that no span covers are padding.

    A span may cross documents. One of length 0 reads nothing, and only makes its row `column` wide.
    """

    source: Ints
    row: Ints
    column: Ints
    start: Ints
    """Where the first input lies among the source's documents, laid end to end."""
    length: Ints
    target: Ints
    """Where the first input's label or target lies, counted in the same way."""
    context: Ints
    """How many leading positions are not scored."""
    scored: Ints
    """How many positions after those are scored, as far as the source's loss mask allows."""
    opens: Bools
    """Whether the span starts a segment, in which positions count from 0."""

    @staticmethod
    def of(
        row: Ints,
        column: Any,
        start: Ints,
        length: Any,
        *,
        shift: bool,
        context: Any = 0,
        scored: Any = None,
        opens: Any = True,
    ) -> Spans:
        """Spans of source 0, by default scored to their end. A single value stands for every span's."""

        def spread(value: Any, dtype: type = np.int64) -> Any:
            return value.astype(dtype, copy=False) if np.ndim(value) else np.full(len(row), value, dtype)

        length, context = spread(length), spread(context)
        scored = length - context if scored is None else spread(scored)
        return Spans(spread(0), row, spread(column), start, length, start + shift, context, scored, spread(opens, bool))

    @staticmethod
    def join(tables: Sequence[Spans]) -> Spans:
        """The spans of one or more tables, put in order."""
        if len(tables) == 1:
            return tables[0]
        return Spans(*map(np.concatenate, zip(*tables, strict=True))).ordered()

    def take(self, index: Any) -> Spans:
        """The spans that a NumPy index picks."""
        return Spans(*(column[index] for column in self))

    def ordered(self) -> Spans:
        """The same spans, in order of row and then column."""
        return self.take(np.argsort(self.row * (self.column.max(initial=0) + 1) + self.column, kind="stable"))
