"""Cuts lines into words, characters or delimited fields, exactly as `str.strip`, `str.lower` and `str.split` would.

Arrays find the cuts and Arrow numbers the distinct pieces, so Python sees each distinct piece of a run only once.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Ints, offsets_of

UNKNOWN = "<unk>"
RUN_CHARACTERS = 1 << 21

_WIDE_SPACES = [chr(code).encode() for code in range(0x80, 0x3001) if chr(code).isspace()]
_UNKNOWN_CHARACTER = "\ud800"  # No text holds a lone surrogate, so it can stand for <unk> among characters.
_ANY = "surrogatepass"


@dataclass(frozen=True)
class Rules:
    """How a line becomes symbols."""

    unit: str = "word"
    """One of "word", "character" and "byte". A byte is spelled as in Latin-1, and is never stripped."""
    delimiter: str | None = None
    lowercase: bool = False
    normalize: bool = False

    @property
    def separator(self) -> str:
        """What stands between two symbols of a line."""
        return (self.delimiter or " ") if self.unit == "word" else ""


class Split(NamedTuple):
    """Line i is `symbols[j] for j in indices[offsets[i] : offsets[i + 1]]`."""

    symbols: list[str]
    """In the order first seen. One may be listed more than once."""
    indices: Array
    offsets: Ints


def count_lines(text: str) -> int:
    """The lines of a text. A final line feed starts no other, and an empty text is one blank line."""
    return text.count("\n") + (not text.endswith("\n")) if "\n" in text else 1


def runs(texts: Iterable[str]) -> Iterator[list[str]]:
    """The lines of all texts in runs of a bounded size, each to be joined by line feeds."""
    run: list[str] = []
    size = 0
    for text in texts:
        start, stop = 0, len(text) - text.endswith("\n")
        while stop - start > RUN_CHARACTERS and (cut := text.find("\n", start + RUN_CHARACTERS, stop)) >= 0:
            yield [*run, text[start:cut]]
            run, size, start = [], 0, cut + 1
        run.append(text[start:stop])
        if (size := size + stop - start + 1) >= RUN_CHARACTERS:
            yield run
            run, size = [], 0
    if run:
        yield run


def split_run(run: list[str], rules: Rules) -> Split:
    """The symbols of each line of a run."""
    if rules.normalize:
        run = [unicodedata.normalize("NFKC", text) for text in run]
    if rules.lowercase:
        run = [text.lower() for text in run]
    if rules.unit == "word" and rules.delimiter is None:
        return _words([text.replace(UNKNOWN, f" {UNKNOWN} ") for text in run] if rules.normalize else run)
    lines = "\n".join(run).split("\n")
    lines = [" ".join(line.split()) for line in lines] if rules.normalize else [line.strip() for line in lines]
    if rules.delimiter is not None:
        return _fields(lines, rules.delimiter)
    if not rules.normalize:
        return _characters(lines)
    symbols, indices, offsets = _characters([line.replace(UNKNOWN, _UNKNOWN_CHARACTER) for line in lines])
    return Split([UNKNOWN if symbol == _UNKNOWN_CHARACTER else symbol for symbol in symbols], indices, offsets)


def _words(run: list[str]) -> Split:
    data = b"\n".join([b"", *[text.encode(errors=_ANY) for text in run], b" "])
    codes = np.frombuffer(data, np.uint8)
    space = _is_space(codes)
    # Each piece is a word and the white space after it, so the pieces tile the data and nothing is copied.
    edges = np.zeros(len(codes) + 1, bool)
    np.greater(space[:-1], space[1:], out=edges[1:-1])
    edges[-1] = True
    cuts = np.flatnonzero(edges)
    distinct, indices = _number_pieces(data, cuts)
    return Split(distinct.split(), indices, cuts.searchsorted(np.flatnonzero(codes == ord("\n"))))


def _is_space(codes: Array) -> Bools:
    """Whether each byte of UTF-8, which must end in two of ASCII, is part of a character that `str.split` cuts at."""
    space: Bools = (codes - np.uint8(0x09) <= 4) | (codes - np.uint8(0x1C) <= 4)
    leads = np.flatnonzero((codes == 0xC2) | (codes - np.uint8(0xE1) <= 2))
    spelled = codes[leads].astype(np.int32)
    for width in (2, 3):
        spelled = spelled << 8 | codes[leads + width - 1]
        found = leads[np.isin(spelled, [int.from_bytes(each) for each in _WIDE_SPACES if len(each) == width])]
        space[found[:, None] + np.arange(width)] = True
    return space


def _fields(lines: list[str], delimiter: str) -> Split:
    data = "\n".join([*filter(None, lines), ""]).replace(delimiter, "\n").encode(errors=_ANY)
    cuts = np.flatnonzero(np.frombuffer(b"\n" + data, np.uint8) == ord("\n"))
    distinct, indices = _number_pieces(data, cuts)
    lengths = [line.count(delimiter) + 1 if line else 0 for line in lines]
    return Split(distinct.split("\n")[:-1], indices, offsets_of(lengths))


def _characters(lines: list[str]) -> Split:
    data = "".join(lines).encode("utf-32-le", _ANY)
    distinct, indices = _number("uint32", len(data) // 4, data)
    symbols = list(map(chr, np.frombuffer(distinct.buffers()[1], np.uint32, len(distinct)).tolist()))
    return Split(symbols, indices, offsets_of(list(map(len, lines))))


def _number_pieces(data: bytes, cuts: Ints) -> tuple[str, Array]:
    """The distinct pieces between `cuts`, joined, and the place of each piece among them."""
    distinct, indices = _number("large_binary", len(cuts) - 1, cuts.astype(np.int64, copy=False), data)
    _, offsets, joined = distinct.buffers()
    size = np.frombuffer(offsets, np.int64)[len(distinct)] if len(distinct) else 0
    return str(memoryview(joined)[:size], "utf-8", _ANY), indices


def _number(kind: str, length: int, *buffers: Any) -> tuple[Any, Array]:
    # Buffers go in and out because `pa.array` and `to_numpy` import pandas, which is slow.
    import pyarrow as pa

    array = pa.Array.from_buffers(pa.type_for_alias(kind), length, [None, *map(pa.py_buffer, buffers)])
    encoded = array.dictionary_encode()
    return encoded.dictionary, np.frombuffer(encoded.indices.buffers()[1], np.int32, length)
