"""Parquet files, a row group at a time, and only the columns and row groups that are needed."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tokenloom.errors import InputError
from tokenloom.sources.columns import arrow_parts
from tokenloom.sources.content import is_outage
from tokenloom.sources.files import InputFile
from tokenloom.sources.filtering import matches
from tokenloom.sources.partitions import partition_columns
from tokenloom.sources.types import BATCH_BYTES, FILTERED, Bad, Piece, Raw, Reading, Unreadable, no_records

_MAX_BATCH_ROWS = 16_384
_TESTED_ROWS = 1024
_FEW_GROUPS = 8


def cut(file: InputFile, reading: Reading, target: int) -> list[Piece]:
    """Runs of row groups that hold about `target` bytes of the needed columns."""
    if file.rows == 0:
        return [Piece(file, 0, 0, 1, file.size)]
    with file.open() as stream:
        try:
            table = _open(stream, file)
        except Unreadable:
            return [Piece(file, 0, 0, 1, file.size)]
        metadata, leaves = table.metadata, _leaves(table, file, reading)
    count = metadata.num_row_groups
    if file.rows is not None:
        count = bisect_left(list(accumulate(metadata.row_group(n).num_rows for n in range(count))), file.rows) + 1
    pieces, start, row, rows, size = [], 0, 1, 0, 0
    for stop in range(1, count + 1):
        group = metadata.row_group(stop - 1)
        rows += group.num_rows
        size += _bytes_in(group, leaves)
        if size >= target or stop == count:
            share = file.size * stop // count - file.size * start // count
            pieces.append(Piece(file, start, stop, row, share, serial=size > 4 * target and count < _FEW_GROUPS))
            start, row, rows, size = stop, row + rows, 0, 0
    return pieces or [Piece(file, 0, 0, 1, file.size)]


def footer(file: InputFile) -> tuple[pa.Schema, Any]:
    """A file's columns, and Parquet's own account of it."""
    with file.open() as stream:
        table = _open(stream, file)
        return table.schema_arrow, table.metadata


def parts(stream: BinaryIO, piece: Piece, reading: Reading) -> Iterator[Raw]:
    """The rows of a piece. Those that damage, a filter or a limit leaves out are counted."""
    file, table = piece.file, _open(stream, piece.file)
    names, leaves = _names(table, file), _leaves(table, file, reading)
    groups = {index: table.metadata.row_group(index) for index in range(piece.start, piece.stop)}
    last = table.metadata.num_rows if file.rows is None else file.rows
    total = min(sum(group.num_rows for group in groups.values()), last + 1 - piece.first_line)
    row, reported = piece.first_line, 0
    for index, group in groups.items():
        end = row + group.num_rows if file.rows is None else min(row + group.num_rows, last + 1)
        rows = min(max(group.num_rows * reading.batch_bytes // max(_bytes_in(group, leaves), 1), 1), _MAX_BATCH_ROWS)
        cause = "it holds fewer rows than it should"
        try:
            if _ruled_out(table, file, index, reading):
                yield Raw(no_records, file.path, row, None, 0, left_out={FILTERED: end - row})
                row = end
            for batch in _batches(table, file, index, rows, reading.needed(names)) if row < end else ():
                for part in arrow_parts(file.path, row, batch.slice(0, end - row), names, reading.batch_bytes):
                    row += len(part.data[0])
                    done = piece.size * (row - piece.first_line) // total
                    yield replace(part, consumed=done - reported)
                    reported = done
                if row == end:
                    break
        except (pa.ArrowInvalid, OSError) as error:
            cause = _damage(error) + _damaged_column(table, file, index, rows, reading.needed(names))
        if row < end:
            message = f"Rows {row:,} to {end - 1:,}, in row group {index}, cannot be read ({cause})."
            bad = Bad(row, "unreadable_row_group", f"{message} Fetch or write the file again.")
            yield Raw(no_records, file.path, row, None, 0, bad=[bad], left_out={bad.reason: end - row - 1})
        row = end
    if file.rows is not None and row > last:
        yield Raw(no_records, file.path, row, None, 0, left_out={file.reason: table.metadata.num_rows - last})


def _batches(table: Any, file: InputFile, group: int, rows: int, names: list[str]) -> Iterator[pa.RecordBatch]:
    own = set(table.schema_arrow.names)
    for batch in table.iter_batches(rows, [group], [name for name in names if name in own], use_threads=False):
        yield partition_columns(batch, file, names)


def _ruled_out(table: Any, file: InputFile, group: int, reading: Reading) -> bool:
    """Whether the filter leaves nothing of a row group, judged by its own columns so that the others stay unread."""
    if reading.filter is None:
        return False
    names = _names(table, file)
    batches = _batches(table, file, group, _TESTED_ROWS, reading.filtered_by(names))
    return not any(matches(batch, len(batch), reading, file.path, names).any() for batch in batches)


def _damaged_column(table: Any, file: InputFile, group: int, rows: int, names: list[str]) -> str:
    for name in names:
        try:
            deque(_batches(table, file, group, rows, [name]), maxlen=0)
        except (pa.ArrowInvalid, OSError):
            return f", in column {name!r}"
    return ""


def _names(table: Any, file: InputFile) -> list[str]:
    own = table.schema_arrow.names
    return [*own, *(partition.name for partition in file.partitions if partition.name not in own)]


def _open(stream: BinaryIO, file: InputFile) -> Any:
    if file.compression:
        raise InputError(f"Parquet cannot be read inside {file.compression}. Decompress the file first.", file.path)
    try:
        return pq.ParquetFile(stream, buffer_size=BATCH_BYTES, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowInvalid, OSError) as error:
        raise Unreadable(f"This is no Parquet file, or it is cut short ({_damage(error)}). Fetch it again.") from error


def _damage(error: Exception) -> str:
    if is_outage(error):
        raise error
    return " ".join(str(error).split()).rstrip(".")


def _leaves(table: Any, file: InputFile, reading: Reading) -> list[int]:
    needed = tuple(f"{name}." for name in reading.needed(_names(table, file)))
    return [index for index in range(len(table.schema)) if f"{table.schema.column(index).path}.".startswith(needed)]


def _bytes_in(group: Any, leaves: list[int]) -> int:
    """The size of these columns once read. Dictionary encoding stores ids and repeated values in far less."""
    columns = (group.column(index) for index in leaves)
    return sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)
