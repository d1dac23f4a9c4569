"""Columns that have an item for each sentence of a row, and the sieve that finds the rows to leave out."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenloom.arrays import Array, Bools, Ints, offsets_of
from tokenloom.floats import not_finite, stored_floats
from tokenloom.records.lookup import MISSING, arrow_column, as_text, fields_found, values_of, wrong_type
from tokenloom.records.protocol import BadRecord, Fault, Tally
from tokenloom.sources import RecordBatch

if TYPE_CHECKING:
    import pyarrow as pa

VECTORS, TEXTS, SCORES = "a vector or a list of vectors", "a string or a list of strings", "a list of numbers"


class Sieve:
    """The rows of a batch that are still kept. A row is counted under the first reason that it meets."""

    def __init__(self, rows: int, tally: Tally, drop_null: bool = False) -> None:
        self.kept, self._tally, self._drop_null = np.ones(rows, bool), tally, drop_null

    def drop(self, rows: Bools, reason: str) -> None:
        """Leave out sound rows."""
        if count := np.count_nonzero(rows & self.kept):
            self._tally.dropped[reason] += int(count)
            self.kept &= ~rows

    def refuse(self, rows: Bools, fault: Callable[[int], BadRecord]) -> None:
        """Make bad records of rows."""
        for row in np.flatnonzero(rows & self.kept).tolist():
            bad = fault(row)
            self._tally.faults.append(Fault(row, bad.reason, bad.message))
        self.kept &= ~rows

    def null(self, rows: Bools, name: str) -> None:
        """Deal with rows that have a null in the column `name`."""
        if self._drop_null:
            self.drop(rows, "null")
        remedy = "Give it a value, or leave such rows out with drop_null=True."
        self.refuse(rows, lambda _: BadRecord("null_field", f"The column {name!r} is null, or holds a null. {remedy}"))


class Column:
    """Row i has the next `counts[i]` of `items`."""

    def __init__(self, name: str, counts: Ints, items: pa.Array) -> None:
        self.name, self.counts, self.items = name, counts, items

    @cached_property
    def starts(self) -> Ints:
        """Each row's first item."""
        return offsets_of(self.counts)

    def rows_with(self, marked: Any) -> Bools:
        """Whether each row has an item that is marked."""
        return np.asarray(np.diff(offsets_of(np.asarray(marked))[self.starts]) > 0)

    def first(self, marked: Bools, row: int) -> int:
        """The place in a row of its first marked item."""
        return int(marked[self.starts[row] : self.starts[row + 1]].argmax())

    def only(self, rows: Bools) -> Column:
        """The column with every other row empty."""
        if rows.all():
            return self
        return Column(self.name, self.counts * rows, self.items.filter(np.repeat(rows, self.counts)))


def read_column(batch: RecordBatch, name: str, wanted: str, sieve: Sieve) -> Column:
    """A field as lists, in which a single item stands for a list of one. Rows that hold something else are sifted."""
    array = arrow_column(batch, name)
    column = None if array is None else _from_arrow(name, array, wanted, sieve)
    if column is None:
        column = _from_values(batch, name, wanted, sieve)
    if column.items.null_count:
        sieve.null(column.rows_with(column.items.is_null()), name)
    if wanted == VECTORS and (numbers := column.items.flatten()).null_count:
        holed = Column(name, lengths_of(column.items), numbers).rows_with(numbers.is_null())
        sieve.null(column.rows_with(holed), name)
    return column


def lengths_of(lists: pa.Array) -> Ints:
    """The length of each of an array's lists, and 0 for a null."""
    import pyarrow.compute as pc

    lengths = pc.list_value_length(lists)
    return np.asarray(lengths.fill_null(0) if lengths.null_count else lengths, np.int64)


def cast_vectors(column: Column, width: int, dtype: str, sieve: Sieve) -> tuple[Ints, Array]:
    """Each row's count and the vectors as stored, of the rows that were kept so far. Unusable ones are sifted."""
    name, whole, widths = column.name, column, lengths_of(column.items)

    def wrong_width(row: int) -> BadRecord:
        place = whole.first(widths != width, row)
        found = f"has {widths[whole.starts[row] + place]:,} numbers, not {width:,}"
        return BadRecord("wrong_width", f"Vector {place + 1} in column {name!r} {found}. Embed all with one model.")

    sieve.refuse(whole.rows_with(widths != width), wrong_width)
    column = whole.only(sieve.kept)
    numbers = np.asarray(column.items.flatten()).reshape(-1, width)
    vectors = stored_floats(numbers, dtype)
    unusable = not_finite(vectors, dtype)

    def bad_number(row: int) -> BadRecord:
        place = column.first(unusable, row)
        given, where = numbers[column.starts[row] + place], f"Vector {place + 1} in column {name!r}"
        if len(found := given[~np.isfinite(given)]):
            return BadRecord(
                "not_finite", f"{where} holds {'NaN' if np.isnan(found[0]) else found[0]}. Embed it again."
            )
        remedy = "Scale the vectors" + ', or give dtype="bfloat16" or "float32"' * (dtype == "float16")
        return BadRecord(
            "overflow", f"{where} holds {given[np.abs(given).argmax()]:g}, which overflows {dtype}. {remedy}."
        )

    if unusable.any():
        sieve.refuse(column.rows_with(unusable), bad_number)
    return column.counts, vectors


