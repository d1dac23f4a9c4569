"""Encode batches with gigatoken while it agrees with the reference, and with the reference otherwise."""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np
import orjson

from tokenloom.arrays import Array, Ragged, id_dtype, offsets_of
from tokenloom.errors import TokenloomWarning
from tokenloom.tokenizing.definition import added_tokens
from tokenloom.tokenizing.fast import Fast, Unsupported
from tokenloom.tokenizing.framing import join_rows, replace_rows
from tokenloom.tokenizing.long_text import PIECE, encode_long
from tokenloom.tokenizing.probes import probe_texts
from tokenloom.tokenizing.reference import Reference

_GROUP = 1 << 19
"""Characters given to an engine at once, which bounds its working memory."""
_FIRST_SAMPLE = 1 << 14
_SAMPLE = 1 << 10
_SAMPLE_SHARE = 1 / 2048
"""After the first characters, this share of the input is also given to the reference, which is 50 times slower."""


class Engine:
    """The engines of one tokenizer, each built on first use."""

    def __init__(self, name: str, definition: bytes, vocab_size: int) -> None:
        self._name, self._definition, self._vocab_size = name, definition, vocab_size
        self._dtype = id_dtype(vocab_size)
        self._fast: dict[bool, Fast | None] = {}
        self._allowance = float(_FIRST_SAMPLE)
        self._lock = threading.Lock()

    @cached_property
    def reference(self) -> Reference:
        """The `tokenizers` library's engine."""
        return Reference(self._name, self._definition)

    def encode(self, texts: Sequence[str], parse_special: bool) -> Ragged:
        """The ids of each text, with nothing added."""
        values, lengths = [np.empty(0, self._dtype)], [np.empty(0, np.int64)]
        with self._lock:
            for group in _groups(texts):
                if len(group[0]) > 2 * PIECE:
                    runs = encode_long(group[0], lambda piece: self._encode_group([piece], parse_special).values)
                    values += runs
                    lengths.append(np.array([sum(map(len, runs))]))
                else:
                    ids = self._encode_group(group, parse_special)
                    values.append(ids.values)
                    lengths.append(np.diff(ids.offsets))
        return Ragged(np.concatenate(values), offsets_of(np.concatenate(lengths)))

    def encode_parts(self, parts: Sequence[str | int]) -> Array:
        """The ids of one text, given as literal runs and the ids of the special tokens between them.

        Encoding the runs one by one would be wrong for tokenizers that mark the start of a text, or whose special
        tokens swallow white space. So the special tokens get second spellings that no text can know.
        """
        with self._lock:
            reference, aliases, true_ids = self._aliased
            text = "".join(part if isinstance(part, str) else aliases[part] for part in parts)
            text.encode()
            return true_ids.take(np.concatenate(encode_long(text, lambda piece: reference.encode([piece], False)[0])))

    @cached_property
    def _aliased(self) -> tuple[Reference, dict[int, str], Array]:
        definition, secret = orjson.loads(self._definition), os.urandom(16).hex()
        special = [token for token in definition["added_tokens"] if token.get("special")]
        aliases = {token["id"]: f"<{secret}{token['id']}>" for token in special}
        definition["added_tokens"] += [
            token | {"id": self._vocab_size + place, "content": aliases[token["id"]], "special": False}
            for place, token in enumerate(special)
        ]
        reference = Reference(self._name, orjson.dumps(definition))
        true_ids = np.arange(self._vocab_size + len(special))
        true_ids[[reference.find(alias) for alias in aliases.values()]] = list(aliases)
        return reference, aliases, true_ids

    def _encode_group(self, texts: Sequence[str], parse_special: bool) -> Ragged:
        try:
            if parse_special not in self._fast:
                self._start(parse_special)
            self._check(self._sample(texts), parse_special)
            fast = self._fast[parse_special]
            if fast is None:
                return join_rows(self.reference.encode(texts, parse_special), self._dtype)
            ids, referred = fast.encode(texts)
            rows = self.reference.encode([texts[index] for index in referred], parse_special) if len(referred) else []
            values, offsets = replace_rows(ids, dict(zip(referred.tolist(), rows, strict=True)))
            return Ragged(values.astype(self._dtype, copy=False), offsets)
        except (TypeError, ValueError):
            for text in texts:
                str.encode(text)  # Both libraries report a lone surrogate as a wrong type.
            raise

    def _start(self, parse_special: bool) -> None:
        definition = orjson.loads(self._definition)
        probes = probe_texts(added_tokens(definition))
        try:
            fast = Fast(definition, self._vocab_size, parse_special)
        except Unsupported:
            self._fast[parse_special] = None
            return
        del definition  # The reference can then reuse its memory.
        self._fast[parse_special] = fast if self._agrees(fast, probes, parse_special) else None

    def _check(self, texts: Sequence[str], parse_special: bool) -> None:
        fast = self._fast[parse_special]
        if fast and texts and not self._agrees(fast, texts, parse_special):
            self._fast[parse_special] = None

    def _agrees(self, fast: Fast, texts: Sequence[str], parse_special: bool) -> bool:
        (values, offsets), referred = fast.encode(texts)
        for index in sorted(set(range(len(texts))) - set(referred.tolist())):
            expected = self.reference.encode([texts[index]], parse_special)[0]
            if not np.array_equal(values[offsets[index] : offsets[index + 1]], expected):
                warnings.warn(
                    f"gigatoken and tokenizers give different ids for {texts[index][:60]!r} with the tokenizer "
                    f"{self._name}. Going on with tokenizers, which is the reference and is slower.",
                    TokenloomWarning,
                    stacklevel=2,
                )
                return False
        return True

    def _sample(self, texts: Sequence[str]) -> list[str]:
        """Excerpts from across `texts`, as many as the input so far has paid for."""
        self._allowance += sum(map(len, texts)) * _SAMPLE_SHARE
        count = min(int(self._allowance // _SAMPLE), len(texts))
        chosen = [texts[(2 * place + 1) * len(texts) // (2 * count)] for place in range(count)]
        excerpts = [text[max(len(text) - _SAMPLE, 0) // 2 :][:_SAMPLE] for text in chosen]
        self._allowance -= sum(len(excerpt) + 64 for excerpt in excerpts)
        return excerpts


@lru_cache(maxsize=4)
def shared_engine(name: str, definition: bytes, vocab_size: int) -> Engine:
    """This process's engine for a definition, so that a tokenizer sent with every task is built once."""
    return Engine(name, definition, vocab_size)


def _groups(texts: Sequence[str]) -> Iterator[list[str]]:
    """Runs of texts of about `_GROUP` characters. A long text is alone in its run."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    long = np.flatnonzero(lengths > 2 * PIECE)
    # An empty text takes memory too.
    full = np.flatnonzero(np.diff(np.cumsum(lengths + 16) // _GROUP)) + 1
    edges = sorted({0, len(texts), *full.tolist(), *long.tolist(), *(long + 1).tolist()})
    for start, stop in pairwise(edges):
        yield list(texts[start:stop])
