import itertools
from collections import Counter

import numpy as np
import pytest

from tokenloom.order import derive_key, permute, subkeys, uniform

KEY = derive_key(0, "test")


def test_every_small_size_and_the_neighbours_of_powers_of_two_are_permuted_and_inverted():
    for size in [*range(1, 200), *(2**k + step for k in range(8, 18) for step in (-1, 0, 1))]:
        shuffled = permute(np.arange(size), size, KEY)
        assert np.array_equal(np.sort(shuffled), np.arange(size))
        assert np.array_equal(permute(shuffled, size, KEY, inverse=True), np.arange(size))


@pytest.mark.parametrize("size", [2**32 + 1, 10**12, 2**61 + 7])
def test_huge_sizes_need_no_table(size):
    indices = np.array([0, 1, size // 2, size - 1])
    shuffled = permute(indices, size, KEY)
    assert ((shuffled >= 0) & (shuffled < size)).all()
    assert np.array_equal(permute(shuffled, size, KEY, inverse=True), indices)


def test_a_size_and_key_for_each_index_equals_one_call_each():
    sizes, keys = np.arange(1, 60), subkeys(KEY, np.arange(59))
    expected = [permute([size // 2], size, key[None])[0] for size, key in zip(sizes, keys, strict=True)]
    assert permute(sizes // 2, sizes, keys).tolist() == expected


def test_all_orders_of_four_items_are_equally_likely():
    orders = permute(np.tile(np.arange(4), 24_000), 4, subkeys(KEY, np.arange(24_000).repeat(4))).reshape(-1, 4)
    counts = Counter(map(tuple, orders.tolist()))
    chi_squared = sum((counts[order] - 1000) ** 2 / 1000 for order in itertools.permutations(range(4)))
    assert chi_squared < 50  # 23 degrees of freedom: a true shuffle exceeds this once in a thousand.


def test_sources_are_spread_as_by_a_true_shuffle():
    source = permute(np.arange(100_000), 100_000, KEY) // 10_000
    assert np.mean(source[1:] == source[:-1]) == pytest.approx(0.1, abs=0.004)
    assert (source.reshape(-1, 100) == 0).sum(axis=1).var() == pytest.approx(9, rel=0.15)


def test_uniform_numbers_fill_the_unit_interval():
    counts, _ = np.histogram(uniform(KEY, np.arange(100_000)), bins=10, range=(0, 1))
    assert counts.sum() == 100_000
    assert abs(counts - 10_000).max() < 400
