"""Reads what a vocabulary is made from: the texts to count, or a file that lists it."""

import os
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.errors import ConfigError, InputError
from tokenloom.progress import Progress, progress_bar
from tokenloom.sources import InputFile, Piece, Reading, RecordBatch, cut, find_files, read
from tokenloom.tokenizing.words import Rules, runs, split_run

_MAX_THREADS = 4
"""Reading holds the interpreter's lock, and cannot feed more."""


class Census(NamedTuple):
    """The distinct symbols of some text in the order first seen, how often each occurs, and the text's lines."""

    symbols: list[str]
    counts: Ints
    lines: int


def take_census(inputs: Any, field: str, rules: Rules, progress: bool | None) -> Census:
    """Count the symbols of anything that `prepare` reads. Memory grows with the distinct symbols alone."""
    files = find_files(inputs)
    places: dict[str, int] = defaultdict(count().__next__)
    counts, lines = np.zeros(0, np.int64), 0
    with progress_bar("Counting", sum(file.size for file in files) if files else None, progress) as bar:
        for part in _counted_runs(_texts(inputs, files, field, bar), rules):
            found = np.fromiter(map(places.__getitem__, part.symbols), np.int64, len(part.symbols))
            if len(places) > len(counts):
                counts = np.pad(counts, (0, len(places)))
            np.add.at(counts, found, part.counts)
            lines += part.lines
    if not places:
        source = ", ".join(file.path for file in files[:3]) if files else "the input"
        raise InputError(f"There is nothing to count in {source}: it holds only white space. Check the input.")
    return Census(list(places), counts[: len(places)], lines)


def read_listing(path: Any) -> dict[str, int | None]:
    """The first field of each line of a file, in order and without repeats, with the count after it, if any."""
    files = find_files(path) if isinstance(path, str | os.PathLike) else None
    if not files or len(files) > 1 or files[0].format not in ("text", "tsv"):
        raise ConfigError(
            f"path={path!r:.200} is not one text file. Give a file that has a symbol at the start of each line, "
            "with white space before anything else."
        )
    listed: dict[str, int | None] = {}
    for batch in file_batches(replace(files[0], format="text"), Reading(split="line")):
        for record in batch.records:
            symbol, *rest = record["text"].split(maxsplit=2)
            listed.setdefault(symbol, int(rest[0]) if rest and rest[0].isdecimal() and len(rest[0]) < 19 else None)
    if not listed:
        raise InputError("This file lists no symbols. Give one symbol a line.", files[0].path)
    return listed


def file_batches(file: InputFile, reading: Reading) -> Iterator[RecordBatch]:
    """The records of a file from front to back. The first bad one is an error."""
    # Cutting any other format would cost a pass over the file.
    pieces = cut(file, reading) if file.format == "parquet" else [Piece(file, 0, file.size, 1, file.size)]
    return (_sound(batch) for piece in pieces for batch in read(piece, reading))


def _sound(batch: RecordBatch) -> RecordBatch:
    if batch.bad:
        raise InputError(batch.bad[0].message, batch.file, batch.bad[0].line)
    return batch


def _texts(inputs: Any, files: list[InputFile] | None, field: str, bar: Progress) -> Iterator[str]:
    reading = Reading((field,), field, "line", keep_blank=True)
    streams = [map(_sound, read(inputs, reading))] if files is None else (file_batches(f, reading) for f in files)
    for stream in streams:
        for batch in stream:
            for row, record in enumerate(batch.records):
                text = record.get(field)
                yield text if isinstance(text, str) else _nested_text(batch, row, field)
            bar.advance(batch.consumed)


def _nested_text(batch: RecordBatch, row: int, field: str) -> str:
    value: Any = batch.records[row]
    place = batch.file, int(batch.lines[row])
    for key in [field] if field in value else field.split("."):
        if not isinstance(value, Mapping) or key not in value:
            names = ", ".join(f"{name!r:.80}" for name in list(batch.columns or batch.records[row])[:40])
            raise InputError(f"The record has no field {field!r}. Its fields are: {names}. Name one in field=.", *place)
        value = value[key]
    if not isinstance(value, str):
        raise InputError(f"The field {field!r} holds {value!r:.60}, not a string. Give it a text.", *place)
    return value


def _counted_runs(texts: Iterator[str], rules: Rules) -> Iterator[Census]:
    """The census of each run, in order. NumPy and Arrow release the interpreter's lock, so threads share the work."""

    def census(run: list[str]) -> Census:
        symbols, indices, offsets = split_run(run, rules)
        return Census(symbols, np.bincount(indices, minlength=len(symbols)), len(offsets) - 1)

    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    waiting: deque[Future[Census]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for run in runs(texts):
            waiting.append(pool.submit(census, run))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
