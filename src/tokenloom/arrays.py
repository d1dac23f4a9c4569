"""Array types, and the few operations on runs of integers that every package needs."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Array = NDArray[Any]


class Ragged(NamedTuple):
    """Sequences laid end to end: sequence i is `values[offsets[i] : offsets[i + 1]]`."""

    values: Array
    offsets: Ints


def id_dtype(vocab_size: int) -> np.dtype[Any]:
    """Ids take two bytes when they fit, else four."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def offsets_of(lengths: ArrayLike) -> Ints:
    """Cumulative lengths, from 0: one more than there are lengths."""
    lengths = np.asarray(lengths)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Give item i `counts[i]` children. Return each child's item, and its place among that item's children."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Every `arange(start, start + length)`, joined."""
    shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return shifts + np.arange(len(shifts))


def ceil_div(numerator: Any, denominator: Any) -> Any:
    """Division that rounds up, for integers and arrays of them."""
    return -(-numerator // denominator)
