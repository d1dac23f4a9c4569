"""Encode a long text a piece at a time, with the ids that it would get as a whole.

An engine takes up to a few hundred bytes for each character of a text. So each piece is encoded after some of the text
that precedes it, whose ids are then dropped: a tokenizer that marks the start of a text marks only that context. A cut
is kept only if the pieces on both sides agree with the context about the tokens before it.
"""

import re
from collections.abc import Callable
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array

_CONTEXT = 512
_SEARCH = 4096
_TRIES = 16
_SHARED_IDS = 4
_PLACES = (re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=[^\W\d_])(?=[\W\d_])"), re.compile(""))
"""Where to cut, the surest first: between words, after the last of some letters, anywhere."""

Encode = Callable[[str], Array]


class _Cut(NamedTuple):
    at: int
    context: Array
    """The ids of the characters just before the cut, encoded by themselves."""


def encode_long(text: str, encode: Encode, piece: int) -> list[Array]:
    """Runs of ids, each for about `piece` characters, that joined equal `encode(text)`."""
    cuts, runs, target = [_Cut(0, np.empty(0))], list[Array](), piece
    while (last := cuts[-1]).at < len(text):
        cut = _next_cut(text, target, encode, piece)
        ids = encode(text[max(last.at - _CONTEXT, 0) : cut.at])
        tail = cut.context[-_SHARED_IDS:]
        target = 2 * cut.at - last.at  # Doubling after each failure keeps the work linear.
        if not _starts_with(ids, last.context):
            cuts.pop()
            runs.pop()
        elif _starts_with(ids[::-1], tail[::-1]):
            cuts.append(cut)
            runs.append(ids[len(last.context) :])
            target = cut.at + piece
    return runs


def _next_cut(text: str, target: int, encode: Encode, piece: int) -> _Cut:
    for start in range(target, len(text) - _SEARCH, piece):
        for match in chain(*(islice(place.finditer(text, start, start + _SEARCH), _TRIES) for place in _PLACES)):
            at = match.start()
            context = encode(text[at - _CONTEXT : at])
            if len(context) and _starts_with(encode(text[at - _CONTEXT : at + _CONTEXT]), context):
                return _Cut(at, context)
    return _Cut(len(text), np.empty(0))


def _starts_with(ids: Array, start: Array) -> bool:
    return np.array_equal(ids[: len(start)], start)
