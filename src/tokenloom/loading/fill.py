"""The one routine that reads spans into arrays. Index work is done for many batches at once; a batch is only copied."""

from __future__ import annotations

from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Array, Ints, groups, interval_at, ranges
from tokenloom.loading.placement import Placement

IGNORE = -100
_LARGEST_RECYCLED_BYTES = 31 << 20  # glibc adapts to blocks of up to 32 MiB.
_SHORT_RUN = 64  # Up to here, setting cells through one index array beats a slice for each run.
_PIECES_A_SHARD = 512  # From here on, copying all pieces of one length together beats a slice for each.


class Fill:
    """Makes the arrays of each batch of a placement."""

    def __init__(self, placement: Placement) -> None:
        spans, form = placement.spans, placement.form
        _keep_freed_memory()
        self._vectors = placement.contents.kind == "vectors"
        self._shapes = list(zip(placement.rows.tolist(), placement.widths.tolist(), strict=True))
        self.inputs = Gather(placement, spans.source, placement.cell, spans.start, spans.length, placement.padding)
        scored = np.flatnonzero(spans.scored)
        source, length = spans.source[scored], spans.scored[scored]
        cell, start = (placement.cell + spans.context)[scored], (spans.target + spans.context)[scored]
        unscored = placement.gaps(cell, length)
        self.targets = Gather(placement, source, cell, start, length, unscored) if form.shift else None
        self._unscored = _Runs(placement, *_with_masks(placement, source, cell, start, length, unscored))
        self._positions = _Positions(placement) if form.isolate or form.left else None
        self._padding = _Runs(placement, *_unattended(placement)) if form.attention_mask or self._vectors else None

    def arrays(self, index: int) -> dict[str, Array]:
        """Fresh arrays for one batch."""
        shape = self._shapes[index]
        inputs = self.inputs.read(index)
        if self._vectors:
            arrays = {"vectors": inputs.reshape(*shape, -1)}
            if self.targets:
                arrays["targets"] = self.targets.read(index).reshape(*shape, -1)
            arrays["loss_mask"] = self._unscored.set(np.ones(len(inputs), np.int64), index, 0).reshape(shape)
        else:
            key, targets = ("targets", self.targets.read(index)) if self.targets else ("labels", inputs.copy())
            arrays = {
                "input_ids": inputs.reshape(shape),
                key: self._unscored.set(targets, index, IGNORE).reshape(shape),
            }
        if self._padding:
            arrays["attention_mask"] = self._padding.set(np.ones(len(inputs), np.int64), index, 0).reshape(shape)
        if self._positions:
            arrays["position_ids"] = self._positions.read(index).reshape(shape)
        return arrays


@cache
def _keep_freed_memory() -> None:
    """glibc gives freed memory back to the system once it is twice the largest block ever freed, and each batch then
    pays for its pages again: five times the cost of filling them. Freeing one untouched block lifts that bar."""
    np.empty(_LARGEST_RECYCLED_BYTES, np.uint8)


class _Pad(NamedTuple):
    """Stands in for a shard where a row is padded."""

    values: memoryview


