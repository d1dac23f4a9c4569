"""Plain text."""

from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np

from tokenloom.checks import require_flags
from tokenloom.documents import Documents
from tokenloom.records.lookup import as_text, require_name, required
from tokenloom.records.protocol import Record, Tally
from tokenloom.sources import Reading, RecordBatch
from tokenloom.tokenizing.protocol import Tokenizer


@dataclass(frozen=True)
class Text(Record):
    """The text in `field` is one document, and all of it is scored.

    `split` makes a record of each "file", "line" or "paragraph" of a text file. Blank lines and files are no records
    unless `keep_blank` is set. An empty string in a record gives the tokenizer's special tokens alone; a text that
    gives no token at all is counted in `corpus.skipped`.
    """

    field: str = "text"
    split: str = "file"
    _: KW_ONLY
    keep_blank: bool = False

    def __post_init__(self) -> None:
        require_name("field", self.field)
        require_flags(keep_blank=self.keep_blank)
        self._reading(None)

    def _reading(self, tokenizer: Tokenizer | None) -> Reading:
        return Reading((self.field,), self.field, self.split, self.keep_blank)

    def _encode(self, batch: RecordBatch, tokenizer: Tokenizer | None, tally: Tally) -> tuple[list[int], Documents]:
        assert tokenizer is not None
        texts = tally.convert(required(batch, self.field, tally).items(), partial(as_text, self.field))
        rows, (values, offsets) = tally.tokenize(texts, tokenizer.encode_documents)
        kept = np.flatnonzero(np.diff(offsets))
        if len(kept) < len(rows):
            tally.dropped["no_tokens"] += len(rows) - len(kept)
            rows, offsets = [rows[index] for index in kept], np.append(offsets[kept], offsets[-1])
        return rows, Documents(values, offsets)
