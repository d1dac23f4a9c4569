"""Megatron: bare ids in a `.bin`, and a `.idx` that lists sequences and the documents that they make up."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tokenloom.arrays import Ints, offsets_of
from tokenloom.corpus.foreign.shard import CHECKED_AT_OPEN, ForeignShard, damaged, read_at, size_of
from tokenloom.corpus.mapping import map_file
from tokenloom.corpus.view import View
from tokenloom.errors import ConfigError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}


class MegatronShard(ForeignShard):
    """The pair of files around `index`."""

    def __init__(self, index: Path, eos_id: int | None) -> None:
        self._index, size = index, size_of(index)
        header = read_at(index, 0, _HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise damaged(index, "it does not begin with Megatron's header")
        _, version, code, self._sequences, edges = _HEADER.unpack(header)
        if version != 1 or code not in _TYPES:
            raise damaged(index, f"it has version {version} and type {code}, and only version 1 with integers is ids")
        expected = _HEADER.size + 12 * self._sequences + 8 * edges
        # A multimodal index has one more byte for each sequence.
        if size not in (expected, expected + self._sequences) or edges == 0:
            raise damaged(index, f"it has {size:,} bytes, and its header asks for {expected:,}")
        super().__init__(index.with_suffix(".bin"), _TYPES[code], eos_id, companions=(index,))
        self.num_documents = edges - 1
        lengths, pointers, firsts = self._columns()
        listed = int(pointers[-1]) // self.dtype.itemsize + int(lengths[-1]) if self._sequences else 0
        if listed != self.num_tokens:
            raise damaged(self.path, f"it has {self.num_tokens:,} ids, and its index lists {listed:,}")
        if (firsts[0], firsts[-1]) != (0, self._sequences):
            raise damaged(index, "its documents do not cover its sequences")
        if self._sequences + edges <= CHECKED_AT_OPEN:
            self.read_offsets()

    def read_offsets(self) -> Ints:
        lengths, pointers, firsts = self._columns()
        starts = offsets_of(lengths)
        if (lengths < 0).any() or (starts[:-1] * self.dtype.itemsize != pointers).any():
            raise damaged(self._index, "its sequences do not follow one another")
        if (firsts[1:] < firsts[:-1]).any():
            raise damaged(self._index, "its documents are out of order")
        return np.asarray(starts[firsts])

    def _columns(self) -> tuple[Any, Any, Any]:
        data, count = map_file(self._index)[_HEADER.size :], self._sequences
        firsts = data[12 * count : 12 * count + 8 * (self.num_documents + 1)]
        return data[: 4 * count].view("<i4"), data[4 * count : 12 * count].view("<i8"), firsts.view("<i8")


def write_index(file: BinaryIO, view: View, dtype: np.dtype[Any]) -> None:
    """The index of a view's documents, a sequence each."""
    count = view.num_documents
    code = next(code for code, name in _TYPES.items() if name == dtype.name)
    file.write(_HEADER.pack(_MAGIC, 1, code, count, count + 1))
    for first, offsets in view.offset_groups():
        if (lengths := np.diff(offsets)).max() >= 1 << 31:
            document = view.describe(first + int(lengths.argmax()))
            raise ConfigError(f"{document} is too long for Megatron's index. Open the source with its eos_id.")
        file.write(lengths.astype("<i4").data)
    for _, offsets in view.offset_groups():
        file.write((offsets[:-1] * dtype.itemsize).astype("<i8").data)
    for first, offsets in view.offset_groups():
        file.write(np.arange(first, first + len(offsets) - 1, dtype="<i8").data)
    file.write(count.to_bytes(8, "little"))
