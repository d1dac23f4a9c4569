"""`manifest.json`: the list of a corpus's files, which is written last and makes a folder a corpus."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypeVar

import orjson

from tokenloom.corpus.digest import RunDigest, digest_json
from tokenloom.documents import Contents
from tokenloom.errors import CorruptCorpus

MANIFEST = "manifest.json"
UNFINISHED = "UNFINISHED"
"""A file that claims a folder for a corpus until its first manifest is in place."""
FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 1 << 30
NPY_HEADER_BYTES = 128

_STORED_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?", re.ASCII)
_DTYPES = {
    "tokens": ("uint16", "uint32"),
    "pairs": ("uint16", "uint32"),
    "vectors": ("float16", "bfloat16", "float32", "float64"),
}
_T = TypeVar("_T")


class StoredFile(NamedTuple):
    """A file of the corpus: its path inside the folder, its size and its XXH3-128 hash."""

    name: str
    size: int
    hash: str


@dataclass(frozen=True)
class ShardEntry:
    """One shard. `columns` has "values" and "offsets", and "scored", "boundaries" and "table" where they apply."""

    documents: int
    tokens: int
    terminated: bool
    """Whether every document ends in the end token."""
    digests: tuple[RunDigest, ...]
    columns: dict[str, StoredFile]

    def to_json(self) -> dict[str, Any]:
        """The entry as JSON-ready data."""
        return {
            "documents": self.documents,
            "tokens": self.tokens,
            "terminated": self.terminated,
            "digests": [list(digest) for digest in self.digests],
            "columns": {column: list(file) for column, file in self.columns.items()},
        }

    @staticmethod
    def from_json(data: Any) -> ShardEntry:
        """The reverse of `to_json`."""
        entry = ShardEntry(
            _count(data["documents"]),
            _count(data["tokens"]),
            _typed(data["terminated"], bool),
            tuple(RunDigest(_typed(value, int), _count(length)) for value, length in data["digests"]),
            {column: _stored_file(file) for column, file in data["columns"].items()},
        )
        if entry.columns["offsets"].size != NPY_HEADER_BYTES + 8 * (entry.documents + 1):
            raise ValueError("a shard's offsets do not match its number of documents")
        if entry.columns["values"].size < NPY_HEADER_BYTES + 2 * entry.tokens:
            raise ValueError("a shard's values do not match its number of tokens")
        return entry


@dataclass(frozen=True)
class Manifest:
    """Everything that is known of a corpus without opening a shard."""

    contents: Contents
    fingerprint: str
    shards: list[ShardEntry]
    tokenizer_name: str | None = None
    tokenizer_files: list[StoredFile] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    """Records that gave no document, by reason."""
    notes: dict[str, int] = field(default_factory=dict)
    """What else was counted while preparing, such as content that a chat template left out."""
    preparation: dict[str, Any] = field(default_factory=dict)
    """What `prepare` needs to tell which work it can reuse. Readers ignore it."""

    def files(self) -> list[StoredFile]:
        """Every file that belongs to the corpus, the manifest aside."""
        return [*self.tokenizer_files, *(file for shard in self.shards for file in shard.columns.values())]

    def to_bytes(self) -> bytes:
        """The manifest as it is stored."""
        body = {
            "format": "tokenloom",
            "version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "contents": asdict(self.contents),
            "tokenizer": {"name": self.tokenizer_name, "files": [list(file) for file in self.tokenizer_files]},
            "skipped": self.skipped,
            "notes": self.notes,
            "shards": [shard.to_json() for shard in self.shards],
            "preparation": self.preparation,
        }
        return orjson.dumps({**body, "checksum": digest_json(body)})

    @staticmethod
    def from_bytes(data: bytes, location: str) -> Manifest:
        """Parse and check a stored manifest. `location` names the corpus in errors."""
        try:
            return _parse(orjson.loads(data), location)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise CorruptCorpus(
                f"{location}/{MANIFEST} is damaged or is not tokenloom's ({cause}). "
                "Restore it from a copy, or prepare the corpus again in a new folder."
            ) from None


def _parse(body: Any, location: str) -> Manifest:
    if body["format"] != "tokenloom":
        raise ValueError("it names another format")
    if body["version"] != FORMAT_VERSION:
        raise CorruptCorpus(
            f"{location}/{MANIFEST} has format version {body['version']!r}, and this tokenloom reads version "
            f"{FORMAT_VERSION}. Upgrade tokenloom."
        )
    if body.pop("checksum") != digest_json(body):
        raise ValueError("its checksum does not match")
    shards = [ShardEntry.from_json(shard) for shard in body["shards"]]
    _count(sum(shard.tokens + shard.documents for shard in shards))
    contents, name = _contents(body["contents"]), body["tokenizer"]["name"]
    if contents.kind == "pairs" and not all("boundaries" in shard.columns for shard in shards):
        raise ValueError("a shard of pairs lacks its boundaries")
    if not shards:
        raise ValueError("it lists no shards")
    return Manifest(
        contents,
        _typed(body["fingerprint"], str),
        shards,
        None if name is None else _typed(name, str),
        [_stored_file(file) for file in body["tokenizer"]["files"]],
        {reason: _count(count) for reason, count in body["skipped"].items()},
        {reason: _count(count) for reason, count in body["notes"].items()},
        _typed(body["preparation"], dict),
    )


def _contents(data: Any) -> Contents:
    contents = Contents(**data)
    if contents.dtype not in _DTYPES[contents.kind] or (contents.kind == "vectors") != bool(contents.width):
        raise ValueError(f"{contents.kind} cannot have the type {contents.dtype!r} and the width {contents.width!r}")
    for number in (contents.vocab_size, contents.pad_id, contents.eos_id, contents.width):
        if number is not None and _count(number) > 1 << 32:
            raise ValueError(f"{number} is out of range")
    return contents


def _stored_file(data: Any) -> StoredFile:
    name, size, digest = data
    if not _STORED_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a file inside the corpus")
    return StoredFile(name, _count(size), _typed(digest, str))


def _typed(value: Any, kind: type[_T]) -> _T:
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} is no {kind.__name__}")
    return value


def _count(value: Any) -> int:
    if not 0 <= _typed(value, int) < 1 << 62:
        raise ValueError(f"{value} is out of range")
    return int(value)
