"""The life of an output folder: claim it, note work as it is finished, commit, and clear away what is left over."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import orjson

from tokenloom.corpus.folder import Folder
from tokenloom.corpus.manifest import MANIFEST, UNFINISHED, Manifest, ShardEntry, StoredFile
from tokenloom.corpus.writing import sync_shard, write_manifest
from tokenloom.errors import ConfigError, CorruptCorpus, TokenloomError
from tokenloom.preparing.work import Outcome
from tokenloom.sources.files import is_url

_LOCK = ".tokenloom.lock"
_HARMLESS = {"lost+found", ".DS_Store", ".gitkeep", ".gitignore"}
_JOURNAL = re.compile(r"journal-[0-9a-f]{32}\.jsonl")
_SHARD_FILE = re.compile(r"[0-9a-f]{32}\.[a-z]+\.(npy|arrow)")
_TOKENIZER = re.compile(r"tokenizer-[0-9a-f]{12}")
_PARTIAL = re.compile(r"(.+)\.[0-9a-f]{8}\.partial")


class CannotWrite(TokenloomError, OSError):
    """The output folder is full or read-only."""


class Output:
    """A folder that is empty, missing, or already tokenloom's. Any other is refused untouched."""

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or is_url(os.fspath(path)):
            raise ConfigError(f"output={path!r} is not a folder on this machine; give a path such as 'corpus'.")
        self.folder = Folder(os.fspath(path))
        self.root = self.folder.root
        self._journal = self.root / f"journal-{uuid.uuid4().hex}.jsonl"
        if os.path.lexists(self.root) and not self.root.is_dir():
            raise ConfigError(f"The output {self.root} is not a folder. Give a new or empty folder.")
        names = set(self._names()) - _HARMLESS
        if names and not (self._has_our_manifest() if MANIFEST in names else names & {UNFINISHED, _LOCK}):
            raise ConfigError(
                f"The output {self.root} is not a corpus and is not empty: it holds {', '.join(sorted(names)[:3])}. "
                "Nothing was changed. Give a new or empty folder."
            )

    def manifest(self) -> Manifest | None:
        """The manifest of the corpus that is there now."""
        return self.folder.manifest() if (self.root / MANIFEST).exists() else None

    def has(self, files: list[StoredFile]) -> bool:
        """Whether all these files are there at their full size."""
        try:
            return all(map(self.folder.path, files))
        except CorruptCorpus:
            return False

    def is_settled(self) -> bool:
        """Whether no run is under way or has left work behind."""
        return not any(name == UNFINISHED or _JOURNAL.fullmatch(name) for name in self._names())

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only process that writes here, waiting for any other. The system frees the lock of one that dies."""
        from filelock import FileLock

        try:
            self.root.mkdir(parents=True, exist_ok=True)
            if not (self.root / MANIFEST).exists():
                (self.root / UNFINISHED).touch()
            lock = FileLock(self.root / _LOCK).acquire()
        except OSError as error:
            raise self._cannot_write(error) from None
        try:
            with lock:
                yield
        except OSError as error:
            refused = isinstance(error, PermissionError) and str(error.filename).startswith(str(self.root))
            if not refused and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
                raise
            raise self._cannot_write(error) from error

    def note(self, settings: str | None, outcome: Outcome) -> None:
        """Make finished work safe, and record it for a rerun with the same settings to find."""
        for shard in outcome.shards:
            sync_shard(self.root, shard)
        if settings is None:
            return
        entry = [settings, outcome.parts_json(), [shard.to_json() for shard in outcome.shards]]
        with self._journal.open("ab") as journal:
            journal.write(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))

    def finished_work(self, settings: str) -> Iterator[Outcome]:
        """What stopped runs and the present corpus made under these settings, where its files are whole."""
        for outcome in self._recorded(settings):
            if self.has([file for shard in outcome.shards for file in shard.columns.values()]):
                yield outcome

    def commit(self, manifest: Manifest) -> None:
        """Put the new corpus in place of the old."""
        if manifest != self.manifest():
            write_manifest(self.root, manifest)
        used = {name for file in manifest.files() for name in (file.name, file.name.partition("/")[0])}
        for name in self._names("shards"):
            if _SHARD_FILE.fullmatch(_PARTIAL.sub(r"\1", name)) and f"shards/{name}" not in used:
                (self.root / "shards" / name).unlink(missing_ok=True)
        # Journals go last: while one is there, the next run knows that it has something to clear away.
        for name in sorted(self._names(), key=lambda name: bool(_JOURNAL.fullmatch(name))):
            if _TOKENIZER.fullmatch(name) and name not in used:
                shutil.rmtree(self.root / name)
            elif _TOKENIZER.fullmatch(name):
                for partial in filter(_PARTIAL.fullmatch, self._names(name)):
                    (self.root / name / partial).unlink()
            elif name == UNFINISHED or _JOURNAL.fullmatch(name) or (_PARTIAL.fullmatch(name) and MANIFEST in name):
                (self.root / name).unlink(missing_ok=True)

    def _recorded(self, settings: str) -> Iterator[Outcome]:
        for name in filter(_JOURNAL.fullmatch, self._names()):
            for line in (self.root / name).read_bytes().splitlines():
                with suppress(ValueError):  # A kill or a full disk may have cut the line.
                    made_under, parts, shards = orjson.loads(line)
                    if made_under == settings:
                        yield Outcome.from_json(parts, list(map(ShardEntry.from_json, shards)))
        if (manifest := self.manifest()) and manifest.preparation.get("settings") == settings:
            shards = iter(manifest.shards)
            for count, parts in manifest.preparation["units"]:
                yield Outcome.from_json(parts, list(islice(shards, count)))

    def _names(self, inside: str = "") -> list[str]:
        return os.listdir(self.root / inside) if (self.root / inside).is_dir() else []

    def _has_our_manifest(self) -> bool:
        if not (self.root / MANIFEST).is_file():
            return False
        with (self.root / MANIFEST).open("rb") as file:
            return (self.root / _LOCK).exists() or bool(re.search(rb'"format":\s*"tokenloom"', file.read(4096)))

    def _cannot_write(self, error: OSError) -> CannotWrite:
        failure = CannotWrite(
            f"{self.root} cannot be written to ({error.strerror}). Any corpus that was there is whole, and finished "
            "work is kept. Make room or get access and run again, or give another folder."
        )
        failure.errno = error.errno
        return failure


def preparation_of(settings: str | None, outcomes: list[Outcome]) -> dict[str, Any]:
    """What a manifest keeps of the work that made it."""
    units = [[len(outcome.shards), outcome.parts_json()] for outcome in outcomes]
    return {} if settings is None else {"settings": settings, "units": units}
