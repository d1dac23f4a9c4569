import json

import numpy as np
import pyarrow as pa
import pytest

import tokenloom as tl

GOOD = {"s": [[1.0, 2.0], [3.0, 4.0]], "text": ["a", "b"]}
FAULTS = {
    "wrong_width": ({"s": [[1.0, 2.0], [3.0]]}, "Vector 2 in column 's' has 1 numbers, not 2"),
    "not_finite": ({"s": [[1.0, 2.0], [3.0, float("nan")]]}, "Vector 2 in column 's' holds NaN"),
    "overflow": ({"s": [[-65520.0, 2.0], [3.0, 4.0]]}, "Vector 1 in column 's' holds -65520, which overflows float16"),
    "length_mismatch": ({"text": ["a"]}, "'s' has 2 vectors and 'text' has 1"),
    "null_field": ({"s": [[1.0, None], [3.0, 4.0]]}, "'s' is null, or holds a null"),
}


@pytest.mark.parametrize("row", [0, 3])
@pytest.mark.parametrize("reason", FAULTS)
def test_a_bad_row_is_named_or_counted(reason, row, write, data, read_all):
    change, message = FAULTS[reason]
    rows = [GOOD | change if number == row else GOOD for number in range(5)]
    path, record = write(rows, row_group_size=2), tl.Vectors("s", source_text="text")
    for inputs, name in ((path, "data.parquet"), (rows, "<iterable>")):
        with pytest.raises(tl.InputError, match=f"{name}:{row + 1}: .*{message}"):
            read_all(data(inputs, record))
    with pytest.warns(tl.TokenloomWarning, match=message):
        found = read_all(source := data(path, record, on_error="skip"))
    assert (found, source.skipped) == ([GOOD["s"]] * 4, {reason: 1})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F800000, 0xFF800000])
def test_no_nan_or_infinity_gets_through(bits, dtype, write, prepare):
    path = write([{"s": np.array([0, bits], np.uint32).view(np.float32)}])
    with pytest.raises(tl.InputError, match=r"holds (NaN|-?inf)\."):
        prepare(path, tl.Vectors("s", dtype=dtype, width=2))


def test_every_column_type_gives_the_same_vectors(write, prepare, tmp_path):
    numbers = np.arange(24, dtype=np.float32).reshape(3, 2, 4)
    rows, single, half = numbers.tolist(), pa.float32(), pa.float16()
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray
    columns = [
        pa.array(rows, pa.list_(pa.list_(single, 4))),
        pa.array(rows, pa.large_list(pa.large_list(pa.float64()))),
        pa.array(rows, pa.list_(pa.list_(single, 4), 2)).cast(pa.list_(pa.list_(half, 4), 2)),
        pa.array(numbers.astype(int).tolist(), pa.list_(pa.list_(pa.int8()))),
        tensors(numbers),
        pa.ListArray.from_arrays([0, 2, 4, 6], tensors(numbers.reshape(6, 4))),
    ]
    inputs = [write(pa.table({"s": column}), f"{number}.parquet") for number, column in enumerate(columns)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"s": row}) + "\n" for row in rows))
    inputs += [tmp_path / "rows.jsonl", [{"s": array} for array in numbers], pa.table({"s": columns[0]})]
    for each in inputs:
        assert [vectors.tolist() for vectors in prepare(each, tl.Vectors("s"))] == rows
    assert prepare(write([{"a": {"s": rows[0]}}]), tl.Vectors("a.s"))[0].tolist() == rows[0]


def test_sides_are_assembled_from_columns_and_fixed_sentences(write, data):
    rows = [{"title": [n], "name": f"t{n}", "body": [[n + 1]] * n, "text": ["b"] * n} for n in range(4)]
    rows[2]["name"] = None
    record = tl.Vectors(
        ["title", "body"],
        "title",
        source_text=["name", "text"],
        target_text="name",
        source_prefix={"<": [-1], "<<": [-2]},
        source_suffix=[(">", np.array([-3]))],
        target_suffix={"End.": [-4]},
        drop_null=True,
    )
    for inputs in (write(rows), rows):
        (batch,) = tl.Loader(tl.Padded(source := data(inputs, record)), 4, shuffle=False, tensors="numpy")
        assert [x.ravel().tolist() for x in batch.source] == [[-1, -2, n, *[n + 1] * n, -3] for n in (0, 1, 3)]
        assert [x.ravel().tolist() for x in batch.target] == [[n, -4] for n in (0, 1, 3)]
        assert batch.source_text == [["<", "<<", f"t{n}", *"b" * n, ">"] for n in (0, 1, 3)]
        assert batch.target_text == [[f"t{n}", "End."] for n in (0, 1, 3)]
        assert (batch["loss_mask"].sum(), source.skipped) == (6, {"null": 1})


