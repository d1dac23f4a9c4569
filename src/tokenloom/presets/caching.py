"""Lets several processes fill one cache."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenloom.errors import ConfigError


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only process that makes `path`, waiting for any other. The system frees the lock of one that dies."""
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire()
    except OSError as error:
        raise ConfigError(
            f"The cache {path.parent} cannot be written to ({error.strerror}). Give another folder as cache_dir, "
            "or set TOKENLOOM_CACHE."
        ) from None
    with lock:
        yield


def filled(folder: Path, fill: Callable[[Path], None]) -> Path:
    """`folder`, which appears once `fill` has written all of it."""
    with locked(folder):
        if not folder.is_dir():
            partial = folder.with_name(f"{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
