"""One side of a sequence of vectors: the columns that it is made of, and the fixed sentences around them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Ints, offsets_of, ranges
from tokenloom.errors import ConfigError
from tokenloom.floats import not_finite, stored_floats
from tokenloom.records.protocol import BadRecord
from tokenloom.records.sentence_lists import SCORES, TEXTS, VECTORS, Column, Sieve, read_column
from tokenloom.sources import RecordBatch

if TYPE_CHECKING:
    import pyarrow as pa

Affix = tuple[tuple[str, tuple[float, ...]], ...]
Run = tuple[Ints, Any]
"""How many items each row has, and those items."""


class Side(NamedTuple):
    """The settings of the source or the target. `texts` and `scores` are empty, or match `vectors` one for one."""

    name: str
    vectors: tuple[str, ...]
    texts: tuple[str, ...]
    scores: tuple[str, ...]
    prefix: Affix
    suffix: Affix

    def read(self, batch: RecordBatch, sieve: Sieve) -> SideColumns:
        """Its columns, with the rows sifted whose lists differ in length."""
        kinds = (self.vectors, VECTORS), (self.texts, TEXTS), (self.scores, SCORES)
        columns = SideColumns(*([read_column(batch, name, kind, sieve) for name in names] for names, kind in kinds))
        for others in (columns.texts, columns.scores):
            for vectors, other in zip(columns.vectors, others, strict=False):
                _require_same_lengths(vectors, other, sieve)
        return columns

    def framed_vectors(self, runs: list[Run], rows: int, dtype: str) -> list[Run]:
        """`runs` of vectors between the prefix and the suffix."""

        def fixed(affix: Affix) -> list[Run]:
            if not affix:
                return []
            vectors = stored_floats(np.array([vector for _, vector in affix]), dtype)
            return [(np.full(rows, len(affix)), np.tile(vectors, (rows, 1)))]

        return [*fixed(self.prefix), *runs, *fixed(self.suffix)]

    def text_lists(self, columns: list[Column], kept: Bools) -> pa.Array:
        """The sentences of each row that is kept."""
        import pyarrow as pa

        def fixed(affix: Affix) -> list[Run]:
            return [(kept * len(affix), pa.array([text for text, _ in affix] * int(kept.sum())))] if affix else []

        own = [(column.counts, column.items) for column in (column.only(kept) for column in columns)]
        runs = [*fixed(self.prefix), *own, *fixed(self.suffix)]
        texts = pa.concat_arrays([items.cast(pa.large_string()) for _, items in runs])
        firsts = offsets_of([len(items) for _, items in runs]).tolist()
        numbered = [
            (counts, np.arange(len(items)) + first) for (counts, items), first in zip(runs, firsts, strict=False)
        ]
        order, offsets = interleave(numbered, kept)
        return pa.LargeListArray.from_arrays(offsets, texts if len(runs) == 1 else texts.take(order))


class SideColumns(NamedTuple):
    """What a batch holds of one side."""

    vectors: list[Column]
    texts: list[Column]
    scores: list[Column]


def interleave(runs: list[Run], kept: Bools) -> tuple[Array, Ints]:
    """For each row that is kept, its items of one run after another: the values, and the offsets of those rows."""
    runs = [(counts[kept], items[np.repeat(kept, counts)] if counts[~kept].any() else items) for counts, items in runs]
    offsets = offsets_of(sum(counts for counts, _ in runs))
    first = runs[0][1]
    if len(runs) == 1:
        return first, offsets
    values, starts = np.empty((offsets[-1], *first.shape[1:]), first.dtype), offsets[:-1]
    for counts, items in runs:
        values[ranges(starts, counts)] = items
        starts = starts + counts
    return values, offsets


def as_affix(setting: str, given: Any, dtype: str) -> Affix:
    """Fixed sentences from a mapping of text to vector, or a list of such pairs."""
    try:
        pairs = list(given.items() if isinstance(given, Mapping) else () if given is None else given)
        if not pairs:
            return ()
        texts, vectors = [text for text, _ in pairs], np.array([_plain(vector) for _, vector in pairs], np.float64)
        usable = vectors.ndim == 2 and vectors.size > 0 and all(isinstance(text, str) for text in texts)
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise ConfigError(f"{setting} is not a set of sentences. Give {{text: vector}}, with vectors of one width.")
    if not_finite(stored_floats(vectors, dtype), dtype).any():
        raise ConfigError(f"{setting} holds a NaN, or a number that overflows {dtype}. Give other vectors.")
    return tuple(zip(texts, map(tuple, vectors.tolist()), strict=True))


def _plain(vector: Any) -> Sequence[float]:
    numbers: Sequence[float] = vector.tolist() if hasattr(vector, "tolist") else vector
    return numbers


def _require_same_lengths(vectors: Column, other: Column, sieve: Sieve) -> None:
    def fault(row: int) -> BadRecord:
        found = (
            f"{vectors.name!r} has {vectors.counts[row]:,} vectors and {other.name!r} has {other.counts[row]:,} items"
        )
        return BadRecord("length_mismatch", f"The column {found}. Give one of each for every sentence.")

    sieve.refuse(vectors.counts != other.counts, fault)
