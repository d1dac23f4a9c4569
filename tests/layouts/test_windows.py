import random
import tracemalloc

import numpy as np
import pytest
from lane_reference import repeated_positions
from reference import (
    IGNORE,
    all_rows,
    corpus_of,
    joined,
    numpy_loader,
    random_documents,
    random_masks,
    ranks,
    row_of,
    rows_by_step,
    stored_corpus,
    tokens_of,
)

import tokenloom as tl
from tokenloom.layouts import windows


def naive_windows(texts, length, stride, shift):
    """Each window is a list of (input token, target token or None)."""
    found = []
    for tokens in texts:
        start, unscored = 0, 1
        while unscored < len(tokens):
            places = range(start, min(start + length, len(tokens)))
            found.append(
                [(tokens[n], tokens[n + shift] if unscored <= n + shift < len(tokens) else None) for n in places]
            )
            start, unscored = start + stride, start + length + shift
    return found


def test_the_classic_windows_are_reproduced(cases):
    for case in cases("strided_windows"):
        given = case["params"]
        corpus = tl.Corpus.from_documents(case["input"], pad_id=given["pad_id"], eos_id=given["eos_id"])
        rows = all_rows(numpy_loader(tl.Windows(corpus, given["seq_len"], given["stride"], shift=True), 3))
        assert [(row["input_ids"], row["targets"]) for row in rows] == [
            (window["inputs"], np.where(window["scored"], window["targets"], IGNORE).tolist())
            for window in case["output"]["windows"]
            if any(window["scored"])
        ]


@pytest.mark.parametrize("seed", range(32))
def test_windows_match_a_naive_version_and_score_each_token_once(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(windows, "GROUP_DOCUMENTS", 4)
    generator, shift, across = random.Random(seed), seed % 2 == 0, seed % 4 > 1
    length = generator.randint(2 - shift, 7)
    stride = generator.randint(1, length - 1 + shift)
    documents = [*random_documents(seed, 9), []]
    generator.shuffle(documents)
    masks = random_masks(seed, documents) if seed % 3 == 0 else None
    corpus, tokens = stored_corpus(tmp_path, documents, masks), tokens_of(documents, masks)
    if seed % 5 == 0:
        corpus, tokens = corpus.select(range(9, 0, -1)), tokens[:0:-1]
    texts = [joined(tokens)] if across else tokens
    layout = tl.Windows(corpus, length, stride, across_documents=across, shift=shift)
    expected = naive_windows(texts, length, stride, shift)
    rows = [row_of([window], length, shift, isolate=False) for window in expected]
    loaders = ranks(layout, 3, 2)
    for document in range(10):
        holding = {n // 6 for n, window in enumerate(expected) if any(token[2] == document for token, _ in window)}
        assert loaders[0].find(document) == sorted(holding)
    assert len(loaders[0]) == -(-len(rows) // 6)
    assert joined(rows_by_step(loaders).values()) == joined(rows_by_step(loaders).values()) == rows

    targets = [token for text in texts for token, scored, _ in text[1:] if scored]
    assert [token for row in rows for token in row["targets" if shift else "labels"] if token != IGNORE] == targets
    assert sum(batch.num_targets for loader in loaders for batch in loader) == len(targets)
    table = layout._table
    assert sum(table.dropped.values()) == sum(len(text) == 1 for text in texts)
    spans = table.spans(np.arange(table.num_rows))
    assert repeated_positions(spans) == (len(rows) - sum(len(text) > 1 for text in texts)) * (length - stride)


def test_a_shuffled_pass_resumes_at_every_step_on_other_ranks():
    layout = tl.Windows(corpus_of(random_documents(0, 8)), 4, 2)
    saving = numpy_loader(layout, 3, shuffle=True)
    whole = all_rows(numpy_loader(layout, 3, shuffle=True))
    assert sorted(map(str, whole)) == sorted(map(str, all_rows(numpy_loader(layout, 3))))
    for step in range(len(saving)):
        saving.seek(step)
        resumed = ranks(layout, 2, 2, shuffle=True)
        for loader in resumed:
            loader.load_state_dict(saving.state_dict())
        assert joined(rows_by_step(resumed).values()) == whole[3 * step :]


@pytest.mark.parametrize("across", [False, True])
def test_windows_take_no_memory_each(across):
    corpus = tl.Corpus.from_documents([np.arange(1_000_000)] * 2)
    numpy_loader(tl.Windows(corpus, 8, 4), 1).batch_at(0)
    tracemalloc.start()
    loader = numpy_loader(tl.Windows(corpus, 8, 1, across_documents=across, shift=True), 1)
    last = loader.batch_at(len(loader) - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last["targets"].tolist() == [[IGNORE] * 7 + [999_999]]
    assert peak < 200_000


@pytest.mark.parametrize(
    ("length", "stride", "message"),
    [(4, 0, "at least 1"), (4, 5, "from 1 to 4"), (4, 4, "shift=True"), (True, 1, "whole number"), (4, 1.0, "whole")],
)
def test_bad_settings_are_refused_at_construction(length, stride, message):
    with pytest.raises(tl.ConfigError, match=message):
        tl.Windows(corpus_of([[2, 3, 1]]), length, stride)


def test_a_stream_is_refused():
    class Stream:
        buffer_tokens = 100

    with pytest.raises(tl.ConfigError, match="takes a corpus, not Stream"):
        tl.Windows(Stream(), 4, 2)
