"""What the rest of the library asks of a tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from numpy.typing import ArrayLike

from tokenloom.arrays import Ragged
from tokenloom.errors import ConfigError, TokenloomError

SETTINGS_FILE = "tokenloom.json"
"""Among every tokenizer's `_files()`: a JSON object whose "kind" says which class restores them."""

Ranges = Sequence[tuple[int, int]]
"""The start and stop of each of some runs of characters."""


class EnginesDiffer(TokenloomError):
    """The fast engine got some of the input wrong, so its earlier ids are in doubt. `args[0]` says where."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} Text that was encoded before this may have wrong ids too. Set TOKENLOOM_GIGATOKEN=0 in "
            "every process, to use only tokenizers, which is the reference, and run again."
        )


class AddedToken(NamedTuple):
    """A token that is found by its spelling before the text is cut into words."""

    id: int
    content: str
    special: bool = True
    lstrip: bool = False
    """Whether it swallows the white space before it."""
    rstrip: bool = False
    """Whether it swallows the white space after it."""


class Tokenizer(ABC):
    """Text to ids and back. Ids come as `id_dtype(vocab_size)`. An instance can be sent to a worker process."""

    name: str
    """What to call it in messages. Never part of a digest."""
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    _chat_templates: Mapping[str, str] = MappingProxyType({})
    """Jinja texts by name. A lone template is called "default"."""
    _special_tokens: Mapping[str, str] = MappingProxyType({})
    """Spellings by the names that chat templates use, such as "eos_token"."""
    _reads_lines = False
    """Whether it frames each line of a text, blank ones too. Its `InputError` then gives the line within the text."""
    _reference_only = False
    """Whether to leave out the fast engine. A tokenizer that has none ignores this."""

    @property
    def _added_tokens(self) -> Sequence[AddedToken]:
        """The tokens that are found by their spelling, special or not."""
        return ()

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of everything that can change an id, settings included. Stored tokens are reused only under it."""

    @property
    @abstractmethod
    def _vocabulary_digest(self) -> str:
        """A digest of what the ids mean. It is the same however the tokenizer was given or set up."""

    @abstractmethod
    def _encode_documents(self, texts: Sequence[str]) -> Ragged:
        """Each text with the special tokens that the tokenizer adds, ending in exactly one end token if it has one."""

    @abstractmethod
    def _encode_plain(self, texts: Sequence[str]) -> Ragged:
        """Each text with nothing added."""

    def _encode_rendered(self, texts: Sequence[str], literal: Sequence[Ranges] | None = None) -> Ragged:
        """Each text with nothing added and special tokens parsed, except those that touch its `literal` ranges."""
        raise ConfigError(f"The tokenizer {self.name} cannot encode a chat template; use a subword tokenizer.")

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing added."""
        if not isinstance(text, str):
            raise ConfigError(f"encode takes one string, not a {type(text).__name__}. Call it for each text.")
        ids: list[int] = self._encode_plain([text]).values.tolist()
        return ids

    @abstractmethod
    def decode(self, ids: ArrayLike) -> str:
        """The text of `ids`, special tokens spelled out."""

    @abstractmethod
    def _token_bytes(self) -> Sequence[bytes]:
        """The bytes of text that each id stands for; special tokens stand for none."""

    @abstractmethod
    def _files(self) -> dict[str, bytes]:
        """The files, by name, from which `restore_tokenizer` makes this tokenizer again."""
