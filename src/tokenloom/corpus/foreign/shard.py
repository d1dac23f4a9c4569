"""What other tools' files have in common: bare ids, somewhere in a file."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints
from tokenloom.corpus.mapping import map_file
from tokenloom.corpus.shard import Shard
from tokenloom.errors import CorruptCorpus

if TYPE_CHECKING:
    import pyarrow as pa

SCAN_TOKENS = 1 << 22
CHECKED_AT_OPEN = 1 << 16
"""An index of up to this many entries is checked whole on opening, and a larger one when it is first needed."""

_HASHED_WHOLE = 1 << 18
_SAMPLES, _SAMPLE_BYTES = 8, 4096


class ForeignShard(Shard):
    """One file of ids, from byte `header` on. `companions` are the other files that say what they mean."""

    def __init__(
        self, path: Path, dtype: Any, eos_id: int | None, header: int = 0, companions: tuple[Path, ...] = ()
    ) -> None:
        self.path, self.dtype, self._eos_id = path, np.dtype(dtype), eos_id
        self._header, self._companions = header, companions
        self.num_tokens, spare = divmod(size_of(path) - header, self.dtype.itemsize)
        if spare or self.num_tokens < 0:
            raise damaged(path, f"its size is no whole number of {self.dtype.itemsize}-byte ids")

    @abstractmethod
    def read_offsets(self) -> Ints:
        """Where each document starts, and where the last ends."""

    @cached_property
    def num_documents(self) -> int:  # type: ignore[override]
        return len(self.offsets) - 1

    @cached_property
    def terminated(self) -> bool:  # type: ignore[override]
        ends = self.offsets[self.offsets > 0]
        return self._eos_id is not None and bool((np.asarray(self.values)[ends - 1] == self._eos_id).all())

    def load(self, column: str) -> Array:
        if column == "offsets":
            return self.read_offsets()
        data = map_file(self.path)[self._header :]
        if len(data) != self.num_tokens * self.dtype.itemsize:
            raise damaged(self.path, "its size has changed since it was opened")
        return data.view(self.dtype)

    def load_table(self) -> pa.Table:
        """A document's line is its number in the file."""
        import pyarrow as pa

        file = pa.DictionaryArray.from_arrays(np.zeros(self.num_documents, np.int32), [str(self.path)])
        return pa.table({"file": file, "line": np.arange(1, self.num_documents + 1)})

    def digest(self) -> str:
        """A digest of the sizes and of samples of the files, so that opening stays instant. Small files count whole."""
        hasher = xxhash.xxh3_128(self.dtype.name.encode())
        for path in (self.path, *self._companions):
            size = size_of(path)
            hasher.update(size.to_bytes(8, "little"))
            if size <= _HASHED_WHOLE:
                hasher.update(path.read_bytes())
                continue
            for sample in range(_SAMPLES):
                hasher.update(read_at(path, (size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1), _SAMPLE_BYTES))
        return hasher.hexdigest()


def size_of(path: Path) -> int:
    """The size of a file that must be there."""
    if not path.is_file():
        raise CorruptCorpus(f"{path} is missing. Copy it along with the other files of its name.")
    return path.stat().st_size


def read_at(path: Path, start: int, size: int) -> bytes:
    """Up to `size` bytes of a file."""
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        return file.read(size)


def damaged(path: Path, cause: str) -> CorruptCorpus:
    """The error for a file that contradicts itself or its companions."""
    return CorruptCorpus(f"{path} is cut or inconsistent: {cause}. Copy it again, or make it again.")
