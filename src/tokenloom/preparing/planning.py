"""Turns the input into a sequence of units to run and stored work to reuse, without running anything."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from tokenloom.preparing.reuse import Place, Stock
from tokenloom.preparing.work import Origin, Part, Unit
from tokenloom.sources import ITERABLE, Block, InputFile, Piece, Reading, blocks, iter_pieces

MIN_UNIT_BYTES = 4 << 20
MAX_UNIT_BYTES = 256 << 20
MAX_HELD_BYTES = 32 << 20
"""Blocks travel through the caller's memory, so their units are smaller."""
MAX_SERIAL_BYTES = 1 << 30
"""A larger file that cannot be cut is always shared out in blocks, so that a kill loses little."""
_UNITS = 128
_FILE_COST = 2048
_COMPRESSION_RATIO = 4

_Step = tuple[Part, Piece | Block | Place]


class Reuse(NamedTuple):
    """Parts that are stored one after another, from `first` on."""

    first: Place
    parts: list[Part]


def plan_files(
    files: list[InputFile], reading: Reading, stock: Stock, workers: int, least_units: int
) -> Iterator[Unit | Reuse]:
    """The plan for files, in their order. Small files are grouped, into `least_units` or more if they go round."""
    left, total = sum(file.size for file in files), sum(map(weight, files))

    def steps() -> Iterator[_Step]:
        nonlocal left
        for file in files:
            left -= file.size
            # One reader cannot feed many workers, so each gets whole files while there are plenty to come.
            yield from _file_steps(file, reading, stock, file.size <= min(left // (2 * workers), MAX_SERIAL_BYTES))

    return _grouped(steps(), max(total // _UNITS, min(MIN_UNIT_BYTES, total // least_units)))


def plan_iterable(records: Iterable[Any], reading: Reading) -> Iterator[Unit | Reuse]:
    """The plan for an iterable, which is read as the plan is."""
    origin = Origin(ITERABLE, "", "")
    steps = ((Part(origin, 0, False, weight(block)), block) for block in blocks(records, reading))
    return _grouped(steps, MIN_UNIT_BYTES)


def weight(source: Piece | Block | InputFile) -> int:
    """Roughly the bytes of text that a source holds."""
    if isinstance(source, Block):
        return sum(part.size for part in source.parts)
    file = source.file if isinstance(source, Piece) else source
    return _FILE_COST + source.size * (_COMPRESSION_RATIO if file.compression or file.format == "parquet" else 1)


def _file_steps(file: InputFile, reading: Reading, stock: Stock, keep_whole: bool) -> Iterator[_Step]:
    origin = stock.origin(file)
    done = 0
    while place := stock.find(origin, done):
        yield place.part._replace(origin=origin), place
        if place.part.last:
            return
        done += 1
    sources: Iterator[Piece | Block] = iter_pieces(file, reading)
    source: Piece | Block | None = next(sources)
    # A file that was begun in blocks must go on in blocks.
    if isinstance(source, Piece) and source.serial and (done or not keep_whole):
        sources = blocks(source, reading)
        source = next(sources)
    for number, following in enumerate(chain(sources, [None])):
        assert source is not None
        if number >= done:
            place = stock.find(origin, number)
            fresh = Part(origin, number, following is None, source.size), source
            yield (place.part._replace(origin=origin), place) if place else fresh
        source = following


def _grouped(steps: Iterable[_Step], target: int) -> Iterator[Unit | Reuse]:
    """Join runs of stored parts, and new parts up to `target` bytes. That grows, so that shards stay few."""
    group: Unit | Reuse | None = None
    previous: Place | None = None
    size = seen = 0
    try:
        for part, source in steps:
            joins = previous and source.follows(previous) if isinstance(source, Place) else isinstance(group, Unit)
            if group and not joins:
                yield group
                group = None
            if isinstance(source, Place):
                group, previous = group or Reuse(source, []), source
                group.parts.append(part)
                continue
            if not isinstance(group, Unit):
                group, previous, size = Unit([], []), None, 0
            group.parts.append(part)
            group.sources.append(source)
            size += weight(source)
            seen += weight(source)
            if size >= min(
                max(target, seen // _UNITS), MAX_HELD_BYTES if isinstance(source, Block) else MAX_UNIT_BYTES
            ):
                yield group
                group = None
    except Exception:
        # A fault in what was read so far comes before this one.
        if group:
            yield group
        raise
    if group:
        yield group
