import warnings

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import tokenloom as tl


def load(layout, *args, **options):
    return list(tl.Loader(layout, *args, shuffle=False, tensors="numpy", **options))


def test_sides_are_joined_padded_and_masked(cases, write, data):
    for number, case in enumerate(cases("vector_sequence_batch")):
        source, target = case["input"]["source"], case["input"]["target"]
        rows = [{"s": vectors, "t": target and target[row]} for row, vectors in enumerate(source)]
        record = tl.Vectors("s", target and "t", min_context=case["params"]["min_context"] or 0)
        (batch,) = load(tl.Padded(data(write(rows, f"{number}.parquet"), record)), len(rows))
        assert batch["vectors"].dtype == "float16"
        assert {key: batch[key].tolist() for key in case["output"]} == case["output"]
        assert [vectors.tolist() for vectors in batch.source] == source
        assert (batch.target and [vectors.tolist() for vectors in batch.target]) == target


def test_long_documents_wrap_alone_or_joined(cases, write, data):
    for number, case in enumerate(cases("wrap_sequences")):
        path = write([{"s": [[x] for x in numbers]} for numbers in case["input"]], f"{number}.parquet")
        source, length = data(path, tl.Vectors("s", width=1)), case["params"]["max_len"]
        layout = tl.Chunks(source, length) if case["params"]["pack"] else tl.Padded(source, length, overflow="split")
        batches = load(layout, 1)
        assert [batch["vectors"][batch["attention_mask"] == 1, 0].tolist() for batch in batches] == case["output"][
            "rows"
        ]
        if case["params"]["pack"]:
            lengths = [batch.segment_lengths[0] for batch in batches]
            assert lengths == case["output"]["segment_lengths"]
            ids = [[segment for segment, size in enumerate(row) for _ in range(size)] for row in lengths]
            assert ids == case["output"]["segment_ids"]


def test_a_budget_groups_rows_by_length(cases, write, data):
    for number, case in enumerate(cases("token_budget_batches")):
        path = write([{"s": [[row]] * size} for row, size in enumerate(case["input"])], f"{number}.parquet")
        with warnings.catch_warnings(action="ignore", category=tl.TokenloomWarning):
            layout = tl.Padded(data(path, tl.Vectors("s", width=1)), overflow="drop")
            batches = load(layout, max_tokens=case["params"]["max_tokens"])
        assert [batch["vectors"][:, 0, 0].tolist() for batch in batches] == case["output"]["batches"]


@pytest.mark.filterwarnings("ignore:.*no end token")
@pytest.mark.parametrize("name", ["decoder_targets", "sentence_truncation"])
def test_decoder_tokens(name, cases, write, prepare):
    numerals = Tokenizer(models.WordLevel({f"w{number}": number for number in range(100)}, "w1"))
    numerals.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for number, case in enumerate(cases(name)):
        params, first = case["params"], case["input"][0][0][0]
        texts = [[" ".join(f"w{token}" for token in ids[1:]) for ids in row] for row in case["input"]]
        path = write([{"s": [[1.0]] * len(row), "text": row} for row in texts], f"{number}.parquet")
        tokens = tl.DecoderTokens(numerals, max_length=params["max_len"], eos=first, pad=params["pad_id"])
        corpus = prepare(path, tl.Vectors("s", source_text="text", width=1))
        (batch,) = load(tl.Padded(corpus), len(texts), transform=tokens)
        keys = {"inputs": "decoder_input_ids", "targets": "decoder_targets", "lengths": "decoder_lengths"}
        assert {key: batch[keys[key]].tolist() for key in case["output"]} == case["output"]
