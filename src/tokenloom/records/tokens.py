"""Ids that are already tokenized."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import MAX_IDS, Array, Bools, id_dtype
from tokenloom.documents import Contents, Documents
from tokenloom.records.lookup import MISSING, require_name, required, values_of, wrong_type
from tokenloom.records.protocol import BadRecord, Record, Tally, scored_documents
from tokenloom.sources import Reading, RecordBatch
from tokenloom.tokenizing.protocol import Tokenizer

_UNSCORED = -100


@dataclass(frozen=True)
class Tokens(Record):
    """The ids in `field` are one document, exactly as given. No tokenizer is needed.

    A token is scored unless the record's `labels` has -100 there, or one of its `masks` has 0. Those fields are used
    where a record has them; `labels=None` and `masks=()` ignore them.
    """

    field: str = "input_ids"
    _: KW_ONLY
    labels: str | None = "labels"
    masks: tuple[str, ...] = ("loss_mask", "completion_mask", "assistant_masks", "attention_mask")

    def __post_init__(self) -> None:
        masks: Any = self.masks
        object.__setattr__(self, "masks", tuple(masks) if isinstance(masks, list | tuple) else (masks,))
        require_name("field", self.field)
        if self.labels is not None:
            require_name("labels", self.labels)
        for name in self.masks:
            require_name("masks", name)

    def _scoring_fields(self) -> tuple[str, ...]:
        return self.masks if self.labels is None else (self.labels, *self.masks)

    def _reading(self, tokenizer: Tokenizer | None) -> Reading:
        return Reading((self.field, *self._scoring_fields()))

    def _contents(self, tokenizer: Tokenizer | None) -> Contents:
        return Contents("uint16") if tokenizer is None else super()._contents(tokenizer)

    def _encode(self, batch: RecordBatch, tokenizer: Tokenizer | None, tally: Tally) -> tuple[list[int], Documents]:
        given = required(batch, self.field, tally, arrays=True)
        scoring = {name: values_of(batch, name, arrays=True) for name in self._scoring_fields()}

        def document(row: int) -> tuple[Array, Bools | None]:
            ids = as_ids(self.field, given[row], MAX_IDS if tokenizer is None else tokenizer.vocab_size)
            scored = None
            for name, values in scoring.items():
                if values[row] is not MISSING and values[row] is not None:
                    mask = self._scored(name, values[row], ids)
                    scored = mask if scored is None else scored & mask
            if not len(ids) or (scored is not None and not scored.any()):
                raise BadRecord("nothing_to_score", "The record has no token to score. Remove it, or mend its mask.")
            return ids, scored

        parts = tally.convert(zip(given, given, strict=True), document)
        size = tokenizer.vocab_size if tokenizer else max((int(ids.max()) + 1 for ids, _ in parts.values()), default=1)
        return list(parts), scored_documents(list(parts.values()), id_dtype(size))

    def _scored(self, name: str, value: Any, ids: Array) -> Bools:
        numbers = _numbers(name, value, "iu" if name == self.labels else "iubf")
        if len(numbers) != len(ids):
            sizes = f"{name!r} has {len(numbers):,} values and {self.field!r} has {len(ids):,}"
            raise BadRecord("length_mismatch", f"The field {sizes}. Give one value for each id.")
        if name == self.labels:
            scored, expected, rule = numbers != _UNSCORED, ids, "A label is its own id, not shifted, or -100."
        else:
            scored, expected, rule = numbers != 0, np.ones(1, np.uint8), "A mask holds 0 and 1 only."
        if len(wrong := np.flatnonzero(scored & (numbers != expected))):
            raise BadRecord("bad_mask", f"The field {name!r} has {numbers[wrong[0]]} at position {wrong[0]}. {rule}")
        return np.asarray(scored)


def as_ids(name: str, value: Any, vocab_size: int) -> Array:
    """`value` as an array, if it is a list of integers from 0 to below `vocab_size`."""
    ids = _numbers(name, value, "iu")
    if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < vocab_size:
        found = ids.min() if ids.min() < 0 else ids.max()
        raise BadRecord(
            "id_out_of_range",
            f"The field {name!r} has the id {found}, outside 0 to {vocab_size - 1:,}. Check which tokenizer made it.",
        )
    return ids


def _numbers(name: str, value: Any, kinds: str) -> Array:
    # NumPy would read True among integers as 1.
    hides_flags = "b" not in kinds and isinstance(value, list | tuple) and bool in set(map(type, value))
    try:
        numbers = np.asarray(value if hasattr(value, "__array__") or isinstance(value, list | tuple | range) else None)
    except (ValueError, TypeError):
        numbers = np.asarray(None)
    if hides_flags or numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in kinds):
        raise wrong_type(name, value, "a flat list of integers")
    return numbers
