import itertools
import math
import random

import numpy as np
import pytest
from reference import (
    all_rows,
    corpus_of,
    joined,
    numpy_loader,
    random_documents,
    random_masks,
    ranks,
    rows_in,
    targets_in,
)

import tokenloom as tl


def numbered(count):
    """A layout whose row n holds the id n + 2."""
    return tl.Chunks(corpus_of([list(range(2, count + 2))]), 1)


def order_of(loader):
    return [row["input_ids"][0] - 2 for row in all_rows(loader)]


def dealt(rows, batch_size, world_size):
    """Each round's batches, by rank."""
    rounds = [rows[start : start + batch_size * world_size] for start in range(0, len(rows), batch_size * world_size)]
    return [[list(part) for part in np.array_split(np.array(part, object), world_size)] for part in rounds]


def test_the_order_is_frozen():
    loader = numpy_loader(numbered(12), 5)
    assert order_of(loader) == [11, 4, 7, 5, 6, 3, 0, 8, 9, 1, 2, 10]
    assert order_of(loader) == [0, 3, 8, 6, 1, 4, 11, 5, 9, 7, 10, 2]
    assert order_of([numpy_loader(numbered(65_537), 6, seed=7).batch_at(30_000)]) == [
        38099,
        16641,
        4778,
        55192,
        58854,
        60454,
    ]
    assert order_of(numpy_loader(tl.Mix({"a": numbered(3), "b": numbered(9)}, {"a": 1, "b": 2}), 4)) == [
        5,
        0,
        0,
        7,
        1,
        4,
        2,
        2,
        3,
        1,
        0,
        6,
    ]
    padded = tl.Padded(corpus_of([[2] * (1 + number * 7 % 5) for number in range(12)]))
    assert [batch.documents.tolist() for batch in numpy_loader(padded, max_tokens=10)] == [
        [4, 9],
        [7, 2],
        [11, 6, 1],
        [5, 0, 10, 3, 8],
    ]
    assert joined(batch.documents for batch in numpy_loader(padded, 5, group_by_length=True)) == [
        7,
        2,
        4,
        9,
        11,
        6,
        1,
        3,
        8,
        5,
        0,
        10,
    ]
    assert [batch.documents.tolist() for batch in numpy_loader(tl.Packed(padded.corpus, 8), 1)] == [
        [4, 9],
        [5, 10],
        [7, 6],
        [11, 3, 8, 0],
        [2, 1],
    ]
    assert [ids[0] for ids in corpus_of([[number] for number in range(20)]).split()["test"]] == [5, 13, 16, 18]


def test_seeds_and_epochs_have_orders_of_their_own():
    loaders = [numpy_loader(numbered(50), 50, seed=seed) for seed in range(4)]
    assert len({tuple(order_of(loader)) for loader in loaders for _ in range(4)}) == 16


@pytest.mark.parametrize("seed", range(60))
def test_ranks_and_steps_equal_the_reference(seed):
    pick = random.Random(seed)
    documents = random_documents(seed, pick.choice([1, 2, 5, 30, 200]))
    layout = tl.Chunks(
        corpus_of(documents, random_masks(seed, documents)), 6, isolate=seed % 2 == 0, shift=seed % 3 == 0
    )
    batch_size, world_size, rounds, drop_last = (
        pick.randint(1, 4),
        pick.randint(1, 5),
        pick.randint(1, 3),
        seed % 4 == 0,
    )
    step_rows, skip = batch_size * world_size * rounds, pick.sample(range(12), pick.choice([0, 0, 5]))
    single = numpy_loader(layout, 7, seed=seed)
    loaders = ranks(
        layout, world_size, batch_size, global_batch_size=step_rows, seed=seed, drop_last=drop_last, skip=skip
    )
    step = 0
    for _ in range(2):
        rows, expected = all_rows(single), []
        for start in range(0, len(rows) - (step_rows - 1) * drop_last, step_rows):
            own = rows[start : start + step_rows]
            parts = [] if step in skip else dealt(own, batch_size, world_size)
            expected += [(step, part, part is parts[-1], max(targets_in(own), 1) / world_size) for part in parts]
            step += 1
        for rank, loader in enumerate(loaders):
            assert len(loader) == len(expected)
            found = [(batch.step, rows_in(batch), batch.ends_step, batch.loss_divisor) for batch in loader]
            assert found == [(number, part[rank], ends, divisor) for number, part, ends, divisor in expected]


