"""A batch as people read it: each row's documents, cut into runs that are scored or not."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from tokenloom.facts import Facts
from tokenloom.loading.batch import Batch
from tokenloom.loading.fill import IGNORE
from tokenloom.tokenizing.protocol import Tokenizer


class Run(NamedTuple):
    """Neighbouring positions of one row and one document that are all "scored", "unscored" or "padding"."""

    kind: str
    column: int
    length: int
    span: Facts | None = None
    ids: tuple[int, ...] = ()
    """Empty for padding and for vectors."""
    tokenizer: Tokenizer | None = None

    @property
    def text(self) -> str:
        """The decoded ids; without a tokenizer that knows them, their numbers."""
        if not self.ids:
            return f"{self.length:,} position{'s' * (self.length != 1)}"
        if (tokenizer := self.tokenizer) is None:
            return " ".join(map(str, self.ids))
        parts = groupby(self.ids, lambda token: token < tokenizer.vocab_size)
        return "".join(tokenizer.decode(list(ids)) if known else "".join(f"<{n}>" for n in ids) for known, ids in parts)


def runs_of(batch: Batch) -> list[list[Run]]:
    """The runs of each row of a batch, as the loader made it with rows first."""
    if "vectors" in batch:
        ids, scored = None, np.array(batch["loss_mask"].tolist(), bool)
    else:
        ids, scored = (
            batch["input_ids"].tolist(),
            np.array(batch["targets" if "targets" in batch else "labels"].tolist()) != IGNORE,
        )
    tokenizers = {name: view.store.tokenizer for name, view in batch._origin.placement.sources}
    rows: list[list[Run]] = [[] for _ in scored]

    def pad_to(row: list[Run], column: int) -> None:
        end = row[-1].column + row[-1].length if row else 0
        if column > end:
            row.append(Run("padding", end, column - end))

    for span in batch.spans:
        row, flags = rows[span.row], scored[span.row, span.column : span.column + span.length]
        pad_to(row, span.column)
        for columns in np.split(np.arange(span.length) + span.column, np.flatnonzero(np.diff(flags)) + 1):
            first, last = int(columns[0]), int(columns[-1]) + 1
            kind = "scored" if scored[span.row, first] else "unscored"
            own = tuple(ids[span.row][first:last]) if ids else ()
            row.append(Run(kind, first, last - first, span, own, tokenizers[span.source]))
    for row in rows:
        pad_to(row, scored.shape[1])
    return rows


def place_of(span: Facts) -> str:
    """Where a span comes from, in one line."""
    place = f"document {span.document}, positions {span.start}-{span.start + span.length - 1}"
    return place if span.line is None else f"{place}, from {span.file}:{span.line}"
