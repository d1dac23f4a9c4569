"""Keeps the records that meet an Arrow expression."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.arrays import Bools
from tokenloom.errors import InputError
from tokenloom.sources.types import FILTERED, Reading, RecordBatch

if TYPE_CHECKING:
    import pyarrow as pa


def filtered(batch: RecordBatch, reading: Reading) -> RecordBatch:
    """`batch` without the records that the filter leaves out, which are counted."""
    import pyarrow as pa

    if batch.arrow is not None:
        names = batch.columns or batch.arrow.schema.names
        columns = batch.arrow.select(reading.filtered_by(batch.arrow.schema.names))
    else:
        names = list(dict.fromkeys(name for record in batch.records for name in record))
        values = {name: [record.get(name) for record in batch.records] for name in reading.filtered_by(names)}
        try:
            columns = pa.record_batch(values)
        except (pa.ArrowException, OverflowError) as error:
            message = f"The filter needs {list(values)} to have one type each, in the records from here on ({error})."
            raise InputError(f"{message} Mend the records.", batch.file, int(batch.lines[0])) from None
    keep = matches(columns, len(batch), reading, batch.file, names)
    if keep.all():
        return batch
    records = None if batch.arrow is not None else [batch.records[row] for row in np.flatnonzero(keep)]
    arrow = None if batch.arrow is None else batch.arrow.filter(keep)
    kept = RecordBatch(batch.file, batch.lines[keep], records, batch.bad, arrow=arrow, columns=batch.columns)
    kept.left_out[FILTERED] = len(batch) - len(kept)
    return kept


def matches(columns: pa.RecordBatch, rows: int, reading: Reading, file: str, names: Sequence[str]) -> Bools:
    """Whether the filter is true of each row. A null is not true. `names` are all the columns, for the message."""
    import pyarrow as pa

    table = pa.table([*columns.columns, np.arange(rows)], [*columns.schema.names, "__row__"])
    try:
        chosen = table.filter(reading.filter)["__row__"].to_numpy()
    except (pa.ArrowException, TypeError) as error:
        cause = f"The filter {reading.filter!s:.200} cannot be applied ({str(error).splitlines()[0]:.200})."
        raise InputError(
            f"{cause} Check its names and types. The columns are: {', '.join(names[:40])}.", file
        ) from None
    keep = np.zeros(rows, bool)
    keep[chosen] = True
    return keep
