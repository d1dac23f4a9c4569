import json
import shutil
from collections import Counter

import fsspec
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import tokenloom as tl

FOLDERS = [
    "lang=de/year=2023",
    "lang=en/year=2023",
    "lang=en/year=2024",
    "lang=pt%20BR/year=__HIVE_DEFAULT_PARTITION__",
]
ENGLISH = pc.field("lang") == "en"


@pytest.fixture
def folder(write, documents, tmp_path):
    """Four files of ten rows, in row groups of four."""
    for number, name in enumerate(FOLDERS):
        write(documents(10, first=10 * number), f"set/{name}/part.parquet", row_group_size=4)
    return tmp_path / "set"


def ids(documents):
    return [int(vectors[0][0]) for vectors in documents]


def damage(path, group, column):
    metadata = pq.read_metadata(path).row_group(group)
    chunks = [metadata.column(index) for index in range(metadata.num_columns)]
    chunk = next(chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] == column)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)


@pytest.mark.parametrize(
    ("options", "kept", "skipped"),
    [
        ({"filter": ENGLISH}, range(10, 30), {"filtered": 20}),
        ({"filter": pc.field("year").is_null()}, range(30, 40), {"filtered": 30}),
        ({"filter": (pc.field("year") > 2023) | (pc.field("id") < 2)}, [0, 1, *range(20, 30)], {"filtered": 28}),
        ({"filter": ENGLISH & (pc.field("id") > 18), "max_files": 1}, [19], {"filtered": 29, "file_over_limit": 1}),
        ({"max_files": 3}, range(30), {"file_over_limit": 1}),
        ({"max_row_groups": 5}, range(18), {"over_limit": 2, "file_over_limit": 2}),
        ({"max_rows": 15}, range(15), {"over_limit": 5, "file_over_limit": 2}),
        ({"max_rows": 19, "max_row_groups": 6}, range(19), {"over_limit": 1, "file_over_limit": 2}),
        ({"max_rows": 20}, range(20), {"file_over_limit": 2}),
        ({"max_rows": 14, "filter": ENGLISH}, range(10, 24), {"over_limit": 6, "filtered": 20}),
        ({"max_rows": 99, "max_files": 99}, range(40), {}),
    ],
)
def test_filters_and_limits_mean_the_same_prepared_and_streamed(options, kept, skipped, folder, data, read_all):
    source = data(folder, tl.Vectors("source", **options))
    assert (ids(read_all(source)), source.skipped) == (list(kept), skipped)


def shares(inputs, record, world_size):
    """The rows that each rank reads of a partitioned stream, and what all ranks skip."""
    streams = [
        tl.Stream(inputs, record=record, partition=True)._share_of(rank, world_size) for rank in range(world_size)
    ]
    rows = [[int(x) for _, part in own._blocks(None) for x in part.values[part.offsets[:-1], 0]] for own in streams]
    return rows, sum((Counter(own.skipped) for own in streams), Counter())


def test_workers_and_ranks_share_one_limit(folder, prepare):
    record = tl.Vectors("source", filter=pc.field("id") != 12, max_rows=25)
    one, two = (prepare(folder, record, workers=workers) for workers in (1, 2))
    assert (one.fingerprint, one.skipped) == (two.fingerprint, two.skipped)
    rows, skipped = shares(folder, record, 3)
    assert all(rows)
    assert (sorted(row for own in rows for row in own), skipped) == (ids(one), one.skipped)


def test_files_that_a_filter_rules_out_take_no_rank_s_turn(write, documents, tmp_path):
    for day in range(4):
        write(documents(2, first=2 * day), f"set/day={day}/lang={'de' if day % 2 else 'en'}/part.parquet")
    assert shares(tmp_path / "set", tl.Vectors("source", filter=ENGLISH), 2) == ([[0, 1], [4, 5]], {"filtered": 4})