def test_rows_that_settings_leave_out_are_counted(write, data, read_all):
    changes = [
        {},
        {"s": None},
        {"s": [[1.0, 2.0], None]},
        {"text": ["a", None]},
        {"q": [None, 0.8]},
        {"q": [0.8, 0.69]},
    ]
    changes += [{"q": [float("nan"), 0.8]}, {"text": ["a", ""]}, {"text": ["a", "éé"]}, {"text": ["abc", "é"]}]
    changes += [{"s": [[1.0, 2.0]], "text": ["a"], "q": [0.8]}, {"s": [], "text": [], "q": []}]
    rows = [GOOD | {"q": [0.7, 1.0]} | change for change in changes]
    table = pa.Table.from_pylist(rows)
    table = table.set_column(2, "q", table["q"].cast(pa.list_(pa.float32())))
    options = {"sentence_bytes": (1, 3), "source_quality": "q", "quality_range": (0.7, None), "min_length": 2}
    for inputs in (write(table), rows):
        source = data(inputs, tl.Vectors("s", source_text="text", drop_null=True, width=2, **options))
        assert read_all(source) == [GOOD["s"]] * 2
        assert source.skipped == {"null": 4, "quality": 2, "sentence_bytes": 2, "too_few_sentences": 2}


@pytest.mark.parametrize(
    ("row", "record", "message"),
    [
        (GOOD, tl.Vectors("vectors"), "no field 'vectors'. Its fields are: 's', 'text'"),
        (GOOD, tl.Vectors("text"), "'text' holds 'a' .*not a vector"),
        (GOOD, tl.Vectors("s", source_text="s"), "'s' holds .*not a string"),
        ({"s": [[[1.0]]]}, tl.Vectors("s"), "not a vector"),
        ({"s": [[True]]}, tl.Vectors("s"), "not a vector"),
        ({"s": [[1.0]], "t": []}, tl.Vectors("s", "t"), "target 't' is empty"),
        ({"s": []}, tl.Vectors("s"), "gives no vector"),
    ],
)
def test_a_column_of_something_else_is_refused(row, record, message, write, prepare):
    with pytest.raises(tl.InputError, match=message):
        prepare(write([row]), record)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float64"}, "choose from"),
        ({"filter": "id > 3"}, "not an Arrow expression"),
        ({"target": "t", "min_context": 1}, "Leave out min_context"),
        ({"target_text": "t"}, "need a target"),
        ({"source_text": ["a", "b"]}, "a column for each"),
        ({"sentence_bytes": (1, 5)}, "needs the sentences"),
        ({"source_quality": "q"}, "go together"),
        ({"source_quality": "q", "quality_range": (1, 0)}, "not a range"),
        ({"source_prefix": "Start."}, "not a set of sentences"),
        ({"source_prefix": {"a": [1e6]}}, "overflows float16"),
        ({"source_prefix": {"a": [1]}, "width": 2}, "1 wide, not 2"),
        ({"max_rows": 0}, "too small"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(tl.ConfigError, match=message):
        tl.Vectors("s", **options)


def test_what_vectors_cannot_be_read_with_is_refused(prepare):
    with pytest.raises(tl.ConfigError, match="take no tokenizer"):
        prepare([GOOD], tl.Vectors("s"), tokenizer="bytes")
    with pytest.raises(tl.ConfigError, match="is for the sentences"):
        prepare([GOOD], tl.Vectors("s"), metadata={"source_text": "text"})
    with pytest.raises(tl.ConfigError, match="need files"):
        prepare([GOOD], tl.Vectors("s", max_rows=1))
    with pytest.raises(tl.ConfigError, match="Give width="):
        prepare(iter([GOOD]), tl.Vectors("s"))
    assert len(prepare(iter([GOOD]), tl.Vectors("s", width=2))) == 1


def test_a_transform_can_make_the_vectors(write, prepare):
    corpus = prepare(write([GOOD]), tl.Vectors("wide"), transform=lambda row: {"wide": np.tile(row["s"], 2)})
    assert corpus[0].tolist() == [[1, 2, 1, 2], [3, 4, 3, 4]]


def test_the_command_line_prepares_vectors(write, cli, tmp_path):
    options = ["--record", "vectors", "--set", "source=s", "--set", "source_text=text", "--set", "max_rows=2"]
    cli("prepare", write([GOOD] * 3), "-o", tmp_path / "corpus", *options)
    assert tl.Corpus.open(tmp_path / "corpus").metadata["source_text"].to_pylist() == [["a", "b"]] * 2


def test_a_null_at_the_start_of_a_single_vector_is_a_null(tmp_path):
    corpus = tl.prepare([{"v": [None, 1]}, {"v": [1, 2]}], tmp_path / "c", record=tl.Vectors("v", drop_null=True))
    assert (len(corpus), corpus.skipped) == (1, {"null": 1})
