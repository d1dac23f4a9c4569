"""From places in a text to places in its ids. It is tokenized whole; a token that straddles an edge is scored."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Ints, Ragged
from tokenloom.records.protocol import BadRecord, Tally
from tokenloom.tokenizing.protocol import Ranges, Tokenizer

Scored = tuple[Array, Bools]
"""Ids and their loss mask."""


class _Spellings(NamedTuple):
    """The bytes that each id stands for in a rendered chat."""

    texts: Array
    sizes: Ints
    special: dict[str, int]


_spellings: dict[object, _Spellings] = {}


def encode_answers(tokenizer: Tokenizer, pairs: dict[int, tuple[str, str]], tally: Tally) -> dict[int, Scored]:
    """Each row's prompt and answer as one text document, in which the answer and the end token are scored."""
    rows, wholes = tally.tokenize({row: "".join(pair) for row, pair in pairs.items()}, tokenizer._encode_documents)
    ids = dict(zip(rows, _rows(wholes), strict=True))
    rows, prompts = tally.tokenize({row: pairs[row][0] for row in rows}, tokenizer._encode_documents)
    spellings = _spellings_of(tokenizer)
    sizes = spellings.sizes.copy()
    sizes[list(spellings.special.values())] = 0  # A document's own end token stands for no text.

    def scored(item: tuple[Array, Array]) -> Scored:
        whole, prompt = item
        ended = len(whole) > 0 and whole[-1] == tokenizer.eos_id
        return scored_from(whole, min(_cut(whole, prompt, sizes)[0], len(whole) - int(ended)))

    return tally.convert(((row, (ids[row], prompt)) for row, prompt in zip(rows, _rows(prompts), strict=True)), scored)


def scored_from(ids: Array, first: int) -> Scored:
    """`ids`, scored from the place `first` on."""
    if first >= len(ids):
        raise BadRecord("nothing_to_score", "The record has no token to score. Give it an answer, or remove it.")
    mask = np.zeros(len(ids), bool)
    mask[first:] = True
    return ids, mask


def encode_scored(tokenizer: Tokenizer, texts: Sequence[tuple[str, Ranges, Ranges]]) -> list[Scored]:
    """Encode rendered texts, each given with its ranges to score and those in which special tokens are plain text."""
    encoded = tokenizer._encode_rendered([text for text, _, _ in texts], [literal for _, _, literal in texts])
    spellings = _spellings_of(tokenizer)
    results = []
    for ids, (text, ranges, literal) in zip(_rows(encoded), texts, strict=True):
        edges, data = [edge for span in ranges for edge in span], text.encode()
        if b"".join(spellings.texts[ids].tolist()) == data:
            if len(data) != len(text):
                edges = list(accumulate(len(text[a:b].encode()) for a, b in pairwise([0, *edges])))
            # The tokens that hold each range's first byte and its last.
            edges[1::2] = [edge - 1 for edge in edges[1::2]]
            places = spellings.sizes[ids].cumsum().searchsorted(edges, "right").tolist()
            places[1::2] = [place + 1 for place in places[1::2]]
        else:
            places = _places_by_encoding(tokenizer, ids, text, edges, literal)
        mask = np.zeros(len(ids), bool)
        for start, stop in zip(places[::2], places[1::2], strict=True):
            mask[start:stop] = True
        results.append((ids, mask))
    return results


def _places_by_encoding(tokenizer: Tokenizer, ids: Array, text: str, edges: list[int], literal: Ranges) -> list[int]:
    """For ids that do not spell the text, since the tokenizer normalises it, or adds or swallows spaces.

    The text before each edge is encoded again. Starting at the last special token keeps that linear.
    """
    spellings = _spellings_of(tokenizer)
    used = {spelling: token for spelling, token in spellings.special.items() if spelling in text}
    pattern = "|".join(map(re.escape, sorted(used, key=len, reverse=True))) or "(?!)"
    starts, stops = [start for start, _ in literal], [stop for _, stop in literal]

    def touching(start: int, stop: int) -> Ranges:
        return literal[bisect_right(stops, start) : bisect_left(starts, stop)]

    found = [match for match in re.finditer(pattern, text) if not touching(*match.span())]
    places = np.flatnonzero(np.isin(ids, list(used.values())))
    if ids[places].tolist() != [used[match[0]] for match in found]:
        found = []
    ends = [match.end() for match in found]
    origins = [(found[n - 1].start(), int(places[n - 1])) if (n := bisect_right(ends, e)) else (0, 0) for e in edges]
    runs = [(start, edge) for (start, _), edge in zip(origins, edges, strict=True)]
    inside = [[(max(a, start) - start, min(b, stop) - start) for a, b in touching(start, stop)] for start, stop in runs]
    heads = tokenizer._encode_rendered([text[start:stop] for start, stop in runs], inside)
    result = []
    for index, ((_, place), head) in enumerate(zip(origins, _rows(heads), strict=True)):
        count, straddles = _cut(ids[place:], head, spellings.sizes)
        result.append(place + count + (straddles and index % 2))
    return result


def _cut(whole: Array, head: Array, sizes: Ints) -> tuple[int, bool]:
    """How many tokens of a text lie wholly in its beginning, whose own ids are `head`, and whether the next is cut."""
    shared = min(len(whole), len(head))
    differ = whole[:shared] != head[:shared]
    count = int(differ.argmax()) if differ.any() else shared
    # Near the cut the same bytes may be grouped in another way, as two newlines are before a word.
    left = int(sizes[head[count:]].sum())
    while left > 0 and count < len(whole) and 0 < sizes[whole[count]] <= left:
        left -= int(sizes[whole[count]])
        count += 1
    return count, left > 0


def _rows(ragged: Ragged) -> list[Array]:
    return [ragged.values[start:stop] for start, stop in pairwise(ragged.offsets.tolist())]


def _spellings_of(tokenizer: Tokenizer) -> _Spellings:
    """Kept by digest, since a worker gets a new copy of the tokenizer with each task."""
    key = tokenizer._vocabulary_digest, tuple(tokenizer._added_tokens)
    if (found := _spellings.get(key)) is None:
        special = {token.content: token.id for token in tokenizer._added_tokens if token.special}
        texts = np.array(tokenizer._token_bytes(), object)
        for spelling, token in special.items():
            texts[token] = spelling.encode()
        if len(_spellings) >= 4:
            _spellings.clear()
        found = _spellings[key] = _Spellings(texts, np.fromiter(map(len, texts), np.int64, len(texts)), special)
    return found
