"""Arrow batches as record batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.sources.types import BATCH_BYTES, Bad, Raw, Reading, RecordBatch

if TYPE_CHECKING:
    import pyarrow as pa


def arrow_parts(
    file: str, row: int, batch: pa.RecordBatch, columns: Sequence[str], target: int = BATCH_BYTES
) -> Iterator[Raw]:
    """A batch whose first row is `row`, in parts of about `target` bytes."""
    import pyarrow as pa

    size = batch.nbytes
    if size > 2 * target and len(batch) > 1:
        half = len(batch) // 2
        yield from arrow_parts(file, row, batch.slice(0, half), columns, target)
        yield from arrow_parts(file, row + half, batch.slice(half), columns, target)
    elif len(batch):
        if batch.get_total_buffer_size() > 2 * size:
            # A slice would be sent to a worker along with all that it was cut from.
            batch = pa.RecordBatch.from_arrays(
                [pa.concat_arrays([array]) for array in batch.columns], batch.schema.names
            )
        yield Raw(_parse, file, row, (batch, tuple(columns)), size)


def checked_batch(file: str, lines: Ints, batch: pa.RecordBatch, columns: Sequence[str]) -> RecordBatch:
    """`batch` without the rows whose strings are not UTF-8, which neither Parquet nor Arrow rules out."""
    import pyarrow as pa

    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:
        pass
    else:
        return RecordBatch(file, lines, arrow=batch, columns=columns)
    keep, bad = np.ones(len(batch), bool), []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        for row in np.flatnonzero(keep).tolist():
            try:
                column[row].as_py()
            except UnicodeDecodeError as error:
                keep[row] = False
                cause = f"The byte {error.object[error.start]:#04x} in column {name!r} is not UTF-8."
                bad.append(Bad(int(lines[row]), "bad_utf8", f"{cause} Save the file as UTF-8."))
    return RecordBatch(file, lines[keep], None, bad, arrow=batch.filter(pa.array(keep)), columns=columns)


def _parse(raw: Raw, reading: Reading) -> RecordBatch:
    batch, columns = raw.data
    return checked_batch(raw.file, np.arange(raw.first_line, raw.first_line + len(batch)), batch, columns)
