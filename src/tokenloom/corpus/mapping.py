"""Maps a file into memory without keeping it open, so that thousands of shards fit under any limit on open files."""

import ctypes
import mmap
import os
import sys
import weakref
from functools import cache
from pathlib import Path

import numpy as np

from tokenloom.arrays import Array

if sys.platform != "win32":
    import resource


def map_file(path: Path) -> Array:
    """The bytes of a file, read-only. The map lasts as long as any view of the array."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return np.empty(0, np.uint8)
        if os.name != "posix":
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        # Before Python 3.13 the mmap module holds a descriptor for every map.
        address = libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return np.asarray(_Map(address, size))


def will_need(part: memoryview) -> None:
    """Have the kernel start reading part of a map, without waiting for it."""
    if os.name == "posix":
        address = np.frombuffer(part, np.uint8).__array_interface__["data"][0]
        libc().madvise(address - address % mmap.PAGESIZE, address % mmap.PAGESIZE + part.nbytes, mmap.MADV_WILLNEED)


def disk_reads() -> int:
    """A count that rises whenever this thread reads from a disk. `mincore` lies about files that cannot be written."""
    if sys.platform == "win32":
        return 0
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_majflt + usage.ru_inblock


@cache
def libc() -> ctypes.CDLL:
    """The C library, with the signatures of its calls on maps."""
    library = ctypes.CDLL(None, use_errno=True)
    region = (ctypes.c_void_p, ctypes.c_size_t)
    library.mmap.argtypes = (*region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    library.mmap.restype = ctypes.c_void_p
    library.munmap.argtypes = region
    library.madvise.argtypes = (*region, ctypes.c_int)
    return library


class _Map:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        # Another thread may still be reading when the interpreter exits.
        weakref.finalize(self, libc().munmap, address, size).atexit = False
