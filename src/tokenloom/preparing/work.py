"""A unit of work, what it gives, and how any process does it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenloom.corpus.manifest import ShardEntry
from tokenloom.corpus.writing import Destination, start_shard
from tokenloom.documents import Documents
from tokenloom.preparing.encoder import Encoder
from tokenloom.preparing.metadata import widened
from tokenloom.sources import ITERABLE, Block, Piece

SHARD_BYTES = 16 << 20
"""Documents are written out once they take this much memory, or an eighth of the size of a very large unit."""


class Origin(NamedTuple):
    """An input file as it was when it was read."""

    path: str
    stamp: str
    content: str
    """Its format, compression and hash, or a digest of its name and stamp where it was not hashed."""


class Part(NamedTuple):
    """A piece or a block of one input, which is the least that can be reused, and what it gave."""

    origin: Origin
    number: int
    last: bool
    size: int
    documents: int = 0
    skipped: dict[str, int] | None = None
    notes: dict[str, int] | None = None


@dataclass(frozen=True)
class Unit:
    """Parts that follow each other in the input, and where to read them."""

    parts: list[Part]
    sources: list[Piece | Block]


@dataclass
class Outcome:
    """Parts in order, and the shards that hold just their documents."""

    parts: list[Part] = field(default_factory=list)
    shards: list[ShardEntry] = field(default_factory=list)
    first_fault: str | None = None
    fields: str | None = None
    """These two are as in `Encoded`. They serve one job's messages, and are not kept in the corpus."""

    def parts_json(self) -> list[Any]:
        """The parts as JSON-ready data."""
        return [[*part.origin, *part[1:]] for part in self.parts]

    @staticmethod
    def from_json(parts: list[Any], shards: list[ShardEntry]) -> Outcome:
        """The reverse of `parts_json`."""
        return Outcome([Part(Origin(*part[:3]), *part[3:]) for part in parts], shards)


def run_unit(encoder: Encoder, folder: Destination, unit: Unit, advance: Callable[[int], None]) -> Outcome:
    """Encode a unit and store its shards in `folder`. `advance` is told the bytes of input as they are used.

    The shards are not yet synced: whoever gets the outcome waits for the disk, while this process goes on.
    """
    outcome = Outcome()
    held: list[Documents] = []
    held_bytes = unreported = 0
    size = sum(part.size for part in unit.parts)
    limit = max(SHARD_BYTES, size // 8)

    def store() -> None:
        schema = None
        # The second round checks the earlier values against what their columns became.
        for part in held * 2 if encoder.columns else ():
            schema = widened(schema, part.table)
        outcome.shards.append(start_shard(folder, held, encoder.contents))
        held.clear()

    for part, source in zip(unit.parts, unit.sources, strict=True):
        count, skipped, notes = 0, Counter[str](), Counter[str]()
        for encoded in encoder.encode(source):
            skipped += encoded.skipped
            notes += encoded.notes
            outcome.first_fault = outcome.first_fault or encoded.first_fault
            outcome.fields = outcome.fields or encoded.fields
            if (documents := encoded.documents) is not None:
                assert documents.table is not None
                held.append(documents)
                count += len(documents)
                held_bytes += documents.values.nbytes + documents.table.get_total_buffer_size()
            if held_bytes >= limit:
                store()
                held_bytes = 0
            if (unreported := unreported + encoded.consumed) >= 1 << 19:
                advance(unreported)
                unreported = 0
        outcome.parts.append(part._replace(documents=count, skipped=dict(skipped) or None, notes=dict(notes) or None))
    if held:
        store()
    advance(size if unit.parts[0].origin.path == ITERABLE else unreported)
    return outcome
