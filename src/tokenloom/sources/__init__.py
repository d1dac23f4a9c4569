"""Files and iterables to records, in deterministic units of work.

`find_files` names the files, `narrowed` applies limits to them, and `cut` divides each into pieces, which any process
can `read` at any time. A piece that is `serial` can be read only from its start: to share it among workers, one process
iterates over its `blocks` and the others `read` those. An iterable has blocks only.
"""

from tokenloom.sources.files import InputFile
from tokenloom.sources.finding import find_files
from tokenloom.sources.narrowing import narrowed
from tokenloom.sources.types import ITERABLE, Bad, Block, Limits, Piece, Reading, RecordBatch
from tokenloom.sources.units import blocks, cut, iter_pieces, read

__all__ = [
    "ITERABLE",
    "Bad",
    "Block",
    "InputFile",
    "Limits",
    "Piece",
    "Reading",
    "RecordBatch",
    "blocks",
    "cut",
    "find_files",
    "iter_pieces",
    "narrowed",
    "read",
]
