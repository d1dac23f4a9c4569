import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import tokenloom as tl

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["Dr. Lee left the U.S. in Jan. 2020.", "Was it\ncold?", "She paid $3.50 for tea."]


def measure(sentences):
    return [[len(sentence), sentence.count(" ")] for sentence in sentences]


def test_text_is_split_embedded_and_kept(data, tmp_path):
    (tmp_path / "a.txt").write_bytes(" ".join(SENTENCES).replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "b.jsonl").write_text('{"text": " \\n "}\n{"text": "你好。再见。"}\n', encoding="utf-8")
    source = data([tmp_path / "a.txt", tmp_path / "b.jsonl"], tl.Sentences(measure, min_context=1))
    (batch,) = tl.Loader(tl.Padded(source), 2, shuffle=False, tensors="numpy")
    assert batch.source_text == [SENTENCES, ["你好。", "再见。"]]
    assert [vectors.tolist() for vectors in batch.source] == list(map(measure, batch.source_text))
    assert batch["loss_mask"].tolist() == [[0, 1, 1], [0, 1, 0]]
    assert source.skipped == {"no_sentences": 1}


def test_faults_of_the_text_and_of_the_function_are_named(prepare):
    texts = [{"text": "Fine."}, {"text": "Fine. Odd."}, {"text": None}, {"text": "Fine too."}]
    record = tl.Sentences(lambda sentences: [[np.nan if text == "Odd." else len(text)] for text in sentences])
    with pytest.raises(tl.InputError, match=":2: Vector 2 in column 'text' holds NaN"):
        prepare(texts, record)
    with pytest.warns(tl.TokenloomWarning, match="not_finite 1, null_field 1"):
        corpus = prepare(texts, record, on_error="skip")
    assert ([x.tolist() for x in corpus], corpus.metadata["source_text"][1].as_py()) == ([[[5]], [[9]]], ["Fine too."])
    with pytest.raises(tl.ConfigError, match=r"shape \(1, 4\) for 3 sentences"):
        prepare(texts[:2], tl.Sentences(lambda sentences: np.ones((1, 4))))


def test_a_missing_extra_is_named(prepare, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencex", None)
    with pytest.raises(tl.ConfigError, match=r'pip install "\.\[sentences\]"'):
        prepare([{"text": "One."}], tl.Sentences(measure))


def test_a_model_gives_its_own_vectors_and_cut_sentences_are_counted(prepare):
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(MODEL), [{"text": " ".join(SENTENCES)}, {"text": "word " * 300}]
    for embed in (MODEL, model):
        corpus = prepare(texts, tl.Sentences(embed))
        np.testing.assert_allclose(corpus[0], model.encode(SENTENCES), atol=1e-3)
        assert corpus.notes == {"sentences_cut_by_model": 1}


def test_the_example_learns(shared, tmp_path, monkeypatch, capsys):
    lines = shared("data/c4.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "web.jsonl").write_bytes(b"".join([line for line in lines if len(line) < 900][:16]))
    arguments = [tmp_path / "web.jsonl", "--folder", tmp_path / "run", "--steps", 30]
    monkeypatch.setattr(sys, "argv", ["next_sentence.py", *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "next_sentence.py"), run_name="__main__")
    losses = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] - 0.2


@pytest.mark.parametrize("language", ["DE", "de-DE", "de_CH"])
def test_a_language_tag_chooses_the_rules_of_its_language(language, tmp_path):
    record = tl.Sentences(lambda sentences: [[1]] * len(sentences), language=language)
    assert len(tl.prepare([{"text": "Am 3. Mai kam er bzw. sie. Ende."}], tmp_path / "c", record=record)[0]) == 2
    with pytest.raises(tl.ConfigError, match="not a language's code"):
        tl.Sentences(len, language="german")
