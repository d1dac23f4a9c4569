"""Settles how much of each file is read before any work is shared out, so that all workers and ranks agree."""

from tokenloom.errors import ConfigError, InputError
from tokenloom.sources.files import InputFile
from tokenloom.sources.partitions import may_match
from tokenloom.sources.types import FILTERED, OVER_LIMIT, Limits, Reading, Unreadable


def narrowed(files: list[InputFile], reading: Reading) -> list[InputFile]:
    """The same files, each marked with what partition filters and limits leave of it.

    Limits count stored files, row groups and rows, in order, among the files whose folders the filter allows.
    """
    left, result = reading.limits, []
    for file, possible in zip(files, _possible(files, reading), strict=True):
        if not possible:
            result.append(file.cut_to(0, FILTERED))
        elif 0 in left:
            result.append(file.cut_to(0, OVER_LIMIT))
        else:
            sizes = [] if left.row_groups is None and left.rows is None else _group_rows(file)
            rows = sum(sizes[: left.row_groups])
            rows = rows if left.rows is None else min(rows, left.rows)
            result.append(file.cut_to(rows if rows < sum(sizes) else None, OVER_LIMIT))
            spent = zip(left, (1, len(sizes), rows), strict=True)
            left = Limits(*(None if limit is None else max(limit - used, 0) for limit, used in spent))
    return result


def _possible(files: list[InputFile], reading: Reading) -> list[bool]:
    for file in files if reading.filter is not None else ():
        if file.partitions:
            from tokenloom.sources import parquet

            try:
                return may_match(files, parquet.footer(file)[0], reading.filter)
            except Unreadable:
                continue  # It is reported when it is read, if the filter allows it.
    return [True] * len(files)


def _group_rows(file: InputFile) -> list[int]:
    from tokenloom.sources import parquet

    if file.format != "parquet":
        raise ConfigError(f"max_rows and max_row_groups need Parquet files, and {file.path} is none. Leave them out.")
    try:
        metadata = parquet.footer(file)[1]
    except Unreadable as fault:
        raise InputError(f"{fault.bad.message} A limit cannot be counted past it.", file.path) from None
    return [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
