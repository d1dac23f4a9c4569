import itertools
import random

import pytest
from reference import (
    EOS,
    IGNORE,
    all_rows,
    chunk_rows,
    corpus_of,
    numpy_loader,
    random_documents,
    random_masks,
    rows_in,
    stored_corpus,
    targets_in,
)

import tokenloom as tl


@pytest.mark.parametrize(("isolate", "keep_tail", "shift", "masked"), list(itertools.product([False, True], repeat=4)))
def test_rows_equal_the_reference_on_shards_and_views(tmp_path, isolate, keep_tail, shift, masked):
    documents = random_documents(0, 25)
    documents.insert(4, [])
    masks = random_masks(0, documents) if masked else None
    stored = stored_corpus(tmp_path, documents, masks)
    chosen = random.Random(0).choices(range(len(documents)), k=20)
    for corpus, order in ((stored, range(len(documents))), (stored.select(chosen), chosen)):
        for length in (1, 2, 7, 16, 500):
            settings = {"isolate": isolate, "keep_tail": keep_tail, "shift": shift}
            expected = chunk_rows(
                [documents[n] for n in order], masks and [masks[n] for n in order], length, **settings
            )
            batches = list(numpy_loader(tl.Chunks(corpus, length, **settings), 3, shuffle=False))
            assert all_rows(batches) == expected
            assert [batch.num_targets for batch in batches] == [targets_in(rows_in(batch)) for batch in batches]


def test_expected_outputs(cases):
    for case in cases("concat_chunks"):
        separator = case["params"]["separator_id"]
        corpus = tl.Corpus.from_documents([[*ids, separator] for ids in case["input"]], eos_id=separator)
        rows = all_rows(numpy_loader(tl.Chunks(corpus, case["params"]["seq_len"], keep_tail=False), 4))
        assert sorted(row["input_ids"] for row in rows) == case["output"]["rows_sorted"]
        assert all(row["labels"] == row["input_ids"] for row in rows)


def test_end_tokens_are_scored_and_padding_is_not_when_they_share_an_id():
    corpus = tl.Corpus.from_documents([[5, 6, 0], [7, 0]], pad_id=0, eos_id=0)
    assert all_rows(numpy_loader(tl.Chunks(corpus, 7), 1)) == [
        {"input_ids": [5, 6, 0, 7, 0, 0, 0], "labels": [5, 6, 0, 7, 0, IGNORE, IGNORE]}
    ]


def test_boundaries_come_from_offsets_and_not_from_end_tokens():
    batch = next(iter(numpy_loader(tl.Chunks(corpus_of([[5, EOS, 6, EOS], [7, EOS]]), 8, isolate=True), 1)))
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1, 0, 1]]
    assert batch["use_cache"] is False
    assert (batch.cu_seqlens.tolist(), batch.cu_seqlens.dtype, batch.max_seqlen) == ([0, 4, 6, 8], "int32", 4)


@pytest.mark.parametrize("settings", [{"length": 0}, {"length": True}, {"length": 2.0}, {"length": 4, "shift": "no"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(tl.ConfigError, match=list(settings)[-1]):
        tl.Chunks(corpus_of([[2, 3]]), **settings)


def test_a_path_is_not_taken_for_a_corpus():
    with pytest.raises(tl.ConfigError, match=r"Corpus\.open"):
        tl.Chunks("corpus", 4)
