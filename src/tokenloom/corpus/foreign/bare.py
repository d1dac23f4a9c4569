"""nanoGPT and llm.c: files without an index, in which only the end token marks documents."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.corpus.foreign.shard import SCAN_TOKENS, ForeignShard, damaged, read_at, size_of
from tokenloom.errors import ConfigError

LLMC_HEADER_BYTES = 1024
LLMC_MOST_TOKENS = 2**31 - 1

_LLMC = struct.Struct("<3i")
_LLMC_KINDS = {20240520: (1, "uint16"), 20240801: (7, "uint32")}
_WIDTH_SAMPLE_BYTES = 1 << 14


class BareShard(ForeignShard):
    """The end token follows each document, or with `leading` comes before it. Without one, the file is a document."""

    def __init__(self, path: Path, dtype: Any, eos_id: int | None, header: int = 0, leading: bool = False) -> None:
        super().__init__(path, dtype, eos_id, header)
        self._leading = leading

    def read_offsets(self) -> Ints:
        edges, values = [np.array([0, self.num_tokens])], np.asarray(self.values)
        for start in range(0, self.num_tokens, SCAN_TOKENS) if self._eos_id is not None else ():
            found = np.flatnonzero(values[start : start + SCAN_TOKENS] == self._eos_id)
            edges.append(found + start + (not self._leading))
        offsets = np.sort(np.concatenate(edges), kind="stable")
        return offsets[np.diff(offsets, prepend=-1) > 0]


def open_bin(path: Path, dtype: str | None, eos_id: int | None, vocab_size: int | None) -> BareShard:
    """An llm.c file if it has that header, else a nanoGPT file."""
    size_of(path)
    start = read_at(path, 0, _WIDTH_SAMPLE_BYTES)
    magic, version, count = _LLMC.unpack(start[: _LLMC.size].ljust(_LLMC.size, b"\0"))
    if magic not in _LLMC_KINDS:
        return BareShard(path, dtype or _nanogpt_type(path, start, eos_id, vocab_size), eos_id)
    if version != _LLMC_KINDS[magic][0]:
        raise damaged(path, f"it has llm.c's magic number {magic}, but version {version}")
    shard = BareShard(path, _LLMC_KINDS[magic][1], eos_id, LLMC_HEADER_BYTES, leading=True)
    if count != shard.num_tokens:
        raise damaged(path, f"it has {shard.num_tokens:,} ids, and its header says {count:,}")
    return shard


def llmc_header(dtype: np.dtype[Any], count: int) -> bytes:
    """What an llm.c file of `count` ids begins with."""
    magic, version = next((magic, version) for magic, (version, name) in _LLMC_KINDS.items() if name == dtype.name)
    return _LLMC.pack(magic, version, count).ljust(LLMC_HEADER_BYTES, b"\0")


def _nanogpt_type(path: Path, start: bytes, eos_id: int | None, vocab_size: int | None) -> str:
    """nanoGPT writes two-byte ids. Its forks write others into files that look the same, so any doubt is refused."""
    halves = np.frombuffer(start[: len(start) // 4 * 4], "<u2").reshape(-1, 2)
    low, high = halves.max(axis=0, initial=0).tolist()
    if eos_id is None and vocab_size is None:
        doubt = "nothing says how wide they are (a Megatron file has its .idx beside it)"
    elif max(eos_id or 0, (vocab_size or 0) - 1) >= 1 << 16:
        doubt = "this tokenizer's ids do not fit nanoGPT's two bytes"
    elif len(halves) >= 4 and (high < 16 <= low or high == 0 < low):
        doubt = "they look wider than nanoGPT's two bytes"
    else:
        return "uint16"
    raise ConfigError(
        f'{path} holds bare ids, and {doubt}. Give dtype="uint16" or "uint32", and eos_id= or tokenizer= to find its '
        "documents."
    )
