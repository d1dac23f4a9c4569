"""`manifest.json`: the list of a corpus's files, which is written last and makes a folder a corpus."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypeVar

import orjson
import xxhash

from tokenloom.corpus.digest import RunDigest
from tokenloom.documents import Contents
from tokenloom.errors import ConfigError, CorruptCorpus

MANIFEST = "manifest.json"
UNFINISHED = "UNFINISHED"
"""A file that claims a folder for a corpus until its first manifest is in place."""
FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 1 << 30
NPY_HEADER_BYTES = 128

_SEAL = b'{"format":"tokenloom","version":%d,"checksum":"%b",\n'
_BODY = b'%b,"shards":[\n%b\n],"preparation":%b}'
_COUNTED = ("skipped", "notes")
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
            raise ValueError("a shard's values are too few for its tokens")
        return entry


class Outline(NamedTuple):
    """What a loader must know of all shards before it opens one."""

    documents: list[int]
    tokens: list[int]
    value_bytes: list[int]
    terminated: bool
    masked: bool
    two_sided: bool

    @staticmethod
    def of(shards: list[ShardEntry]) -> Outline:
        """The outline of some shards."""
        return Outline(
            [shard.documents for shard in shards],
            [shard.tokens for shard in shards],
            [shard.columns["values"].size for shard in shards],
            all(shard.terminated for shard in shards),
            any("scored" in shard.columns for shard in shards),
            any("boundaries" in shard.columns for shard in shards),
        )

    @staticmethod
    def from_json(data: Any, shards: int) -> Outline:
        """The outline that a manifest with so many shards states."""
        outline = Outline(**data)
        for counts in outline[:3]:
            if len(counts) != shards or set(map(type, counts)) != {int} or min(counts) < 0 or sum(counts) >= 1 << 62:
                raise ValueError("its outline does not count its shards")
        for flag in outline[3:]:
            _typed(flag, bool)
        if any(size < 2 * tokens for size, tokens in zip(outline.value_bytes, outline.tokens, strict=True)):
            raise ValueError("a shard's values do not match its number of tokens")
        return outline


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
        """The manifest as it is stored: JSON with a line for each shard, so that a reader parses only those it uses."""
        head = {
            "fingerprint": self.fingerprint,
            "contents": asdict(self.contents),
            "tokenizer": {"name": self.tokenizer_name, "files": [list(file) for file in self.tokenizer_files]},
            "skipped": self.skipped,
            "notes": self.notes,
            "outline": Outline.of(self.shards)._asdict(),
        }
        shards = b",\n".join(orjson.dumps(shard.to_json()) for shard in self.shards)
        data = sealed(_BODY % (orjson.dumps(head)[1:-1], shards, orjson.dumps(self.preparation)))
        if len(data) > MAX_MANIFEST_BYTES:
            raise ConfigError(
                f"{len(self.shards):,} shards need a manifest of over {MAX_MANIFEST_BYTES:,} bytes, the limit. Prepare "
                "the inputs as several corpora."
            )
        return data


def sealed(body: bytes) -> bytes:
    """A manifest, from all its lines but the first."""
    return _SEAL % (FORMAT_VERSION, xxhash.xxh3_128_hexdigest(body).encode()) + body


class ManifestFile:
    """A stored manifest whose checksum is right. A shard's line is parsed when it is asked for."""

    def __init__(self, data: bytes, location: str) -> None:
        self._location = location
        with self._parsing():
            start = data.find(b"\n") + 1
            digest = xxhash.xxh3_128_hexdigest(memoryview(data)[start:]).encode()
            if data[:start] != _SEAL % (FORMAT_VERSION, digest):
                self._refuse(data)
            _, first, *self._lines, self._last = data.split(b"\n")
            head = orjson.loads(b"{%b]}" % first)
            self.contents, self.fingerprint = _contents(head["contents"]), _typed(head["fingerprint"], str)
            self.outline = Outline.from_json(head["outline"], len(self._lines))
            name, self.tokenizer_files = head["tokenizer"]["name"], list(map(_stored_file, head["tokenizer"]["files"]))
            self.tokenizer_name = None if name is None else _typed(name, str)
            self.skipped, self.notes = ({key: _count(n) for key, n in head[name].items()} for name in _COUNTED)

    def shard(self, number: int) -> ShardEntry:
        """One shard's entry."""
        with self._parsing():
            entry = ShardEntry.from_json(orjson.loads(self._lines[number].removesuffix(b",")))
            if (entry.documents, entry.tokens) != (self.outline.documents[number], self.outline.tokens[number]):
                raise ValueError("a shard differs from the outline")
            if self.contents.kind == "pairs" and "boundaries" not in entry.columns:
                raise ValueError("a shard of pairs lacks its boundaries")
            return entry

    def whole(self) -> Manifest:
        """All of it, parsed."""
        shards = list(map(self.shard, range(len(self._lines))))
        with self._parsing():
            preparation = _typed(orjson.loads(b"{" + self._last.removeprefix(b"],"))["preparation"], dict)
        tokenizer = self.tokenizer_name, self.tokenizer_files
        return Manifest(self.contents, self.fingerprint, shards, *tokenizer, self.skipped, self.notes, preparation)

    def _refuse(self, data: bytes) -> None:
        stated = re.match(rb'\s*{\s*"format":\s*"tokenloom",\s*"version":\s*(\d{1,9})', data)
        if stated and int(stated[1]) > FORMAT_VERSION:
            raise CorruptCorpus(
                f"{self._location}/{MANIFEST} has format version {int(stated[1])}, and this tokenloom reads version "
                f"{FORMAT_VERSION}. Upgrade tokenloom."
            )
        raise ValueError("its checksum does not match" if stated else "it does not begin as a manifest does")

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise CorruptCorpus(
                f"{self._location}/{MANIFEST} is damaged or is not tokenloom's ({cause}). "
                "Restore it from a copy, or prepare the corpus again in a new folder."
            ) from None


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
