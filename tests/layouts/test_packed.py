import itertools
import random
import warnings

import numpy as np
import pytest
from reference import (
    EOS,
    IGNORE,
    PAD,
    all_rows,
    corpus_of,
    numpy_loader,
    pieces_of,
    random_documents,
    random_masks,
    row_of,
    stored_corpus,
    targets_in,
    without_attention,
)

import tokenloom as tl
from tokenloom.layouts import pieces

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
POLICIES = list(itertools.product(["split", "truncate", "drop"], [False, True], [False, True]))


def in_order_rows(parts, length):
    rows = []
    for part in parts:
        if not rows or sum(map(len, rows[-1])) + len(part) > length:
            rows.append([])
        rows[-1].append(part)
    return rows


def plain_best_fit_decreasing(sizes, length):
    rooms = []
    for size in sorted(sizes, reverse=True):
        fitting = [room for room in rooms if room >= size]
        if fitting:
            rooms.remove(min(fitting))
        rooms.append(min(fitting, default=length) - size)
    return len(rooms)


def segments_in(rows):
    """Every segment but padding, whichever row it is in."""
    found = []
    for row in rows:
        cuts = [column for column, position in enumerate(row["position_ids"]) if position == 0]
        for start, stop in itertools.pairwise([*cuts, len(row["input_ids"])]):
            found.append([values[start:stop] for values in row.values()])
    return sorted(segment for segment in found if segment[0][0] != PAD)


@pytest.mark.parametrize(("overflow", "shift", "masked"), POLICIES)
@pytest.mark.parametrize("group", [7, 1 << 20])
def test_rows_equal_the_reference(tmp_path, monkeypatch, overflow, shift, masked, group):
    monkeypatch.setattr(pieces, "GROUP_DOCUMENTS", group)
    documents = random_documents(1, 40, longest=20)
    masks = random_masks(1, documents) if masked else None
    corpus = stored_corpus(tmp_path, documents, masks, per_shard=15)
    for length, isolate in itertools.product((1, 2, 7, 16, 100), (False, True)):
        packed = in_order_rows(pieces_of(documents, masks, length, overflow, shift), length)
        expected = [without_attention(row_of(row, length, shift, isolate)) for row in packed]
        settings = {"overflow": overflow, "shift": shift, "isolate": isolate}
        batches = list(numpy_loader(tl.Packed(corpus, length, strategy="in_order", **settings), 3, shuffle=False))
        assert all_rows(batches) == expected
        assert sum(batch.num_targets for batch in batches) == targets_in(expected)
        if isolate:
            assert segments_in(all_rows(numpy_loader(tl.Packed(corpus, length, **settings), 3))) == segments_in(
                expected
            )


@pytest.mark.parametrize("length", [7, 1000, 8193, 70_000])
def test_best_fit_needs_as_few_rows_as_plain_best_fit_decreasing(length):
    for seed in range(8 if length < 5000 else 2):
        generator = random.Random(seed)
        sizes = [min(int(generator.lognormvariate(0, 1) * length / 6) + 1, length) for _ in range(200)]
        corpus = tl.Corpus.from_documents([np.full(size, number + 1) for number, size in enumerate(sizes)])
        ids = np.concatenate([batch["input_ids"] for batch in numpy_loader(tl.Packed(corpus, length), 16)])
        assert len(ids) == plain_best_fit_decreasing(sizes, length)
        assert np.bincount(ids.ravel())[1:].tolist() == sizes


@pytest.mark.parametrize("name", ["whole_example_packing", "whole_example_packing_truncate"])
def test_expected_outputs(cases, name):
    for case in cases(name):
        params = case["params"]
        documents = [[*ids, params["separator_id"]] for ids in case["input"]]
        corpus = tl.Corpus.from_documents(documents, params["pad_id"], params["separator_id"])
        overflow = "truncate" if params["truncate"] else "error"
        if "error" in case["output"]:
            with pytest.raises(tl.ConfigError, match="overflow"):
                tl.Packed(corpus, params["seq_len"])
            continue
        layout = tl.Packed(corpus, params["seq_len"], strategy="in_order", overflow=overflow, isolate=False)
        rows, expected = all_rows(numpy_loader(layout, 2, shuffle=False)), case["output"]["rows"]
        assert [row["input_ids"] for row in rows] == [row["input_ids"] for row in expected]
        scored = [[label for label in row["labels"] if label != IGNORE] for row in rows]
        assert scored == [row["labels_before_padding"] for row in expected]


def test_a_long_document_is_an_error_that_says_where_it_came_from(tmp_path):
    (tmp_path / "a.txt").write_text("ab\nabcdefgh\n")
    corpus = tl.prepare(tmp_path / "a.txt", tmp_path / "c", tokenizer="bytes", record=tl.Text(split="line"))
    with pytest.raises(tl.ConfigError, match=r"document 1 \(.*a\.txt:2\) takes 9 positions.*overflow"):
        tl.Packed(corpus, 8)


def test_losses_are_reported_once():
    corpus = corpus_of([[2, 3, 4, 5, 6, EOS], [7, 8, 9, 10, EOS], [11, EOS]], [[0, 0, 0, 0, 1, 1], [1] * 5, [1, 1]])
    with warnings.catch_warnings(record=True, action="always") as caught:
        loader = numpy_loader(tl.Packed(corpus, 4, overflow="truncate"), 1)
        assert len([*loader, *loader]) == 4
    assert [str(warning.message) for warning in caught] == [
        "Packed: 1 documents truncated (1 tokens lost); 1 documents dropped as truncation left nothing to score "
        "(6 tokens lost)."
    ]


def test_a_last_token_that_is_no_end_token_is_not_spliced_in():
    batch = next(iter(numpy_loader(tl.Packed(corpus_of([[2, 3, 4, 5, 6]]), 3, overflow="truncate"), 1)))
    assert batch["input_ids"].tolist() == [[2, 3, 4]]


def test_cu_seqlens_follow_the_positions():
    for batch in numpy_loader(tl.Packed(corpus_of(random_documents(2, 50)), 10, overflow="truncate"), 4):
        positions = batch["position_ids"].ravel()
        assert batch.cu_seqlens.tolist() == [*np.flatnonzero(positions == 0), len(positions)]
        assert batch.max_seqlen == positions.max() + 1
        assert len(batch.documents) == (batch["input_ids"] == EOS).sum()


def test_a_large_plan_is_cached_and_a_damaged_cache_is_made_again(tmp_path, monkeypatch):
    corpus = corpus_of(random_documents(3, 60))
    expected = all_rows(numpy_loader(tl.Packed(corpus, 16), 4))
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr(pieces, "CACHED_FROM", 10)
    assert all_rows(numpy_loader(tl.Packed(corpus, 16), 4)) == expected
    [column] = tmp_path.glob("plans/*/0.bin")
    written = column.stat().st_ino
    assert all_rows(numpy_loader(tl.Packed(corpus, 16), 4)) == expected
    assert column.stat().st_ino == written
    column.unlink()
    column.write_bytes(b"12345678")
    assert all_rows(numpy_loader(tl.Packed(corpus, 16), 4)) == expected
    monkeypatch.setenv("TOKENLOOM_CACHE", str(column))
    with pytest.warns(tl.TokenloomWarning, match="kept in memory"):
        assert all_rows(numpy_loader(tl.Packed(corpus, 16), 4)) == expected
