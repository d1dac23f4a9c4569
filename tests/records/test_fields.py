import csv
import json
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reference import numpy_loader

import tokenloom as tl

RECORD = tl.Fields("reply.text", ["address", "ok"], duration=("start", "end"), unit=0.001)
GOOD = {"reply": {"text": "hi"}, "address": [10, 255], "ok": True, "start": 1.5, "end": 1.5125}
OFFSET, END = 257, 256


def prepare(records, folder, record=RECORD, **settings):
    return tl.prepare(records, folder / "corpus", **{"tokenizer": "bytes", "record": record} | settings)


def record_for(params):
    ids = {"offset": params["field_offset"], "start_id": params["start_id"], "end_id": params["end_id"]}
    return tl.Fields("text", "fields", duration=params["time_fields"], **ids)


def test_expected_sequences(cases, tmp_path):
    for case in cases("record_sequence"):
        assert (
            prepare([case["input"]], tmp_path, record_for(case["params"]), tokenizer=None)[0].tolist() == case["output"]
        )


def test_expected_batches(cases, tmp_path):
    for case in cases("record_batch"):
        corpus = prepare(
            case["input"], tmp_path, record_for(case["params"]), tokenizer=None, pad=case["params"]["pad_id"]
        )
        [batch] = numpy_loader(tl.Padded(corpus), len(corpus), shuffle=False)
        assert batch["input_ids"].tolist() == case["output"]


def test_json_lines_csv_parquet_and_iterables_agree(tmp_path):
    times = {"start": "2024-03-01T12:00:00Z", "end": "2024-03-01 13:00:00.0125+01:00"}
    (tmp_path / "a.jsonl").write_text(json.dumps(GOOD | times))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["reply.text", "address", "ok", "start", "end"], ["hi", "[10, 255]", "TRUE", 1.5, 1.5125]]
        )
    moments = {name: datetime.fromisoformat(text).astimezone(UTC) for name, text in times.items()}
    pq.write_table(pa.Table.from_pylist([GOOD | moments]), tmp_path / "a.parquet")
    for source in ([GOOD], *sorted(tmp_path.glob("a.*"))):
        corpus = prepare(source, tmp_path)
        start = corpus.vocab_size - 1
        assert corpus[0].tolist() == [*b"hi", start, OFFSET + 10, OFFSET + 255, OFFSET + 1, OFFSET + 12, END]


def test_text_may_be_missing_tokenized_or_cut_and_numbers_are_never_cut(tmp_path):
    records = [{"n": 1}, {"t": None, "n": 2}, {"t": [7, 8, 9], "n": 3}, {"t": "abcdef", "n": "4"}]
    corpus = prepare(records, tmp_path, tl.Fields("t", "n", max_text=2, start_id=0))
    tails = [[0, OFFSET + number, END] for number in (1, 2, 3, 4)]
    assert [ids.tolist() for ids in corpus] == [tails[0], tails[1], [7, 8, *tails[2]], [*b"ab", *tails[3]]]
    assert corpus.notes == {"without_text": 2, "text_cut": 2}


def test_ranges_keep_fields_apart_and_the_vocabulary_covers_them(tmp_path):
    record = {"a": [0, 3], "b": 0, "start": 0, "end": 2.5}
    for ranges, expected in (
        ({"duration": 3, "a": 4, "b": 2}, [9, 0, 3, 4, 8, 10]),
        ([4, 4, 2, 3], [13, 0, 7, 8, 12, 14]),
    ):
        corpus = prepare(
            [record], tmp_path, tl.Fields(None, ["a", "b"], duration=("start", "end"), ranges=ranges), tokenizer=None
        )
        assert (corpus[0].tolist(), corpus.vocab_size, corpus.eos_id) == (expected, expected[-1] + 1, expected[-1])


FAULTS = [
    ({"ok": -1}, "'ok' is -1, outside 0 to 65,535"),
    ({"address": [1, 65_536]}, r"'address\[1\]' is 65536"),
    ({"ok": "NaN"}, "'ok' holds 'NaN'. Give a finite"),
    ({"ok": 1.5}, "'ok' holds 1.5, not a whole"),
    ({"ok": "1,000"}, "'ok' holds '1,000'"),
    ({"ok": "1.000"}, "may be in thousands"),
    ({"ok": None, "end": None}, "'ok' is null"),
    ({"end": 1.4999}, "'end' is 0.0001 s before 'start'"),
    ({"end": 1e300}, "'end - start' is"),
    ({"end": "01/02/2024"}, "'end' holds .* ISO 8601"),
    ({"end": "2024-03-01T12:00:00"}, "'end' has no time zone"),
    ({"reply": {"text": [300]}}, "'reply.text' has the id 300"),
]


@pytest.mark.parametrize(("change", "message"), FAULTS)
def test_a_bad_value_names_its_file_line_and_field(tmp_path, change, message):
    (tmp_path / "log.jsonl").write_text(f"{json.dumps(GOOD)}\n{json.dumps(GOOD | change)}")
    with pytest.raises(tl.InputError, match=rf"log\.jsonl:2: .*{message}"):
        prepare(tmp_path / "log.jsonl", tmp_path)


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
def test_each_bad_record_is_counted_once(tmp_path):
    corpus = prepare([GOOD | change for change, _ in FAULTS] + [GOOD], tmp_path, on_error="skip")
    assert (corpus.metadata["line"].to_pylist(), sum(corpus.skipped.values())) == ([len(FAULTS) + 1], len(FAULTS))


@pytest.mark.parametrize(
    "settings",
    [{"duration": "start"}, {"unit": 0}, {"max_text": -1}, {"ranges": {"b": 4}}, {"ranges": 0}, {"ranges": {}}],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(tl.ConfigError, match=next(iter(settings))):
        tl.Fields("text", ["a"], **settings)


@pytest.mark.parametrize(
    ("start", "end", "unit", "expected"),
    [
        ("2021-04-25T20:27:57.164813461-04:00", "2021-04-25T20:27:59.664813961-04:00", 1, 3),
        ("2024-03-01t12:00:00.0000001z", "2024-03-01T12:00:00.000002600Z", 1e-9, 2500),
        (np.datetime64(1, "ns"), np.datetime64(2501, "ns"), 1e-9, 2500),
        (date(2024, 2, 28), date(2024, 3, 1), 86400, 2),
    ],
)
def test_times_keep_all_their_digits(start, end, unit, expected, tmp_path):
    record = tl.Fields(None, [], duration=("start", "end"), unit=unit)
    assert prepare([{"start": start, "end": end}], tmp_path, record)[0][1] == OFFSET + expected


def test_raw_text_asks_for_a_tokenizer(tmp_path):
    with pytest.raises(tl.InputError, match=r"'text' holds text, not ids. Give a tokenizer"):
        prepare([{"text": "a [b", "n": 1}], tmp_path, tl.Fields("text", "n", offset=9), tokenizer=None)


def test_a_negative_place_is_refused_at_once():
    with pytest.raises(tl.ConfigError, match="a place in duration"):
        tl.Fields(None, "numbers", duration=(-2, -1))


def test_numbers_decode_as_their_ids(tmp_path):
    corpus = prepare([{"t": "hi", "n": 3}], tmp_path, tl.Fields("t", "n", start_id=33))
    assert corpus.decode(corpus[0]) == f"hi!<{OFFSET + 3}><|endoftext|>"


def test_a_text_field_that_no_record_has_is_warned_of(tmp_path):
    with pytest.warns(tl.TokenloomWarning, match="Check the field's name"):
        prepare([{"text": "a", "n": 1}], tmp_path, tl.Fields("txet", "n"))