@pytest.mark.parametrize("count", [1, 5])
def test_few_rows_on_four_ranks_give_the_exact_mean_loss(count):
    layout = tl.Chunks(corpus_of([list(range(2, 2 + 3 * count))]), 3)
    for batches in zip(*ranks(layout, 4, 1), strict=True):
        losses = [batch["labels"][:, 1:].clip(0).sum() / batch.loss_divisor for batch in batches]
        targets = [label for row in all_rows(batches) for label in row["labels"][1:]]
        assert all(map(math.isfinite, losses))
        assert np.mean(losses) == pytest.approx(np.mean(targets))
        assert all(batch["input_ids"].shape == (1, 3) for batch in batches)


def test_any_step_is_reached_at_once():
    loader = numpy_loader(numbered(23), 2, rank=1, world_size=2, global_batch_size=8)
    batches = list(itertools.islice(loader.cycle(), 18))
    for step, own in itertools.groupby(batches, lambda batch: batch.step):
        for number, batch in enumerate(own):
            assert rows_in(loader.batch_at(step, micro_batch=number)) == rows_in(batch)
    loader.seek(4)
    assert (loader.epoch, all_rows(loader)) == (1, all_rows(batches[8:12]))
    loader.set_epoch(0)
    assert all_rows(loader) == all_rows(batches[:6])
    assert loader.batch_at(10**11).step == 10**11


def test_an_abandoned_iteration_starts_again_and_cycle_goes_on():
    whole, loader = order_of(numpy_loader(numbered(20), 2)), numpy_loader(numbered(20), 2)
    assert order_of([next(iter(loader))]) == whole[:2]
    assert order_of(itertools.islice(loader, 3)) == whole[:6]
    assert order_of(itertools.islice(loader.cycle(), 2)) == whole[6:10]
    assert order_of(itertools.islice(loader, 10)) == whole
    assert loader.epoch == 1


def test_a_shuffled_loader_that_keeps_restarting_warns():
    loader = numpy_loader(numbered(20), 2)
    with pytest.warns(tl.TokenloomWarning, match="cycle") as caught:
        _ = [next(iter(loader)) for _ in range(10)]
    assert len(caught) == 1


def test_a_seek_inside_a_loop_takes_effect_at_the_next_batch():
    loader, steps = numpy_loader(numbered(40), 2), []
    for batch in itertools.islice(loader.cycle(), 8):
        steps.append(batch.step)
        if len(steps) == 5:
            loader.seek(1)
    assert steps == [0, 1, 2, 3, 4, 1, 2, 3]


def test_an_epoch_without_batches_cannot_be_cycled():
    loader = numpy_loader(numbered(3), 4, drop_last=True)
    assert list(loader) == []
    with pytest.raises(tl.ConfigError, match="drop_last"):
        next(loader.cycle())
    assert next(numpy_loader(numbered(3), 4, skip=[0, 1]).cycle()).step == 2


def test_ranks_come_from_the_launcher(monkeypatch):
    expected = order_of(numpy_loader(numbered(20), 2, rank=2, world_size=3))
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert order_of(numpy_loader(numbered(20), 2)) == expected
    assert len(order_of(numpy_loader(numbered(20), 2, world_size=1))) == 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "batch_size"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 2, "max_tokens": 9}, "in one way"),
        ({"batch_size": 2, "global_batch_size": 6, "rank": 0, "world_size": 2}, "multiple of 4"),
        ({"batch_size": 2, "rank": 2, "world_size": 2}, "rank=2"),
        ({"batch_size": 2, "world_size": 2}, "needs a rank"),
        ({"batch_size": 2, "seed": -1}, "seed"),
        ({"batch_size": 2, "skip": 3}, "skip"),
        ({"batch_size": 2, "tensors": "jax"}, "'torch', 'numpy'"),
        ({"batch_size": 2, "tensors": "numpy", "device": "cpu"}, "device"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(tl.ConfigError, match=message):
        tl.Loader(numbered(5), **settings)
