"""Turns the input into a sequence of units to run and stored work to reuse, without running anything."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from tokenloom.errors import InputError
from tokenloom.preparing.inputs import block_digest, require_unchanged, version_digest
from tokenloom.preparing.reuse import Place, Stock
from tokenloom.preparing.work import Origin, Part, Unit
from tokenloom.sources import ITERABLE, Block, InputFile, Piece, Reading, blocks, cut, iter_pieces

MIN_UNIT_BYTES = 4 << 20
MAX_UNIT_BYTES = 256 << 20
MAX_HELD_BYTES = 32 << 20
"""Blocks travel through the caller's memory, so their units are smaller."""
MAX_SERIAL_BYTES = 1 << 30
"""A larger file that cannot be cut is always shared out in blocks, so that a kill loses little."""
_UNITS = 128
_FILE_COST = 2048
_COMPRESSION_RATIO = 4
_FED_BY_ONE_READER = 4
_FILES_A_SURVEY = 64

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Like `map`, on other machines."""
_Step = tuple[Part, Piece | Block | Place]


class Reuse(NamedTuple):
    """Parts that are stored one after another, from `first` on."""

    first: Place
    parts: list[Part]


class Share(NamedTuple):
    """A file, or those of its pieces that begin from byte `start` up to `stop`."""

    file: InputFile
    start: int = 0
    stop: int | None = None

    @property
    def is_whole(self) -> bool:
        """Whether no other job works on this file."""
        return not self.start and self.stop is None

    @property
    def size(self) -> int:
        """Its bytes, roughly."""
        return (self.file.size if self.stop is None else self.stop) - self.start


class Survey(NamedTuple):
    """What takes a pass over a file to find out."""

    digest: str
    pieces: list[Piece]


def plan_files(
    shares: list[Share],
    reading: Reading,
    stock: Stock,
    workers: int,
    least_units: int,
    spread: Spread | None = None,
) -> Iterator[Unit | Reuse]:
    """The plan for files, in their order. Small files are grouped, into `least_units` or more if they go round.

    With `spread` the workers are a cluster's, which this process could not keep busy if it read the files for them.
    """
    left = sum(share.size for share in shares)
    total = sum(weight(share.file) * (share.size + 1) // (share.file.size + 1) for share in shares)
    fed = min(workers, _FED_BY_ONE_READER) if spread else workers

    def is_new(share: Share) -> bool:
        return share.is_whole and not stock.knows(share.file)

    def steps() -> Iterator[_Step]:
        nonlocal left
        batches = _batches(share.file for share in shares if is_new(share))
        surveys = chain.from_iterable(spread(partial(_survey, reading), batches) if spread else ())
        for share in shares:
            left -= share.size
            if share.is_whole:
                # One reader cannot feed many workers, so each gets whole files while there are plenty to come.
                keep_whole = share.size <= min(left // (2 * fed), MAX_SERIAL_BYTES)
                survey = next(surveys, None) if is_new(share) else None
                yield from _file_steps(share.file, reading, stock, keep_whole, survey)
            else:
                yield from _shared_steps(share, reading, stock)

    units = max(_UNITS, least_units)
    return _grouped(steps(), max(total // units, min(MIN_UNIT_BYTES, total // least_units)), units)


def plan_iterable(records: Iterable[Any], reading: Reading, stock: Stock) -> Iterator[Unit | Reuse]:
    """The plan for an iterable, which is read as the plan is. Blocks that were met before are not tokenized again."""

    def step(block: Block) -> _Step:
        return _step(Part(Origin(ITERABLE, "", block_digest(block)), 0, False, weight(block)), block, stock)

    return _grouped(map(step, blocks(records, reading)), MIN_UNIT_BYTES)


def weight(source: Piece | Block | InputFile) -> int:
    """Roughly the bytes of text that a source holds."""
    if isinstance(source, Block):
        return sum(part.size for part in source.parts)
    file = source.file if isinstance(source, Piece) else source
    return _FILE_COST + source.size * (_COMPRESSION_RATIO if file.compression or file.format == "parquet" else 1)


def _file_steps(
    file: InputFile, reading: Reading, stock: Stock, keep_whole: bool, survey: Survey | None
) -> Iterator[_Step]:
    origin = stock.origin(file, survey.digest if survey else None)
    done = 0
    while place := stock.find(origin, done):
        yield place.part._replace(origin=origin), place
        if place.part.last:
            return
        done += 1
    pieces = survey.pieces if survey else iter_pieces(file, reading)
    # A file that was begun in blocks must go on in blocks.
    for part, source in islice(_numbered(origin, pieces, reading, keep_whole and not done), done, None):
        yield _step(part, source, stock)


def _shared_steps(share: Share, reading: Reading, stock: Stock) -> Iterator[_Step]:
    """The file goes by its stamp, since to hash it each of the jobs that share it would have to read all of it."""
    origin = stock.origin(share.file, version_digest(share.file))
    position = 0
    for part, source in _numbered(origin, iter_pieces(share.file, reading), reading, keep_whole=False):
        if position >= share.start and (share.stop is None or position < share.stop):
            yield _step(part, source, stock)
        position += part.size
        if share.stop is not None and position >= share.stop:
            return


def _numbered(
    origin: Origin, pieces: Iterable[Piece], reading: Reading, keep_whole: bool
) -> Iterator[tuple[Part, Piece | Block]]:
    """A file's parts. Only a file of one piece may be kept whole, so that a part's number has one meaning."""

    def sources() -> Iterator[Piece | Block]:
        for piece in pieces:
            whole = keep_whole and piece.size == piece.file.size
            yield from blocks(piece, reading) if piece.serial and not whole else [piece]

    for number, (source, following) in enumerate(pairwise(chain(sources(), [None]))):
        assert source is not None
        yield Part(origin, number, following is None, source.size), source


def _step(part: Part, source: Piece | Block, stock: Stock) -> _Step:
    place = stock.find(part.origin, part.number)
    # A file that was stored whole does not stand for its first block.
    if place and place.part.last == part.last:
        return place.part._replace(origin=part.origin), place
    return part, source


def _batches(files: Iterable[InputFile]) -> Iterator[list[InputFile]]:
    batch: list[InputFile] = []
    size = 0
    for file in files:
        batch.append(file)
        if (size := size + file.size) >= MAX_HELD_BYTES or len(batch) == _FILES_A_SURVEY:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _survey(reading: Reading, files: list[InputFile]) -> list[Survey | None]:
    """A file that cannot be read is left to the planner, which meets the fault in its turn."""
    surveys: list[Survey | None] = [None] * len(files)
    with suppress(InputError):
        for index, file in enumerate(files):
            require_unchanged(file, anywhere=True)
            surveys[index] = Survey(file.content_hash(), cut(file, reading))
    return surveys


def _grouped(steps: Iterable[_Step], target: int, units: int = _UNITS) -> Iterator[Unit | Reuse]:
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
            if size >= min(max(target, seen // units), MAX_HELD_BYTES if isinstance(source, Block) else MAX_UNIT_BYTES):
                yield group
                group = None
    except Exception:
        # A fault in what was read so far comes before this one.
        if group:
            yield group
        raise
    if group:
        yield group