class Gather:
    """Pieces of shards and of padding that, joined in order, are the cells of each batch."""

    def __init__(
        self, placement: Placement, source: Ints, cell: Ints, start: Ints, length: Ints, gaps: tuple[Ints, Ints]
    ) -> None:
        contents = placement.contents
        gap_cells, gap_lengths = gaps
        columns = [(np.zeros_like(gap_cells), gap_cells, np.zeros_like(gap_cells), gap_lengths)]
        shards: list[Any] = [None]
        dtypes: set[np.dtype[Any]] = set()
        for number, index in groups(source):
            view = placement.sources[number].view
            pieces = view.cut_at_shards(start[index], length[index])
            used = np.bincount(pieces.part) > 0
            own = (used.cumsum() + len(shards) - 1)[pieces.part]
            columns.append((own, cell[index][pieces.owner] + pieces.skip, *pieces[3:]))
            shards += map(view.store.shards.__getitem__, np.flatnonzero(used).tolist())
            dtypes |= view.store.dtypes
        shard, cell, start, length = map(np.concatenate, zip(*columns, strict=True))
        if len(gap_cells) or len(columns) > 2:
            order = np.argsort(cell, kind="stable")
            shard, cell, start, length = shard[order], cell[order], start[order], length[order]
        if contents.width:
            self._dtype = contents.array_dtype
            pad = np.zeros((gap_lengths.max(initial=0), contents.width), self._dtype)
        else:
            self._dtype = np.result_type(np.min_scalar_type(contents.padding), *dtypes)
            pad = np.full(gap_lengths.max(initial=0), contents.padding, self._dtype)
        shards[0] = _Pad(pad.data)
        self._width, self._alike = contents.width, dtypes <= {self._dtype}
        self._shards, self._shard, self._cell, self.start, self._length = shards, shard, cell, start, length
        self.first_pieces = cell.searchsorted(placement.first_cells).tolist()
        self._first_cells = placement.first_cells.tolist()
        self.at_once = (
            not contents.width
            and self._alike
            and self._first_cells[-1] <= _SHORT_RUN * len(cell)
            and len(cell) >= _PIECES_A_SHARD * len(shards)
        )
        """Whether the first read takes all batches' cells, which is faster for many short pieces."""

    # Three lists rather than one of tuples, which would set off the garbage collector.
    @cached_property
    def shards(self) -> list[Any]:
        """The shard of each piece."""
        return np.fromiter(self._shards, object, len(self._shards))[self._shard].tolist()  # type: ignore[no-any-return]

    @cached_property
    def starts(self) -> list[int]:
        """Where each piece starts in its shard."""
        return self.start.tolist()  # type: ignore[no-any-return]

    @cached_property
    def stops(self) -> list[int]:
        """Where each piece ends in its shard."""
        return (self.start + self._length).tolist()  # type: ignore[no-any-return]

    def shard_of(self, piece: int) -> Any:
        """The shard of one piece."""
        return self._shards[self._shard[piece]]

    @cached_property
    def _all_cells(self) -> Array:
        cells = np.empty(self._first_cells[-1], self._dtype)
        for number, index in groups(self._shard):
            values = np.asarray(self._shards[number].values)
            cell, start, length = self._cell[index], self.start[index], self._length[index]
            # Pieces of one length are rows of a sliding window, on both sides.
            for size, same in groups(length):
                _windows(cells, size)[cell[same]] = _windows(values, size)[start[same]]
        return cells

    def read(self, index: int) -> Array:
        """One batch's cells: int64 ids, or vectors."""
        if self.at_once:
            return self._all_cells[self._first_cells[index] : self._first_cells[index + 1]].astype(np.int64)
        low, high = self.first_pieces[index], self.first_pieces[index + 1]
        pieces = zip(self.shards[low:high], self.starts[low:high], self.stops[low:high])  # noqa: B905 (hot path)
        parts = [shard.values[start:stop] for shard, start, stop in pieces]
        if self._width:
            return np.frombuffer(bytearray().join(parts), self._dtype).reshape(-1, self._width)
        if self._alike:
            return np.frombuffer(b"".join(parts), self._dtype).astype(np.int64)
        return np.concatenate(parts, dtype=np.int64)


def _windows(values: Array, size: int) -> Array:
    """Every run of `size` values as one opaque item, so that indexing copies runs whole."""
    return np.ndarray(len(values) - size + 1, f"V{size * values.itemsize}", values, strides=values.strides)


class _Runs:
    """Runs of cells, in rising order, that are set to one value."""

    def __init__(self, placement: Placement, starts: Ints, lengths: Ints) -> None:
        first_cells = placement.first_cells
        batch = interval_at(first_cells, starts)
        starts, short = starts - first_cells[batch], lengths <= _SHORT_RUN
        self._cells = ranges(starts[short], lengths[short])
        self._first_cells = np.repeat(batch[short], lengths[short]).searchsorted(np.arange(len(first_cells))).tolist()
        self._starts, self._stops = starts[~short].tolist(), (starts + lengths)[~short].tolist()
        self._first_runs = batch[~short].searchsorted(np.arange(len(first_cells))).tolist()

    def set(self, cells: Array, index: int, value: int) -> Array:
        low, high = self._first_cells[index], self._first_cells[index + 1]
        if low < high:
            cells[self._cells[low:high]] = value
        for run in range(self._first_runs[index], self._first_runs[index + 1]):
            cells[self._starts[run] : self._stops[run]] = value
        return cells


class _Positions:
    """Counts from 0 in each segment."""

    def __init__(self, placement: Placement) -> None:
        lengths = np.diff(placement.segment_cells)
        self._counting, self._lengths = np.arange(lengths.max(initial=0), dtype=np.int64).data, lengths.tolist()
        self._first_segments = placement.segment_cells.searchsorted(placement.first_cells).tolist()

    def read(self, index: int) -> Array:
        counting, lengths = self._counting, self._lengths[self._first_segments[index] : self._first_segments[index + 1]]
        return np.frombuffer(bytearray().join([counting[:length] for length in lengths]), np.int64)


def _with_masks(
    placement: Placement, source: Ints, cell: Ints, start: Ints, length: Ints, unscored: tuple[Ints, Ints]
) -> tuple[Ints, Ints]:
    """`unscored` and the runs that the sources' loss masks leave out, in order."""
    runs = [unscored]
    if any(source.view.store.masked for source in placement.sources):
        for number, index in groups(source):
            owner, skip, run_length = placement.sources[number].view.unscored_runs(start[index], length[index])
            runs.append(((cell[index][owner] + skip)[run_length > 0], run_length[run_length > 0]))
    starts, lengths = map(np.concatenate, zip(*runs, strict=True))
    order = np.argsort(starts, kind="stable")
    return starts[order], lengths[order]


def _unattended(placement: Placement) -> tuple[Ints, Ints]:
    """The padding, but for the first cell of a filler's rows: attention over nothing is not finite in every model."""
    starts, lengths = placement.padding
    in_filler = placement.fillers[interval_at(placement.first_cells, starts)]
    keep = lengths > in_filler
    return (starts + in_filler)[keep], (lengths - in_filler)[keep]
