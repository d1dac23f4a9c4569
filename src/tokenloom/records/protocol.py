"""What preparing and streaming ask of a record type, and the parts that record types are built from."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from tokenloom.arrays import Array, Bools, Ragged, id_dtype, offsets_of
from tokenloom.documents import Contents, Documents
from tokenloom.errors import ConfigError, InputError
from tokenloom.sources import Reading, RecordBatch
from tokenloom.tokenizing.protocol import Tokenizer

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class BadRecord(Exception):
    """Raised for one record that can give no document. `reason` is a short name to count it under."""

    def __init__(self, reason: str, message: str) -> None:
        self.reason, self.message = reason, message


class Fault(NamedTuple):
    """A bad record, by its place in the batch."""

    row: int
    reason: str
    message: str


@dataclass
class Tally:
    """What became of a batch's records, besides documents."""

    faults: list[Fault] = field(default_factory=list)
    """Bad records, which stop the run or are skipped as `on_error` says."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Sound records that give no document, by reason."""
    notes: Counter[str] = field(default_factory=Counter)
    """Anything else that the user should be able to count."""

    def convert(self, items: Iterable[tuple[int, _In]], function: Callable[[_In], _Out]) -> dict[int, _Out]:
        """Apply `function` to each (row, item), and note the rows for which it raises `BadRecord`."""
        results = {}
        for row, item in items:
            try:
                results[row] = function(item)
            except BadRecord as bad:
                self.faults.append(Fault(row, bad.reason, bad.message))
        return results

    def tokenize(self, texts: dict[int, str], encode: Callable[[Sequence[str]], Ragged]) -> tuple[list[int], Ragged]:
        """Encode texts, by row, in one call. Those that the tokenizer refuses become faults."""

        def accepted(text: str) -> str:
            try:
                encode([text])
            except InputError as error:
                raise BadRecord("cannot_encode", error.message) from None
            return text

        try:
            return list(texts), encode(list(texts.values()))
        except InputError:
            texts = self.convert(texts.items(), accepted)
            return list(texts), encode(list(texts.values()))


class Record(ABC):
    """A record type is a frozen dataclass, whose fields are all the settings that its documents depend on."""

    @abstractmethod
    def _reading(self, tokenizer: Tokenizer | None) -> Reading:
        """What to read."""

    def _contents(self, tokenizer: Tokenizer | None) -> Contents:
        """What the documents hold. This is called first, so it is the place to refuse a tokenizer."""
        if tokenizer is None:
            raise ConfigError(
                f"{type(self).__name__} records need a tokenizer. Give one: a hub name such as "
                "'openai-community/gpt2', a folder, a tokenizer.json, or 'bytes'."
            )
        size = tokenizer.vocab_size
        return Contents(id_dtype(size).name, size, tokenizer.pad_id, tokenizer.eos_id, tokenizer._vocabulary_digest)

    @abstractmethod
    def _encode(self, batch: RecordBatch, tokenizer: Tokenizer | None, tally: Tally) -> tuple[list[int], Documents]:
        """The batch's documents, without a table, and the row that each came from. Other rows go into `tally`."""


def scored_documents(parts: Sequence[tuple[Array, Bools | None]], dtype: np.dtype[np.generic]) -> Documents:
    """Documents from the ids and the loss mask of each. The ids must fit `dtype`."""
    values = np.concatenate([np.empty(0, dtype), *(ids for ids, _ in parts)], dtype=dtype, casting="unsafe")
    mask = None
    if any(scored is not None for _, scored in parts):
        mask = np.concatenate([np.ones(len(ids), bool) if scored is None else scored for ids, scored in parts])
    return Documents(values, offsets_of([len(ids) for ids, _ in parts]), mask)
