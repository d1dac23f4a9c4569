"""Cuts lines into words, characters or delimited fields, exactly as `str.strip`, `str.lower` and `str.split` would.

The cuts are found in arrays of bytes, so no Python string is made for each word.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from operator import contains
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Ints, offsets_of, ranges

UNKNOWN = "<unk>"
RUN_CHARACTERS = 1 << 20
WINDOW_BYTES = 3 << 19

_WIDE_SPACES = {
    width: np.array([int.from_bytes(chr(code).encode()) for code in codes if chr(code).isspace()], np.int32)
    for width, codes in {2: range(0x80, 0x800), 3: range(0x800, 0x3001)}.items()
}
"""The white space beyond ASCII by its length in UTF-8, each character's bytes as one number."""
_ANY = "surrogatepass"
_LINE_END = ord("\n")
# Two bytes that UTF-8 never holds: one ends each field, and one stands for <unk> among characters.
_FIELD_END, _UNKNOWN_CHARACTER = b"\xfd", b"\xfc"
_SPACE, _AFTER_FIELD, _CHARACTER = (
    re.compile(rb"(?=[\t\n ])"),
    re.compile(rb"(?<=\xfd)"),
    re.compile(rb"(?![\x80-\xbf])"),
)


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


class Symbols(NamedTuple):
    """Symbol i is `data[starts[i] : stops[i]]`, in UTF-8. They are in order, and do not overlap."""

    data: bytes
    starts: Ints
    stops: Ints

    @staticmethod
    def of(texts: Iterable[str]) -> "Symbols":
        """These texts as symbols."""
        spelled = [text.encode("utf-8", _ANY) for text in texts]
        offsets = offsets_of(list(map(len, spelled)))
        return Symbols(b"".join(spelled), offsets[:-1], offsets[1:])

    def distinct(self, chosen: Ints) -> tuple[list[str], Array]:
        """The distinct ones of the chosen symbols in the order first seen, and the place of each among those."""
        if not len(chosen):
            return [], chosen
        import pyarrow as pa

        # Buffers go in and out because `pa.array` and `to_numpy` import pandas, which is slow.
        starts, lengths = self.starts[chosen], self.stops[chosen] - self.starts[chosen]
        buffers = offsets_of(lengths), np.frombuffer(self.data, np.uint8)[ranges(starts, lengths)]
        array = pa.Array.from_buffers(pa.large_binary(), len(chosen), [None, *map(pa.py_buffer, buffers)])
        encoded = array.dictionary_encode()
        _, offsets, joined = encoded.dictionary.buffers()
        data, bounds = joined.to_pybytes(), np.frombuffer(offsets, np.int64, len(encoded.dictionary) + 1).tolist()
        texts = [data[start:stop].decode("utf-8", _ANY) for start, stop in pairwise(bounds)]
        return texts, np.frombuffer(encoded.indices.buffers()[1], np.int32, len(chosen))


def count_lines(text: str) -> int:
    """The lines of a text. A final line feed starts no other, and an empty text is one blank line."""
    return text.count("\n") + (not text.endswith("\n"))


def lines_of(texts: Sequence[str]) -> tuple[Ints, Iterable[list[str]]]:
    """The number of each text's first line and one more, and the `runs` of those lines."""
    if texts and not any(map(contains, texts, repeat("\n"))) and sum(map(len, texts)) <= 2 * RUN_CHARACTERS:
        return np.arange(len(texts) + 1), [list(texts)]
    return offsets_of(list(map(count_lines, texts))), runs(texts)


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
        if (size := size + stop - start + 1) >= RUN_CHARACTERS // 2:
            yield run
            run, size = [], 0
    if run:
        yield run


def split_run(run: list[str], rules: Rules) -> Iterator[tuple[Symbols, Ints]]:
    """The symbols of a run in windows of a bounded size, each with how many of them precede each line's end."""
    if rules.unit == "character":
        find, between = _characters, _CHARACTER
    else:
        find, between = (_words, _SPACE) if rules.delimiter is None else (_fields, _AFTER_FIELD)
    data, start = _tidied(run, rules), 0
    while start < len(data):
        cut = between.search(data, start + WINDOW_BYTES)
        window = data[start : cut.start() if cut else len(data)]
        symbols = find(window)
        yield symbols, symbols.starts.searchsorted(np.flatnonzero(np.frombuffer(symbols.data, np.uint8) == _LINE_END))
        start += len(window)


def _tidied(run: list[str], rules: Rules) -> bytes:
    """The lines in UTF-8, each with its line feed, after all that the rules do to a line before it is cut."""
    if rules.normalize:
        run = [unicodedata.normalize("NFKC", text) for text in run]
    if rules.lowercase:
        run = [text.lower() for text in run]
    if rules.unit != "word" or rules.delimiter is not None:
        run = "\n".join(run).split("\n")
        run = [" ".join(line.split()) for line in run] if rules.normalize else [line.strip() for line in run]
    lines = [text.encode("utf-8", _ANY) for text in run]
    if rules.delimiter is not None:
        delimiter = rules.delimiter.encode("utf-8", _ANY)
        lines = [line and line.replace(delimiter, _FIELD_END) + _FIELD_END for line in lines]
    data = b"\n".join([*lines, b""])
    if rules.normalize and rules.delimiter is None:
        return data.replace(UNKNOWN.encode(), f" {UNKNOWN} ".encode() if rules.unit == "word" else _UNKNOWN_CHARACTER)
    return data


def _words(data: bytes) -> Symbols:
    data = b"".join([b" ", data, b"  "])
    space = _is_space(np.frombuffer(data, np.uint8))
    edges = np.flatnonzero(space[1:] != space[:-1])
    return Symbols(data, edges[::2] + 1, edges[1::2] + 1)


def _is_space(codes: Array) -> Bools:
    """Whether each byte of UTF-8, which must end in two of ASCII, is part of a character that `str.split` cuts at."""
    space: Bools = (codes - np.uint8(0x09) <= 4) | (codes - np.uint8(0x1C) <= 4)
    leads = np.flatnonzero((codes == 0xC2) | (codes - np.uint8(0xE1) <= 2))
    spelled = codes[leads].astype(np.int32)
    for width, spaces in _WIDE_SPACES.items() if len(leads) else ():
        spelled = spelled << 8 | codes[leads + width - 1]
        found = leads[spaces.take(spaces.searchsorted(spelled), mode="clip") == spelled]
        space[found[:, None] + np.arange(width)] = True
    return space


def _fields(data: bytes) -> Symbols:
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero((codes == _FIELD_END[0]) | (codes == _LINE_END))
    fields = codes[ends] != _LINE_END
    return Symbols(data, np.append(0, ends[:-1] + 1)[fields], ends[fields])


def _characters(data: bytes) -> Symbols:
    codes = np.frombuffer(data, np.uint8)
    starts = np.flatnonzero(codes & 0xC0 != 0x80)
    firsts = codes[starts]
    bounds = np.append(starts, len(data))
    if _UNKNOWN_CHARACTER in data:
        bounds += offsets_of(firsts == _UNKNOWN_CHARACTER[0]) * (len(UNKNOWN) - 1)
        data = data.replace(_UNKNOWN_CHARACTER, UNKNOWN.encode())
    return Symbols(data, bounds[:-1][firsts != _LINE_END], bounds[1:][firsts != _LINE_END])