def test_partition_folders_are_columns_for_any_record_type(folder, prepare):
    corpus = prepare(folder, tl.Text("lang"), tokenizer="bytes", metadata=["year", "lang"])
    assert corpus.metadata["year"].to_pylist()[::10] == [2023, 2023, 2024, None]
    assert corpus.metadata["lang"].to_pylist()[::10] == ["de", "en", "en", "pt BR"]
    assert bytes(corpus[39][:-1].tolist()) == b"pt BR"


def test_a_partitioned_data_set_is_read_from_a_url(folder, data, read_all):
    store = fsspec.filesystem("memory")
    store.put(str(folder), f"/{folder.parent.name}", recursive=True)
    source = data(f"memory://{folder.parent.name}", tl.Vectors("source", filter=ENGLISH, max_rows=12))
    assert ids(read_all(source)) == [*range(10, 22)]
    store.rm(f"/{folder.parent.name}", recursive=True)


def test_only_the_needed_columns_and_row_groups_are_read(write, documents, data, read_all):
    path = write(documents(16), row_group_size=4)
    for group, column in [(0, "target"), (0, "source"), (1, "source_sentences"), (3, "source"), (3, "id")]:
        damage(path, group, column)
    assert ids(read_all(data(path, tl.Vectors("source", filter=pc.field("id") > 4, max_rows=12)))) == [*range(5, 12)]


def test_an_unreadable_row_group_is_named_or_counted(write, documents, data, read_all):
    damage(path := write(documents(12), row_group_size=4), 1, "target")
    with pytest.raises(tl.InputError, match=r"data.parquet:5: Rows 5 to 8, in row group 1, .* in column 'target'"):
        read_all(data(path, tl.Vectors("source", "target")))
    with pytest.warns(tl.TokenloomWarning, match="row group 1"):
        found = read_all(source := data(path, tl.Vectors("source", "target"), on_error="skip"))
    assert (ids(found), source.skipped) == ([0, 1, 2, 3, 8, 9, 10, 11], {"unreadable_row_group": 4})


@pytest.mark.parametrize("expression", [pc.field("language") == "en", pc.field("id") == "one", pc.field("id") + 1])
def test_a_filter_that_cannot_apply_lists_the_columns(expression, folder, prepare):
    with pytest.raises(tl.InputError, match=r"part.parquet: The filter .* id, source, .*lang, year"):
        prepare(folder, tl.Vectors("source", filter=expression))


def test_a_filter_applies_to_json_too(documents, tmp_path, prepare):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in documents(6)))
    corpus = prepare(tmp_path / "rows.jsonl", tl.Vectors("source", filter=pc.field("id") > 3))
    assert (ids(corpus), corpus.metadata["line"].to_pylist(), corpus.skipped) == ([4, 5], [5, 6], {"filtered": 4})
    with pytest.raises(tl.ConfigError, match="need Parquet"):
        prepare(tmp_path / "rows.jsonl", tl.Vectors("source", max_rows=2))


def test_stored_work_is_reused_only_for_the_same_selection(folder, write, documents, tmp_path):
    def run(expression=ENGLISH):
        record = tl.Vectors("source", filter=expression, max_rows=15)
        return tl.prepare(folder, tmp_path / "corpus", record=record, metadata=["year"])

    assert ids(run()) == [*range(10, 25)]
    written = (tmp_path / "corpus" / "manifest.json").stat().st_mtime_ns
    run(pc.field("lang") == "en")
    assert (tmp_path / "corpus" / "manifest.json").stat().st_mtime_ns == written
    assert ids(run(pc.field("lang") == "de")) == [*range(10)]
    assert ids(run()) == [*range(10, 25)]
    write(documents(7, first=50), "set/lang=en/year=2020/part.parquet")
    assert ids(run()) == [*range(50, 57), *range(10, 18)]
    shutil.move(folder / "lang=en/year=2020", folder / "lang=en/year=2021")
    assert run().metadata["year"][0].as_py() == 2021