def _is_list(kind: pa.DataType) -> bool:
    import pyarrow as pa

    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_item(kind: pa.DataType, wanted: str) -> bool:
    from pyarrow import types

    if wanted == VECTORS:
        return _is_list(kind) and _is_item(kind.value_type, SCORES)
    if wanted == TEXTS:
        return bool(types.is_string(kind) or types.is_large_string(kind))
    return bool(types.is_floating(kind) or types.is_integer(kind))


def _from_arrow(name: str, array: pa.Array, wanted: str, sieve: Sieve) -> Column | None:
    """None for any other type, which is then read, or refused, value by value."""

    array = _plain(array)
    if _is_item(array.type, wanted):
        return Column(name, np.ones(len(array), np.int64), array)
    if not _is_list(array.type) or not _is_item((items := _plain(array.flatten())).type, wanted):
        return None
    if array.null_count:
        sieve.null(np.asarray(array.is_null()), name)
    return Column(name, lengths_of(array), items)


def _plain(array: pa.Array) -> pa.Array:
    """Tensor columns as nested lists."""
    import pyarrow as pa

    if not isinstance(array, pa.ExtensionArray):
        return array
    kind, array = array.type, array.storage
    if isinstance(kind, pa.FixedShapeTensorType) and len(kind.shape) > 1:
        if len(kind.shape) > 2 or kind.permutation not in (None, [0, 1]):
            return pa.StructArray.from_arrays([array], ["tensor"])  # Refused, rather than read in the wrong order.
        vectors = pa.FixedSizeListArray.from_arrays(array.flatten(), kind.shape[1])
        return pa.LargeListArray.from_arrays(
            offsets_of(lengths_of(array) // kind.shape[1]), vectors, mask=array.is_null()
        )
    return array


def _from_values(batch: RecordBatch, name: str, wanted: str, sieve: Sieve) -> Column:
    import pyarrow as pa

    rows: list[list[Any]] = []
    faults: dict[int, BadRecord] = {}
    values = values_of(batch, name)
    for row, value in enumerate(values):
        try:
            if value is MISSING:
                found = f"Its fields are: {fields_found(batch, row)}."
                raise BadRecord("missing_field", f"The record has no field {name!r}. {found} Name the one to read.")
            rows.append([_item(name, item, wanted) for item in _listed(value, wanted)])
        except BadRecord as bad:
            faults[row] = bad
            rows.append([])
    sieve.refuse(np.isin(np.arange(len(values)), list(faults)), faults.__getitem__)
    counts, items = np.array([len(row) for row in rows], np.int64), [item for row in rows for item in row]
    if wanted != VECTORS:
        return Column(name, counts, pa.array(items, pa.string() if wanted == TEXTS else pa.float64()))
    offsets = offsets_of([0 if item is None else len(item) for item in items])
    numbers = np.concatenate([np.empty(0, np.float16), *(item for item in items if item is not None)])
    nulls = pa.array([item is None for item in items], pa.bool_())
    return Column(name, counts, pa.LargeListArray.from_arrays(offsets, numbers, mask=nulls))


def _listed(value: Any, wanted: str) -> Any:
    value = value.tolist() if hasattr(value, "tolist") and not isinstance(value, np.ndarray) else value
    if not isinstance(value, list | tuple) and not (isinstance(value, np.ndarray) and value.ndim):
        return [value]
    first = next((item for item in value if item is not None), None)
    return [value] if wanted == VECTORS and isinstance(first, Real) else value


def _item(name: str, item: Any, wanted: str) -> Any:
    if item is None:
        return None
    if wanted == TEXTS:
        return as_text(name, item)
    try:
        numbers = np.asarray(item)
    except (ValueError, TypeError, RuntimeError):
        raise wrong_type(name, item, wanted) from None
    if numbers.ndim == 1 and numbers.dtype == object and any(number is None for number in numbers):
        return None
    if numbers.ndim != (wanted == VECTORS) or numbers.dtype.kind not in "iuf":
        raise wrong_type(name, item, wanted)
    return numbers if wanted == VECTORS else float(numbers)
