"""A shard: one run of documents, whose columns are opened when first used."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import deque
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.corpus.folder import Folder
from tokenloom.corpus.manifest import NPY_HEADER_BYTES, ShardEntry
from tokenloom.corpus.writing import columns_of, is_terminated
from tokenloom.documents import Contents, Documents
from tokenloom.errors import CorruptCorpus

if TYPE_CHECKING:
    import pyarrow as pa


MAX_OPEN_COLUMNS = 16_384  # A quarter of Linux's default limit on a process's maps.

_NARROW = np.dtype("uint16")
_T = TypeVar("_T")
_open_columns: deque[tuple[weakref.ref[Shard], str]] = deque()


class Shard(ABC):
    """Documents laid end to end. Subclasses say where the columns come from."""

    num_documents: int
    num_tokens: int
    dtype: np.dtype[Any]
    terminated: bool
    """Whether every document ends in the end token."""
    masked: bool = False
    two_sided: bool = False
    remote_bytes: int = 0
    """The size of the values, if they must be fetched."""

    @abstractmethod
    def load(self, column: str) -> Array:
        """Open "values", "offsets", "scored" (the edges of the scored runs) or "boundaries"."""

    @abstractmethod
    def load_table(self) -> pa.Table | None:
        """Open the metadata, if there is any."""

    @cached_property
    def values(self) -> memoryview:
        """The ids or vectors. A memoryview is cheaper to slice and join than an array."""
        return self._opened("values", self.load("values").data)

    @cached_property
    def offsets(self) -> Ints:
        """Where each document starts, and where the last ends."""
        return self._opened("offsets", self.load("offsets").view(np.int64))

    @cached_property
    def boundaries(self) -> Ints:
        """The length of each document's first side."""
        return self._opened("boundaries", self.load("boundaries").view(np.int64))

    @cached_property
    def unscored(self) -> Ints:
        """The starts (row 0) and the ends (row 1) of the runs that are not scored."""
        edges = np.concatenate([[0], self.load("scored").view(np.int64), [self.num_tokens]])
        return self._opened("unscored", edges.reshape(-1, 2).T.copy())

    @cached_property
    def table(self) -> pa.Table:
        """A row of metadata for each document."""
        import pyarrow as pa

        table = self.load_table()
        if table is None:
            table = pa.table({"file": pa.nulls(self.num_documents), "line": pa.nulls(self.num_documents)})
        return self._opened("table", table)

    def _opened(self, attribute: str, column: _T) -> _T:
        _open_columns.append((weakref.ref(self), attribute))
        if len(_open_columns) > MAX_OPEN_COLUMNS:
            reference, oldest = _open_columns.popleft()
            if (shard := reference()) is not None:
                vars(shard).pop(oldest, None)
        return column


class MemoryShard(Shard):
    """Documents that were never stored."""

    def __init__(self, documents: Documents, contents: Contents) -> None:
        self.num_documents, self.num_tokens = len(documents), len(documents.values)
        self.dtype, self.terminated = documents.values.dtype, is_terminated(documents, contents)
        self.masked, self.two_sided = documents.loss_mask is not None, documents.boundaries is not None
        self._columns, self._table = columns_of(documents), documents.table

    def __getstate__(self) -> dict[str, Any]:
        opened = {name for name, member in vars(Shard).items() if isinstance(member, cached_property)}
        return {name: value for name, value in vars(self).items() if name not in opened}

    def load(self, column: str) -> Array:
        """The column itself."""
        return self._columns[column]

    def load_table(self) -> pa.Table | None:
        """The table itself."""
        return self._table


def stored_dtype(contents: Contents, tokens: int, file_size: int) -> np.dtype[Any]:
    """The type of a shard's values. Ids that came already tokenized are as narrow as each shard's own allow."""
    return _NARROW if not contents.width and file_size == NPY_HEADER_BYTES + 2 * tokens else contents.array_dtype


class StoredShard(Shard):
    """A shard in tokenloom's format."""

    def __init__(self, folder: Folder, entry: ShardEntry, contents: Contents) -> None:
        self.num_documents, self.num_tokens, self.terminated = entry.documents, entry.tokens, entry.terminated
        self.masked, self.two_sided = "scored" in entry.columns, "boundaries" in entry.columns
        self._folder, self._files, self._width = folder, entry.columns, contents.width
        self.dtype = stored_dtype(contents, entry.tokens, entry.columns["values"].size)

    def load(self, column: str) -> Array:
        """Map the column's file."""
        file = self._files[column]
        shape = {
            "values": (self.num_tokens, self._width) if self._width else (self.num_tokens,),
            "offsets": (self.num_documents + 1,),
            "boundaries": (self.num_documents,),
            "scored": ((file.size - NPY_HEADER_BYTES) // 16 * 2,),
        }[column]
        data = self._folder.map(file)[NPY_HEADER_BYTES:]
        try:
            array = data.view(self.dtype if column == "values" else "<u8").reshape(shape)
            if column == "offsets" and (array[0], array[-1]) != (0, self.num_tokens):
                raise ValueError("its offsets do not span the shard")
        except ValueError as error:
            raise self._damaged(column, error) from None
        return array

    def load_table(self) -> pa.Table | None:
        """Map the Arrow file."""
        import pyarrow as pa

        if "table" not in self._files:
            return None
        data = self._folder.map(self._files["table"])
        try:
            table = pa.ipc.open_file(pa.py_buffer(data)).read_all()
            table.validate(full=True)
            if table.num_rows != self.num_documents:
                raise ValueError(f"it has {table.num_rows} rows for {self.num_documents} documents")
        except (ValueError, OSError, pa.ArrowException) as error:
            raise self._damaged("table", error) from None
        return table

    def _damaged(self, column: str, cause: Exception) -> CorruptCorpus:
        return CorruptCorpus(
            f"{self._folder.location}/{self._files[column].name} does not match the manifest ({cause}). "
            "Run `tokenloom verify` to list the damage."
        )
