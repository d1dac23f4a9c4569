import json
import pickle
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import tokenloom as tl

TEXT = {"source_text": "source_sentences", "width": 3}
PAIRS = {"target": "target", "target_text": "target_sentences", **TEXT}
LAYOUTS = {
    "padded": lambda data, shift: tl.Padded(data, shift=shift, multiple_of=4),
    "left": lambda data, shift: tl.Padded(data, shift=shift, side="left"),
    "split": lambda data, shift: tl.Padded(data, 3, overflow="split", shift=shift),
    "chunks": lambda data, shift: tl.Chunks(data, 5, shift=shift),
    "isolated": lambda data, shift: tl.Chunks(data, 5, isolate=True, shift=shift),
    "packed": lambda data, shift: tl.Packed(data, 16, shift=shift),
}


def spelled(vectors):
    return [str([int(x) for x in vector]) for vector in vectors.tolist()]


def plain(batch):
    return {key: value.tolist() for key, value in batch.items()} | {"text": batch.source_text}


@pytest.mark.filterwarnings("ignore:.*too short")
@pytest.mark.parametrize(("shift", "context"), [(False, 0), (False, 2), (True, 0), (True, 2)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_scores_each_vector_after_the_context_once(name, shift, context, write, data, documents):
    rows = documents(24)
    source = data(write(rows, row_group_size=6), tl.Vectors("source", min_context=context, **TEXT), metadata=["id"])
    # As with tokens, plain chunks predict a document's first vector from the last of the one before.
    scored, crosses = Counter(), (name, shift, context) == ("chunks", True, 0)
    for batch in tl.Loader(LAYOUTS[name](source, shift), 3, tensors="numpy"):
        real, mask = batch["attention_mask"] == 1, batch["loss_mask"] == 1
        assert not batch["vectors"][~real].any()
        assert not (mask & ~real).any()
        assert batch.num_targets == mask.sum()
        if shift and not crosses:
            assert (batch["targets"][mask] - batch["vectors"][mask] == [0, 1, 0]).all()
        scored.update(spelled(batch["targets" if shift else "vectors"][mask]))
        assert np.array_equal(np.concatenate(batch.source), batch["vectors"][real])
        assert batch.source_text == [spelled(vectors) for vectors in batch.source]
        assert batch.metadata["id"].to_pylist() == [vectors[0, 0] for vectors in batch.source]
        assert [sum(row) for row in batch.segment_lengths] == real.sum(axis=1).tolist()
        assert batch.target is batch.target_text is None
    expected = [text for row in rows for text in row["source_sentences"][0 if crosses else max(context, shift) :]]
    assert scored == Counter(expected[crosses:])


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("name", ["padded", "left", "packed"])
def test_pairs_score_their_targets(name, shift, write, data, documents):
    rows, scored = documents(30), Counter()
    for batch in tl.Loader(LAYOUTS[name](data(write(rows), tl.Vectors("source", **PAIRS)), shift), 4, tensors="numpy"):
        scored.update(spelled(batch["targets" if shift else "vectors"][batch["loss_mask"] == 1]))
        chosen = [rows[document] for document in batch.documents]
        assert [vectors.tolist() for vectors in batch.source] == [row["source"] for row in chosen]
        assert [vectors.tolist() for vectors in batch.target] == [row["target"][: -shift or None] for row in chosen]
        assert batch.target_text == [spelled(vectors) for vectors in batch.target]
    assert scored == Counter(text for row in rows for text in row["target_sentences"])


@pytest.mark.parametrize("name", ["split", "chunks"])
def test_pairs_are_never_wrapped(name, write, data, documents):
    source = data(write(documents(5)), tl.Vectors("source", **PAIRS))
    with pytest.raises(tl.ConfigError, match="would cut or join pairs"):
        list(tl.Loader(LAYOUTS[name](source, False), 2, tensors="numpy"))


def test_truncation_cuts_the_sides_and_their_text_alike(write, prepare, documents):
    rows = documents(20)
    with pytest.warns(tl.TokenloomWarning, match="truncated"):
        layout = tl.Padded(prepare(write(rows), tl.Vectors("source", **PAIRS)), 6, overflow="truncate")
    for batch in tl.Loader(layout, 4, tensors="numpy"):
        for document, source, target in zip(batch.documents, batch.source_text, batch.target_text, strict=True):
            assert source + target == (rows[document]["source_sentences"] + rows[document]["target_sentences"])[:6]


@pytest.mark.parametrize("size", [{"batch_size": 4}, {"max_tokens": 30}])
def test_a_mixture_in_blocks_gives_one_name_a_batch(size, write, data, documents):
    pairs = data(write(documents(30), "a.parquet"), tl.Vectors("source", **PAIRS))
    texts = data(write(documents(30, first=100), "b.parquet"), tl.Vectors("source", **TEXT))
    mix = tl.Mix({"pairs": tl.Padded(pairs), "texts": tl.Padded(texts)}, {"pairs": 3, "texts": 1}, block=4, rows=80)
    rows = Counter()
    for batch in tl.Loader(mix, **size, tensors="numpy"):
        assert set((batch["vectors"][:, 0, 0] < 100).tolist()) == {batch.source_name == "pairs"}
        assert (batch.target is None) == (batch.source_name == "texts")
        rows[batch.source_name] += len(batch.source)
    assert rows == {"pairs": 60, "texts": 20}


def test_joined_corpora_with_and_without_targets_keep_their_sides(write, prepare, documents):
    rows = documents(3)
    corpora = [prepare(write(rows), tl.Vectors("source", **options)) for options in (PAIRS, TEXT)]
    (batch,) = tl.Loader(tl.Padded(tl.Corpus.concat(corpora)), 6, shuffle=False, tensors="numpy")
    assert batch.source_text == [row["source_sentences"] for row in rows] * 2
    assert batch.target_text == [row["target_sentences"] for row in rows] + [[]] * 3


@pytest.mark.parametrize("size", [{"batch_size": 3}, {"max_tokens": 20}])
@pytest.mark.parametrize("name", ["padded", "chunks"])
def test_a_resume_at_any_step_gives_the_rest(name, size, write, data, documents):
    source = data(write(documents(24), row_group_size=5), tl.Vectors("source", **TEXT))
    loader, whole, states = tl.Loader(LAYOUTS[name](source, False), **size, tensors="numpy"), [], []
    for batch in loader:
        whole.append(plain(batch))
        states.append(json.dumps(loader.state_dict()))
    for step, state in enumerate(states[:-1], 1):
        loader = tl.Loader(LAYOUTS[name](source, False), **size, tensors="numpy")
        loader.load_state_dict(json.loads(state))
        assert list(map(plain, loader)) == whole[step:]


def test_a_state_fits_only_the_same_selection(write, data, documents):
    path = write(documents(120))

    def loader(missing=-1, **options):
        # Arrow prints both of these sets alike.
        chosen = pc.field("id").isin([-1 if number == missing else number for number in range(100)])
        return tl.Loader(tl.Padded(data(path, tl.Vectors("source", filter=chosen, **options))), 2, tensors="numpy")

    state = loader().state_dict()
    loader().load_state_dict(state)
    for change in ({"missing": 50}, {"max_rows": 9}, {"dtype": "bfloat16"}, {"min_context": 1}):
        with pytest.raises(tl.StateMismatch):
            loader(**change).load_state_dict(state)


def test_ranks_without_rows_get_fillers(write, data, documents):
    source = data(write(documents(5)), tl.Vectors("source", **PAIRS))
    options = {"world_size": 4, "tensors": "numpy", "transform": tl.DecoderTokens("bytes")}
    ranks = [list(tl.Loader(tl.Padded(source), 1, rank=rank, **options)) for rank in range(4)]
    assert [len(batches) for batches in ranks] == [2] * 4
    assert sorted(document for batches in ranks for batch in batches for document in batch.documents) == [*range(5)]
    filler = ranks[3][1]
    assert filler.is_filler
    assert filler["vectors"].shape[2] == 3
    assert not filler["vectors"].any()
    assert not filler["loss_mask"].any()
    assert filler.source == filler.target == filler.source_text == []


@pytest.mark.parametrize("stored", ["float16", "float32", "float64"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_numbers_are_rounded_as_pytorch_rounds_them(dtype, stored, write, prepare):
    # Every float16, and the points halfway between neighbours, where rounding goes to even.
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    numbers = np.stack([halves[1:], -halves[1:], (halves[1:] + halves[:-1]) / 2]).astype(stored)
    corpus = prepare(write([{"s": list(numbers)}]), tl.Vectors("s", dtype=dtype, width=numbers.shape[1]))
    expected = torch.from_numpy(numbers).to(dtype)
    (batch,) = tl.Loader(tl.Padded(corpus), 1)
    assert batch["vectors"].dtype == batch.source[0].dtype == dtype
    assert torch.equal(batch["vectors"][0], expected)
    assert torch.equal(batch.source[0], expected)
    assert np.array_equal(corpus[0], expected.float().numpy())


def test_sides_follow_the_batch_to_a_device_and_into_a_pickle(write, prepare, documents):
    layout = tl.Padded(prepare(write(documents(4)), tl.Vectors("source", **PAIRS)))
    (batch,) = tl.Loader(layout, 4, device="meta", transform=tl.DecoderTokens("bytes"))
    assert {tensor.device.type for tensor in [*batch.values(), *batch.source, *batch.target]} == {"meta"}
    (batch,) = tl.Loader(layout, 4)
    assert batch.to(torch.float64).source[0].dtype == torch.float64
    assert pickle.loads(pickle.dumps(batch)).target_text == batch.target_text


@pytest.mark.parametrize("max_length", [1, 2, 3, 9, 12, 64])
@pytest.mark.parametrize("prefix", [[], [256, "<"]])
def test_a_cut_sentence_gets_its_true_next_token(prefix, max_length, write, prepare, documents):
    corpus = prepare(write(documents(12)), tl.Vectors("source", **PAIRS))
    tokens = tl.DecoderTokens("bytes", prefix=prefix, max_length=max_length, side="target", eos=256, pad=0)
    (batch,) = tl.Loader(tl.Padded(corpus), 12, tensors="numpy", transform=tokens)
    ids = [[256, ord("<")] * bool(prefix) + [*text.encode(), 256] for row in batch.target_text for text in row]
    real = batch["decoder_attention_mask"] == 1
    assert batch["decoder_lengths"].tolist() == real.sum(axis=1).tolist() == [min(len(x) - 1, max_length) for x in ids]
    assert batch["decoder_input_ids"][real].tolist() == [token for x in ids for token in x[:-1][:max_length]]
    assert batch["decoder_targets"][real].tolist() == [token for x in ids for token in x[1:][:max_length]]


def test_decoder_tokens_say_what_they_lack(write, prepare, documents):
    layout = tl.Padded(prepare(write(documents(2)), tl.Vectors("source", width=3)))
    with pytest.raises(tl.ConfigError, match="source_text="):
        list(tl.Loader(layout, 2, tensors="numpy", transform=tl.DecoderTokens("bytes")))
    with pytest.raises(tl.ConfigError, match="'eng' in prefix is 3 tokens"):
        tl.DecoderTokens("bytes", prefix=["eng"])


def test_a_filler_has_an_unscored_decoder_row_for_each_of_its_vectors(tmp_path):
    corpus = tl.prepare([{"v": [1, 2], "t": "a"}], tmp_path / "c", record=tl.Vectors("v", source_text="t"))
    tokens = tl.DecoderTokens("bytes", prefix=np.int64(3))
    [batch] = tl.Loader(tl.Padded(corpus), 2, rank=1, world_size=2, tensors="numpy", transform=tokens)
    assert batch.is_filler
    assert len(batch["decoder_input_ids"]) == batch["attention_mask"].sum() > 0
    assert not batch["decoder_attention_mask"].any()
    assert not batch["decoder_lengths"].any()
