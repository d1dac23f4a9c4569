"""Takes the files that a preset needs out of a zip or tar archive.

Nothing is written under a path that the archive chose: only regular files that match a pattern are copied, each to the
pattern's own folder.
"""

import gzip
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from tokenloom.errors import InputError

MAX_MEMBERS = 10_000


class _Member(NamedTuple):
    name: str
    size: int
    is_file: bool
    open: Callable[[], Any]


class _Refused(Exception):
    pass


def is_archive(path: Path) -> bool:
    """Whether a file is named as an archive, or starts as one."""
    with path.open("rb") as file:
        return path.suffix.lower() in (".zip", ".tar", ".tgz", ".gz") or file.read(4).startswith(
            (b"PK\3\4", b"\x1f\x8b")
        )


def unpack(archive: Path, patterns: Sequence[str], max_bytes: int, folder: Path) -> None:
    """Copy the members whose paths end as one of `patterns` into `folder`."""
    try:
        with archive.open("rb") as file, closing(_members(file, max_bytes)) as members:
            total = 0
            for number, member in enumerate(members):
                path = PurePosixPath(member.name.replace("\\", "/"))
                if path.is_absolute() or ".." in path.parts:
                    raise _Refused(f"holds {member.name!r:.200}, which lies outside its folder")
                if number >= MAX_MEMBERS:
                    raise _Refused(f"holds more than {MAX_MEMBERS:,} files")
                if (total := total + member.size) > max_bytes:
                    raise _Refused(_too_large(max_bytes))
                if member.is_file and (pattern := next(filter(path.match, patterns), None)):
                    _copy(member, folder / PurePosixPath(pattern).parent / path.name)
    except _Refused as fault:
        raise InputError(f"This archive {fault}. Give the official archive, or a folder.", str(archive)) from None
    except (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError) as error:
        message = f"This is not a whole zip or tar archive ({error}). Fetch it again, or give a folder."
        raise InputError(message, str(archive)) from None


def _copy(member: _Member, target: Path) -> None:
    if target.exists():
        raise _Refused(f"holds more than one {target.name!r}")
    target.parent.mkdir(exist_ok=True)
    with member.open() as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy, 1 << 20)


def _members(file: IO[bytes], max_bytes: int) -> Any:
    signature = file.read(2)
    file.seek(0)
    if signature == b"PK":
        return _zip_members(file)
    return _tar_members(_Limited(gzip.open(file) if signature == b"\x1f\x8b" else file, max_bytes))


def _zip_members(file: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            # Only these two methods are sure to stop at the size that a member declares.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise _Refused("is compressed by a method other than deflate")
            is_file = not info.is_dir() and not stat.S_ISLNK(info.external_attr >> 16)
            yield _Member(info.filename, info.file_size, is_file, partial(archive.open, info))


def _tar_members(stream: Any) -> Iterator[_Member]:
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
        for info in archive:
            yield _Member(info.name, info.size, info.isfile(), partial(archive.extractfile, info))
    while stream.read(1 << 20):  # The checksum of gzip data comes at its end.
        pass


class _Limited:
    """Counts what a tar archive expands to, headers included."""

    def __init__(self, stream: Any, max_bytes: int) -> None:
        self._stream, self._max_bytes = stream, max_bytes

    def read(self, size: int) -> Any:
        if self._stream.tell() > self._max_bytes:
            raise _Refused(_too_large(self._max_bytes))
        return self._stream.read(size)


def _too_large(max_bytes: int) -> str:
    return f"expands to more than {max_bytes:,} bytes, far more than this preset"
