"""Finds the ids of many words at once, several times faster than a dict of Python strings."""

from collections.abc import Iterable

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.tokenizing.words import Symbols

_KEY_BYTES = 16
_FILLERS = np.array([[0] * n + [0xFF] * (_KEY_BYTES - n) for n in range(_KEY_BYTES + 1)], np.uint8).view("<u8")
"""Row n hides all but the first n bytes of a key behind 0xFF, which UTF-8 never holds."""
_NO_WORD = np.uint64(0xFEFEFEFEFEFEFEFE)
_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)
_SLOTS_PER_WORD = 8
_MAX_BITS = 24


class WordTable:
    """A hash table in which each slot keeps one word, the one with the lowest id.

    A hit is exact. A miss proves nothing: the word may be long, or may have lost its slot.
    """

    def __init__(self, vocabulary: Iterable[str]) -> None:
        # Once glibc has freed a block this large, it keeps the memory of each look-up's arrays for the next one.
        # Otherwise a third of the time goes to page faults.
        np.empty(1 << 24, np.uint8)
        words = Symbols.of(vocabulary)
        # A key that no word has stands for the words that a key cannot hold, and fills the empty slots.
        keys = np.append(_keys_of(words), [[_NO_WORD, _NO_WORD]], axis=0)
        keys[np.flatnonzero(words.stops - words.starts >= _KEY_BYTES)] = _NO_WORD
        self.size, self._keys = len(words.starts), keys
        self._bits = min((len(keys) * _SLOTS_PER_WORD).bit_length(), _MAX_BITS)
        taken, first = np.unique(self._slots_of(keys), return_index=True)
        self._ids = np.full(1 << self._bits, self.size, np.int32)
        self._ids[taken] = first

    def find(self, words: Symbols) -> tuple[Array, Ints]:
        """An id for each word, and the places of the misses, whose ids mean nothing."""
        keys = _keys_of(words)
        ids = self._ids.take(self._slots_of(keys), mode="clip")  # Faster than checking bounds.
        differing = self._keys.take(ids, axis=0) != keys
        return ids, np.flatnonzero(differing.view(np.uint16) != 0)

    def _slots_of(self, keys: Array) -> Array:
        mixed: Array = keys[:, 0] * _MIXERS[0]
        mixed += keys[:, 1] * _MIXERS[1]
        mixed >>= np.uint64(64 - self._bits)
        return mixed.view(np.int64)


def _keys_of(words: Symbols) -> Array:
    """The first bytes of each word, as two integers."""
    windows = np.ndarray(len(words.data) + 1, f"V{_KEY_BYTES}", words.data + bytes(_KEY_BYTES), strides=(1,))
    keys: Array = windows[words.starts].view("<u8").reshape(-1, 2)
    keys |= _FILLERS.take(words.stops - words.starts, axis=0, mode="clip")
    return keys
