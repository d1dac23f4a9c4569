"""Feeds a layout from a stream: fills a small corpus in memory, cuts it into rows, and carries the remainder over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokenloom.arrays import Cut, Ints, interval_at, offsets_of
from tokenloom.corpus.shard import MemoryShard
from tokenloom.corpus.store import Store
from tokenloom.corpus.view import Prefix
from tokenloom.documents import Documents
from tokenloom.errors import InputError
from tokenloom.layouts.layout import RowLayout, RowTable
from tokenloom.layouts.pieces import PieceTable, report_losses
from tokenloom.loading.feeds import Feed, Held

if TYPE_CHECKING:
    from tokenloom.preparing.stream import Stream


class BufferStart(NamedTuple):
    """Where a buffer begins: all that is needed to make it, and those after it, again."""

    lap: int
    """How many times the stream was read to its end before."""
    number: int = 0
    """Buffers before it in this lap."""
    first_row: int = 0
    first_document: int = 0
    block: Any = None
    """The stream's position of the block that holds the first document."""
    documents_into_block: int = 0
    tokens_into_document: int = 0


class _Buffer(NamedTuple):
    start: BufferStart
    table: RowTable


class _BufferView(Prefix):
    """Numbers documents, and the tokens of a carried one, as the whole stream does."""

    def __init__(self, view: Prefix, start: BufferStart) -> None:
        super().__init__(view.store, (view.num_documents, view.num_tokens))
        self._start = start

    def locate(self, starts: Ints, lengths: Ints) -> tuple[Cut, Ints]:
        pieces, ids = super().locate(starts, lengths)
        carried = (ids == 0) * self._start.tokens_into_document
        return pieces._replace(start=pieces.start + carried), ids + self._start.first_document


class _HeldBuffers(Held):
    def __init__(self, buffers: list[_Buffer]) -> None:
        self.tables = [buffer.table for buffer in buffers]
        self._starts = [buffer.start for buffer in buffers]
        self._first_rows = np.array([start.first_row for start in self._starts])
        self._orders = np.array([(start.lap << 32) + start.number for start in self._starts])

    def locate(self, numbers: Ints) -> tuple[Any, Ints, Any]:
        buffer = interval_at(self._first_rows, numbers)
        return buffer, numbers - self._first_rows[buffer], self._orders[buffer]

    def mark(self, number: int) -> Any:
        return list(self._starts[interval_at(self._first_rows, number)])


class StreamFeed(Feed):
    """The rows of a stream from the lap `lap` on. With `endless`, it starts again whenever it ends."""

    def __init__(self, name: str, layout: RowLayout, stream: Stream, lap: int, endless: bool) -> None:
        self.size = None
        self._name, self._layout, self._stream, self._lap, self._endless = name, layout, stream, lap, endless
        self._buffers: list[_Buffer] = []
        self._coming: Iterator[_Buffer] | None = None
        self._reported = lap > 0

    def hold(self, start: int, stop: int, mark: Any) -> Held:
        if self._coming is None or start < self._buffers[0].start.first_row:
            self._buffers, self._coming = [], self._read(BufferStart(*mark) if mark else BufferStart(self._lap))
        coming, self._coming = self._coming, None  # If reading fails, the next call starts again from its mark.
        while not self._buffers or (reached := _end_of(self._buffers[-1])) < stop:
            if (buffer := next(coming, None)) is None:
                self.size = reached
                break
            self._buffers = [*(held for held in self._buffers if _end_of(held) > start), buffer]
        self._coming = coming
        return _HeldBuffers(self._buffers)

    def _read(self, start: BufferStart) -> Iterator[_Buffer]:
        while True:
            losses: Counter[str] = Counter()
            resumed = start.number > 0
            for buffer in self._read_lap(start):
                losses.update(buffer.table.counts if isinstance(buffer.table, PieceTable) else {})
                yield buffer
            if not self._reported:
                self._reported = True
                scope = " since resuming" if resumed else ""
                report_losses(type(self._layout).__name__, losses, f" over the stream {self._name!r}{scope}")
            if not self._endless:
                return
            if _end_of(buffer) == start.first_row and not resumed:
                raise InputError(f"The stream {self._name!r} gives no rows, so it cannot be repeated. Give it data.")
            start = BufferStart(start.lap + 1, first_row=_end_of(buffer))

    def _read_lap(self, start: BufferStart) -> Iterator[_Buffer]:
        """At least one buffer. Each depends on its start alone, so a resume cuts the same ones."""
        backlog = _Backlog(self._stream._blocks(start.block, start.lap), start)
        contents, wanted = self._stream._contents, self._stream.buffer_tokens
        while True:
            documents, final = backlog.peek(wanted)
            if documents is None:
                shape = (0, contents.width) if contents.width else 0
                documents = Documents(np.empty(shape, np.uint16), offsets_of([]))
            view = Prefix(Store([MemoryShard(documents, contents)], contents, "", lambda: self._stream._tokenizer))
            keep, advance = (view.num_tokens, view.num_tokens) if final else self._layout._whole_rows(view)
            if advance == 0 and not final:
                wanted *= 2
                continue
            buffer = _Buffer(start, self._layout._arrange(_BufferView(view.head(keep), start)))
            yield buffer
            if final:
                return
            start = backlog.advance(advance)._replace(number=start.number + 1, first_row=_end_of(buffer))
            wanted = self._stream.buffer_tokens


