from itertools import count

import pandas as pd
import pyarrow as pa
import pytest

from tokenloom import ConfigError, TokenloomWarning
from tokenloom.sources import Reading, read

ROWS = [{"text": f"row {i}", "n": i} for i in range(2500)]


def test_items_keep_their_numbers_and_bad_ones_are_named(load):
    result = load(["one here", {"text": "two"}, None, {"text": [{"a": "\ud800"}]}, ""])
    assert (result.texts, result.lines) == (["one here", "two", ""], [1, 2, 5])
    assert result.faults == [(3, "not_a_record"), (4, "lone_surrogate")]


def test_an_endless_iterable_is_read_a_batch_at_a_time():
    batches = read(({"messages": [{"content": "x" * 10_000}]} for _ in count()), Reading())
    first, second = next(batches), next(batches)
    assert 50 < len(first) < 200
    assert second.lines[0] == len(first) + 1


def test_a_generator_may_reuse_its_dict():
    def records():
        record = {"ids": []}
        for number in range(3):
            record["ids"].append(number)
            yield record

    assert next(read(records(), Reading())).records == [{"ids": [0]}, {"ids": [0, 1]}, {"ids": [0, 1, 2]}]


def test_an_iterator_of_paths_is_not_taken_for_text_in_silence(write):
    path = write("a.txt", "a")
    with pytest.raises(ConfigError, match="sorted"):
        list(read(iter([path]), Reading()))
    with pytest.warns(TokenloomWarning, match="names a file"):
        list(read(iter([str(path)]), Reading()))


@pytest.mark.parametrize("make", [pa.Table.from_pylist, pd.DataFrame])
def test_tables_give_their_rows(load, make):
    assert load(make(ROWS)) == (ROWS, list(range(1, 2501)), [])


def test_datasets_are_read_through_arrow_in_their_own_order(load):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS)
    shuffled = dataset.shuffle(seed=0)
    for source in (shuffled, dataset.to_iterable_dataset()):
        assert load(source, fields=("text",)).records == [{"text": row["text"]} for row in source]
        assert next(read(source, Reading())).arrow is not None
    few = dataset.select(range(3))
    for source in (
        few.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]}),
        few.to_iterable_dataset().map(lambda row: {"text": row["text"].upper()}),
    ):
        assert load(source).texts == ["ROW 0", "ROW 1", "ROW 2"]
