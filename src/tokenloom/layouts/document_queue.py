"""The order in which document lanes take documents: file after file, and in each file document after document."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Ints, expand, interval_at
from tokenloom.corpus.view import View
from tokenloom.errors import ConfigError
from tokenloom.order import Keys, permute, subkeys

_NAMES_READ_AT_ONCE = 1 << 16


class Waiting(NamedTuple):
    """The next documents of a queue, without those that are too short to give a pair."""

    starts: Ints
    pairs: Ints
    places: Ints
    """Where each stands in its file's order."""
    file_ends: list[int]
    """How many of them belong to the first file, to the first two, and so on."""
    cut: bool
    """Whether the last file has more documents than these."""


class Queue:
    """One epoch's order. `files` holds each file's first document and then their number; no `key` keeps the order."""

    def __init__(self, view: View, files: Ints, key: Keys | None) -> None:
        self._view, self._files, self._key = view, files, key
        self.num_files = len(files) - 1

    def read(self, turn: int, place: int, count: int) -> Waiting:
        """Up to `count` documents, from a place in the file whose turn it is."""
        files = self._shuffled(np.arange(turn, min(turn + count, self.num_files)), self.num_files, 0)
        firsts = self._files[files]
        sizes = self._files[files + 1] - firsts
        ends = np.cumsum(sizes) - place
        ends = ends[: ends.searchsorted(count) + 1]
        owner, places = expand(np.diff(np.minimum(ends, count), prepend=0))
        places[: ends[0]] += place
        each = owner if len(ends) > 1 else owner[:1]
        documents = firsts[each] + self._shuffled(places, sizes[each], files[each] + 1)
        starts = self._view.offsets_at(documents)
        pairs = self._view.offsets_at(documents + 1) - starts - 1
        kept = np.flatnonzero(pairs > 0)
        return Waiting(starts[kept], pairs[kept], places[kept], kept.searchsorted(ends).tolist(), ends[-1] > count)

    def position_of(self, document: int) -> tuple[int, int]:
        """The turn of a document's file, and the document's place in that file's order."""
        file = interval_at(self._files, [document])
        first = self._files[file]
        place = self._shuffled(document - first, self._files[file + 1] - first, file + 1, inverse=True)
        return int(self._shuffled(file, self.num_files, 0, inverse=True)[0]), int(place[0])

    def _shuffled(self, places: Ints, size: Ints | int, order: Ints | int, *, inverse: bool = False) -> Ints:
        """Order 0 is that of the files, and order f + 1 that of the documents of file f."""
        if self._key is None or np.max(size) == 1:
            return places
        return permute(places, size, subkeys(self._key, order), inverse=inverse)


def file_edges(view: View) -> Ints:
    """The first document of each run that comes from one file, and then the number of documents."""
    edges = [np.zeros(1, np.int64)]
    for first in range(0, view.num_documents, _NAMES_READ_AT_ONCE):
        documents = np.arange(first, min(first + _NAMES_READ_AT_ONCE + 1, view.num_documents))
        names = view.table(documents)["file"]
        if names.null_count:
            raise ConfigError(
                "per_file=True needs each document's source file, which this corpus does not record. Make the corpus "
                "with prepare, or leave per_file out."
            )
        numbers = names.dictionary_encode().unify_dictionaries().combine_chunks().indices.to_numpy()
        edges.append(documents[1:][numbers[1:] != numbers[:-1]])
    return np.concatenate([*edges, [view.num_documents]])