def _end_of(buffer: _Buffer) -> int:
    return buffer.start.first_row + buffer.table.num_rows


class _Backlog:
    """The documents of a stream that are read but not yet in finished rows."""

    def __init__(self, blocks: Iterator[tuple[Any, Documents]], start: BufferStart) -> None:
        self._coming = ((position, block) for position, block in blocks if len(block))
        self._blocks: list[tuple[Any, Documents]] = []
        self._start = start

    def peek(self, tokens: int) -> tuple[Documents | None, bool]:
        """The next whole documents that make up `tokens`, and whether they are the stream's last."""
        parts: list[Documents] = []
        first, trim = self._start.documents_into_block, self._start.tokens_into_document
        tokens += trim
        while self._has_block(len(parts)):
            block = self._blocks[len(parts)][1]
            last = min(int(block.offsets.searchsorted(block.offsets[first] + tokens)), len(block))
            parts.append(block.slice(first, last))
            first, tokens = 0, tokens - len(parts[-1].values)
            if tokens <= 0:
                final = last == len(block) and not self._has_block(len(parts))
                return _trimmed(Documents.join(parts), trim), final
        return _trimmed(Documents.join(parts), trim) if parts else None, True

    def advance(self, tokens: int) -> BufferStart:
        """Let go of the next tokens, which are not the stream's last. Return where the rest begins."""
        first, number = self._start.documents_into_block, self._start.first_document
        tokens += self._start.tokens_into_document
        while True:
            position, block = self._blocks[0]
            target = block.offsets[first] + tokens
            if target < block.offsets[-1] or not self._has_block(1):
                document = min(int(interval_at(block.offsets, target)), len(block) - 1)
                self._start = self._start._replace(
                    first_document=number + document - first,
                    block=position,
                    documents_into_block=document,
                    tokens_into_document=int(target - block.offsets[document]),
                )
                return self._start
            first, number, tokens = 0, number + len(block) - first, int(target - block.offsets[-1])
            del self._blocks[0]

    def _has_block(self, index: int) -> bool:
        if index == len(self._blocks) and (block := next(self._coming, None)) is not None:
            self._blocks.append(block)
        return index < len(self._blocks)


def _trimmed(documents: Documents, tokens: int) -> Documents:
    mask = None if documents.loss_mask is None else documents.loss_mask[tokens:]
    offsets = np.maximum(documents.offsets - tokens, 0)
    return replace(documents, values=documents.values[tokens:], offsets=offsets, loss_mask=mask)
