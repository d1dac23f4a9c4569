"""datatrove: bare ids in a `.ds`, with their documents' ends, loss mask and width in files beside it."""

import re
from pathlib import Path

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.corpus.foreign.bare import BareShard
from tokenloom.corpus.foreign.shard import CHECKED_AT_OPEN, SCAN_TOKENS, damaged, read_at, size_of
from tokenloom.corpus.mapping import map_file
from tokenloom.errors import ConfigError

_METADATA = re.compile(rb".*\|([24])\s*$(?:\s*(\d{1,19})\s*$)?", re.MULTILINE)
"""The width of an id ends the first line, and the second is their number."""


class DatatroveShard(BareShard):
    """A `.ds` file. Without its index, the end token marks documents."""

    def __init__(self, path: Path, dtype: str | None, eos_id: int | None) -> None:
        self._index, self._loss, metadata = (Path(f"{path}.{name}") for name in ("index", "loss", "metadata"))
        self._indexed, self.masked = self._index.exists(), self._loss.exists()
        if self._indexed and size_of(self._index) % 8:
            raise damaged(self._index, "its size is no whole number of entries")
        listed = int(self._ends()[-1:].sum()) if self._indexed else None
        stated = _METADATA.match(read_at(metadata, 0, 1 << 16)) if metadata.exists() else None
        if stated:
            dtype = f"<u{int(stated[1])}"
        elif dtype is None and listed and size_of(path) in (2 * listed, 4 * listed):
            dtype = f"<u{size_of(path) // listed}"
        elif dtype is None and listed:
            raise damaged(path, f"it has {size_of(path):,} bytes, and its index lists {listed:,} ids")
        elif dtype is None and size_of(path) == 0:
            dtype = "uint16"  # A task without input leaves an empty file, which has no width to get wrong.
        elif dtype is None:
            raise ConfigError(f"Nothing says how wide the ids of {path} are. Copy {metadata.name} too, or give dtype=.")
        super().__init__(path, dtype, eos_id)
        self._companions = tuple(file for file in (self._index, self._loss) if file.exists())
        if listed not in (None, self.num_tokens):
            raise damaged(path, f"it has {self.num_tokens:,} ids, and its index lists {listed:,}")
        if not self._indexed and stated and stated[2] and int(stated[2]) != self.num_tokens:
            raise damaged(path, f"it has {self.num_tokens:,} ids, and {metadata.name} says {int(stated[2]):,}")
        if self.masked and size_of(self._loss) != self.num_tokens:
            raise damaged(self._loss, f"it has {size_of(self._loss):,} bytes for {self.num_tokens:,} ids")
        if self._indexed:
            self.num_documents = len(self._ends())
            if self.num_documents <= CHECKED_AT_OPEN:
                self.read_offsets()

    def read_offsets(self) -> Ints:
        if not self._indexed:
            return super().read_offsets()
        offsets = np.concatenate([[0], self._ends().view(np.int64)])
        if (offsets[1:] < offsets[:-1]).any():
            raise damaged(self._index, "its documents are out of order")
        return offsets

    def load(self, column: str) -> Array:
        if column != "scored":
            return super().load(column)
        mask, edges, before = map_file(self._loss), [np.empty(0, np.int64)], False
        for start in range(0, len(mask), SCAN_TOKENS):
            scored = mask[start : start + SCAN_TOKENS] != 0
            edges.append(np.flatnonzero(np.diff(scored, prepend=before)) + start)
            before = bool(scored[-1])
        return np.concatenate([*edges, np.full(int(before), len(mask))])

    def _ends(self) -> Array:
        return map_file(self._index).view("<u8")
