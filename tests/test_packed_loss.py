"""Packed chats with a real model's code: the loss, and the fine-tuning example."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import tokenloom as tl

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def chats(tmp_path):
    def exchange(n):
        return [{"role": "user", "content": f"Count to {n}."}, {"role": "assistant", "content": str([*range(n)])}]

    rows = [[{"role": "system", "content": "Be brief."}, *exchange(n), *exchange(1) * (n % 2)] for n in range(1, 5)]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    return tmp_path / "chats.jsonl"


def small_model(attention="sdpa"):
    """SmolLM2's architecture and vocabulary, with weights large enough that context matters."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=49152, initializer_range=0.5, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@torch.no_grad()
def test_a_packed_batch_has_the_loss_of_its_documents_one_by_one(chats, tmp_path, attention):
    corpus = tl.prepare(chats, tmp_path / "corpus", tokenizer=SMOL, record=tl.Chat())
    model, total, targets = small_model(attention), 0.0, 0
    for index in range(len(corpus)):
        ids, mask = torch.tensor(corpus[index].tolist()), torch.tensor(corpus.loss_mask(index).tolist())[1:]
        logits = model(ids[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits[mask], ids[1:][mask], reduction="sum").item()
        targets += int(mask.sum())

    (batch,) = tl.Loader(tl.Packed(corpus, 112), batch_size=4)
    assert len(batch["input_ids"]) < len(corpus)
    assert batch.num_targets == targets
    assert model(**batch).loss.item() == pytest.approx(total / targets, rel=1e-5)
    (leaky,) = tl.Loader(tl.Packed(corpus, 112, isolate=False), batch_size=4)
    assert model(**leaky).loss.item() != pytest.approx(total / targets, rel=1e-3)


def test_the_example_tunes_a_model(chats, tmp_path, monkeypatch, capsys):
    small_model().save_pretrained(tmp_path / "small")
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path / "small")
    options = ["--model", tmp_path / "small", "--folder", tmp_path, "--steps", 3, "--length", 200]
    monkeypatch.setattr(sys, "argv", ["finetune.py", *map(str, [chats, *options])])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "finetune.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:4] for line in lines] == [["step", str(step), "chats", "4"] for step in range(3)]
    assert float(lines[-1].split()[-1]) < float(lines[0].split()[-1])
    assert (tmp_path / "model" / "config.json").exists()
