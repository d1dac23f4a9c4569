"""Parquet files, a row group at a time, and only the columns that are needed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tokenloom.errors import InputError
from tokenloom.sources.columns import arrow_parts
from tokenloom.sources.content import is_outage
from tokenloom.sources.files import InputFile
from tokenloom.sources.types import BATCH_BYTES, Bad, Piece, Raw, Reading, Unreadable, no_records

_MAX_BATCH_ROWS = 16_384
_FEW_GROUPS = 8


def cut(file: InputFile, reading: Reading, target: int) -> list[Piece]:
    """Runs of row groups that hold about `target` bytes of the needed columns."""
    with file.open() as stream:
        try:
            table = _open(stream, file)
        except Unreadable:
            return [Piece(file, 0, 0, 1, file.size)]
        metadata, leaves = table.metadata, _leaves(table, reading)
    count = metadata.num_row_groups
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


def parts(stream: BinaryIO, piece: Piece, reading: Reading) -> Iterator[Raw]:
    """The rows of a piece. Each row that damage makes unreadable is accounted for in one bad record for its group."""
    table = _open(stream, piece.file)
    names, leaves, path = table.schema_arrow.names, _leaves(table, reading), piece.file.path
    groups = {index: table.metadata.row_group(index) for index in range(piece.start, piece.stop)}
    total = sum(group.num_rows for group in groups.values())
    row, reported = piece.first_line, 0
    for index, group in groups.items():
        end = row + group.num_rows
        rows = min(max(group.num_rows * BATCH_BYTES // max(_bytes_in(group, leaves), 1), 1), _MAX_BATCH_ROWS)
        cause = "it holds fewer rows than it should"
        try:
            for batch in table.iter_batches(rows, [index], reading.needed(names), use_threads=False):
                for part in arrow_parts(path, row, batch, names):
                    row += len(part.data[0])
                    done = piece.size * (row - piece.first_line) // total
                    yield replace(part, consumed=done - reported)
                    reported = done
        except (pa.ArrowInvalid, OSError) as error:
            cause = _damage(error)
        if row < end:
            message = f"Rows {row:,} to {end - 1:,}, in row group {index}, cannot be read ({cause})."
            bad = Bad(row, "unreadable_row_group", f"{message} Fetch or write the file again.")
            yield Raw(no_records, path, row, None, 0, bad=[bad])
        row = end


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


def _leaves(table: Any, reading: Reading) -> list[int]:
    needed = tuple(f"{name}." for name in reading.needed(table.schema_arrow.names))
    return [index for index in range(len(table.schema)) if f"{table.schema.column(index).path}.".startswith(needed)]


def _bytes_in(group: Any, leaves: list[int]) -> int:
    """The size of these columns once read. Dictionary encoding stores ids and repeated values in far less."""
    columns = (group.column(index) for index in leaves)
    return sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)
