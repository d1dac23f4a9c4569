"""Finds fields in records by dotted name, and words the faults of a field the same for every record type."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any

from tokenloom.errors import ConfigError
from tokenloom.records.protocol import BadRecord, Tally
from tokenloom.sources import RecordBatch

if TYPE_CHECKING:
    import pyarrow as pa

MISSING: Any = object()
_MAX_LISTED = 40


def require_name(setting: str, name: object) -> None:
    """Refuse a setting that cannot be the name of a field."""
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{setting}={name!r} is not a field's name; give a string such as 'text' or 'meta.url'.")


def lookup(record: Any, name: str) -> Any:
    """The value under `name`, or MISSING. A key that itself has dots comes before a nested field."""
    if not isinstance(record, dict | Mapping):
        return MISSING
    if name in record:
        return record[name]
    head, dot, rest = name.partition(".")
    if not dot or head not in record:
        return MISSING
    return None if record[head] is None else lookup(record[head], rest)


def arrow_column(batch: RecordBatch, name: str) -> pa.Array | None:
    """The field as an Arrow array, where the batch has it as one."""
    if batch.arrow is None:
        return None
    import pyarrow as pa

    if name in batch.arrow.schema.names:
        return batch.arrow.column(name)
    head, *path = name.split(".")
    column = batch.arrow.column(head) if head in batch.arrow.schema.names else None
    for key in path:
        if column is None or not pa.types.is_struct(column.type) or column.type.get_field_index(key) < 0:
            return None
        column = column.flatten()[column.type.get_field_index(key)]
    return column


def values_of(batch: RecordBatch, name: str, *, arrays: bool = False) -> list[Any]:
    """The field's value in each record, or MISSING. With `arrays`, a list of integers may come as a NumPy array."""
    column = arrow_column(batch, name)
    if column is not None:
        return (arrays and _integer_lists(column)) or list(column.to_pylist())
    if batch.arrow is not None and name.partition(".")[0] not in batch.arrow.schema.names:
        return [MISSING] * len(batch)
    return [lookup(record, name) for record in batch.records]


def required(batch: RecordBatch, name: str, tally: Tally, *, arrays: bool = False) -> dict[int, Any]:
    """The field's values by row. A record in which it is missing or null becomes a fault."""
    values = values_of(batch, name, arrays=arrays)

    def present(row: int) -> Any:
        if values[row] is MISSING:
            found = f"Its fields are: {fields_found(batch, row)}."
            raise BadRecord("missing_field", f"The record has no field {name!r}. {found} Name the one to read.")
        if values[row] is None:
            raise BadRecord("null_field", f"The field {name!r} is null. Give it a value.")
        return values[row]

    return tally.convert(enumerate(range(len(values))), present)


def fields_found(batch: RecordBatch, row: int) -> str:
    """The names of a record's fields, and of those one level down, for a message."""
    record = batch.records[row]
    names = []
    for key in islice(batch.columns or record, _MAX_LISTED + 1):
        nested = record.get(key)
        names += [key, *(f"{key}.{inner}" for inner in islice(nested, 8))] if isinstance(nested, Mapping) else [key]
    listed = ", ".join(f"{name!r:.80}" for name in names[:_MAX_LISTED]) or "none"
    return listed + ", ..." * (len(names) > _MAX_LISTED)


def as_text(name: str, value: Any) -> str:
    """`value` if it is a string that UTF-8 can spell."""
    if not isinstance(value, str):
        raise wrong_type(name, value, "a string")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            found = f"the lone surrogate {value[error.start]!r} at character {error.start + 1}"
            raise BadRecord("lone_surrogate", f"The field {name!r} has {found}. Remove or replace it.") from None
    return value


def wrong_type(name: str, value: Any, wanted: str) -> BadRecord:
    """The fault of a field that holds something other than what is `wanted`."""
    found = f"{reprlib.repr(value)} ({type(value).__name__})"
    return BadRecord("wrong_type", f"The field {name!r} holds {found}, not {wanted}. Convert it with a transform.")


def _integer_lists(column: pa.Array) -> list[Any]:
    import pyarrow as pa

    if not isinstance(column, pa.ListArray | pa.LargeListArray) or not pa.types.is_integer(column.type.value_type):
        return []
    if column.null_count or column.values.null_count:
        return []
    values = column.values.to_numpy()
    return [values[start:stop] for start, stop in pairwise(column.offsets.to_pylist())]
