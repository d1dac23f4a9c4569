"""What the rest of the library asks of a tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from numpy.typing import ArrayLike

from tokenloom.arrays import Ragged


class Tokenizer(ABC):
    """Text to ids and back. Ids come as `id_dtype(vocab_size)`. An instance can be sent to a worker process."""

    name: str
    """What to call it in messages. Never part of a digest."""
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of everything that can change an id, settings included. Stored tokens are reused only under it."""

    @property
    @abstractmethod
    def vocabulary_digest(self) -> str:
        """A digest of what the ids mean. It is the same however the tokenizer was given or set up."""

    @abstractmethod
    def encode_documents(self, texts: Sequence[str]) -> Ragged:
        """Each text with the special tokens that the tokenizer adds, ending in exactly one end token if it has one."""

    @abstractmethod
    def encode_plain(self, texts: Sequence[str]) -> Ragged:
        """Each text with nothing added."""

    @abstractmethod
    def decode(self, ids: ArrayLike) -> str:
        """The text of `ids`, special tokens spelled out."""

    @abstractmethod
    def token_bytes(self) -> Sequence[bytes]:
        """The bytes of text that each id stands for; special tokens stand for none."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files, by name, from which `restore_tokenizer` makes this tokenizer again."""
