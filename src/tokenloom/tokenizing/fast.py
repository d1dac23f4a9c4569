"""`gigatoken`, set up so that it either gives the reference's ids for a text or says that it cannot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from tokenloom.arrays import Ints, Ragged
from tokenloom.tokenizing.definition import BYTE_LETTERS, Json, is_byte_level, steps
from tokenloom.tokenizing.framing import join_rows

MAX_CACHE_BYTES = 96 << 20
"""gigatoken remembers every distinct word. Once it has grown by this much, it is built afresh."""

_DISPUTED: tuple[tuple[int, int], ...] = ()


class Unsupported(Exception):
    """gigatoken does not implement this tokenizer."""


class Fast:
    """A gigatoken engine. What it cannot do exactly is given to it as tokens with ids past the vocabulary's end."""

    def __init__(self, definition: Json, vocab_size: int, parse_special: bool) -> None:
        self._vocab_size = vocab_size
        self._json = orjson.dumps(_rewrite(definition, vocab_size, parse_special))
        self._build()

    def encode(self, texts: Sequence[str]) -> tuple[Ragged, Ints]:
        """The ids of each text, and the indices of the texts whose ids must come from the reference instead."""
        if self._grown > MAX_CACHE_BYTES:
            self._build()
        before = _resident_bytes()
        ids = join_rows(list(map(self._backend.encode, texts)), np.dtype(np.uint32))
        self._grown += max(_resident_bytes() - before - 2 * ids.values.nbytes, 0)
        if ids.values.max(initial=0) < self._vocab_size:
            return ids, np.empty(0, np.int64)
        places = np.flatnonzero(ids.values >= self._vocab_size)
        return ids, np.unique(np.searchsorted(ids.offsets, places, side="right") - 1)

    def _build(self) -> None:
        from gigatoken.gigatoken_rs import load_hf_json

        self._backend: Any = None  # Free the old cache first.
        self._grown = 0
        try:
            self._backend = load_hf_json(self._json)
        except (RuntimeError, ValueError) as error:
            raise Unsupported(error) from None


def _resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def _rewrite(definition: Json, vocab_size: int, parse_special: bool) -> Json:
    model = definition["model"]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise Unsupported("it is not plain BPE")
    added = definition.get("added_tokens") or []
    referred = [token["content"] for token in added if token.get("single_word")]
    if not parse_special:
        special = [token["content"] for token in added if token.get("special")]
        added = [token for token in added if not token.get("special")]
        referred += _hiding(special, [token["content"] for token in added])
    added = [token for token in added if not token.get("single_word")]
    result = dict(definition)
    if is_byte_level(definition):
        splitting = list(steps(definition.get("pre_tokenizer")))
        if [step["type"] for step in splitting] == ["ByteLevel"] and not splitting[0].get("use_regex", True):
            raise Unsupported("it does not cut text into words")
        referred += [chr(code) for first, last in _DISPUTED for code in range(first, last + 1)]
        missing = [letter for letter in BYTE_LETTERS.values() if letter not in model["vocab"]]
        result["model"] = model | {
            "vocab": model["vocab"] | {letter: vocab_size + i for i, letter in enumerate(missing)}
        }
        vocab_size += len(missing)
        if _isolates_digits(splitting) and all(digit in model["vocab"] for digit in "0123456789"):
            # An added token cuts the text on both sides, just as that step does.
            result["pre_tokenizer"] = splitting[1]
            added += [_added(digit, model["vocab"][digit], normalized=True) for digit in "0123456789"]
            referred += [
                letter for letter in map(chr, range(0x80, 0x20000)) if letter.isnumeric() and not letter.isalpha()
            ]
    result["added_tokens"] = added + [_added(text, vocab_size + i) for i, text in enumerate(dict.fromkeys(referred))]
    return result


def _isolates_digits(splitting: list[Json]) -> bool:
    if [step["type"] for step in splitting] != ["Digits", "ByteLevel"]:
        return False
    digits, byte_level = splitting
    return bool(
        digits["individual_digits"] and byte_level.get("use_regex", True) and not byte_level["add_prefix_space"]
    )


def _hiding(special: list[str], plain: list[str]) -> list[str]:
    """The special spellings inside which a plain added token could begin. The reference does not look there."""
    whole = tuple(plain)
    starts = {text[:stop] for text in plain for stop in range(1, len(text))}
    return [text for text in special if any(text[i:] in starts or text.startswith(whole, i) for i in range(len(text)))]


def _added(content: str, token_id: int, normalized: bool = False) -> Json:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
    return {"id": token_id, "content": content, "normalized": normalized, **flags}
