"""Preparing chats with loss masks, against `datasets.map` with `apply_chat_template`.

The peer gets TRL's template with generation tags, which it needs for a mask, and batches, and every core.
Give a number of chats to run at another size.
"""

import json
import os
import pydoc_data.topics
import random
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from harness import MB, Spread, print_table, timed

import tokenloom as tl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


def write_chats(path, count):
    """Chats of one to four exchanges, from the paragraphs of Python's reference."""
    paragraphs = [text.strip() for topic in pydoc_data.topics.topics.values() for text in topic.split("\n\n")]
    paragraphs, pick = [text for text in paragraphs if len(text) > 80], random.Random(0)
    with path.open("w") as out:
        for _ in range(count):
            turns = [("user", 1), ("assistant", 3)] * pick.choice([1, 1, 2, 4])
            messages = [{"role": role, "content": "\n\n".join(pick.sample(paragraphs, n))} for role, n in turns]
            print(json.dumps({"messages": messages}), file=out)


def compare(name, path, tokenizer, folder):
    import datasets

    stock, tagged = ((TEMPLATES / f"{name}{suffix}.jinja").read_text() for suffix in ("", "_training"))
    results = {}

    def ours():
        record = tl.Chat(template=stock)
        results["ours"] = tl.prepare(path, tempfile.mkdtemp(dir=folder), tokenizer=MODEL, record=record)

    def encode(batch):
        options = {"return_assistant_tokens_mask": True, "tokenizer_kwargs": {"return_attention_mask": False}}
        return tokenizer.apply_chat_template(batch["messages"], chat_template=tagged, return_dict=True, **options)

    def peer():
        rows = datasets.load_dataset(
            "json", data_files=str(path), split="train", cache_dir=tempfile.mkdtemp(dir=folder)
        )
        results["peer"] = rows.map(encode, batched=True, num_proc=os.cpu_count(), remove_columns=["messages"])

    seconds = {}
    for run, repeats in ((ours, 3), (peer, 1)):
        before, wall = sum(os.times()[:4]), timed(run, repeats)
        seconds[run] = wall, (sum(os.times()[:4]) - before) / repeats
    corpus, newline = results["ours"], tokenizer.encode("\n")[0]
    assert len(corpus) == len(results["peer"])
    for index in range(0, len(corpus), 37):
        row, ids = results["peer"][index], corpus[index]
        assert ids.tolist() == row["input_ids"]
        # The tags also take in the newline after each turn.
        assert (ids[corpus.loss_mask(index) != np.array(row["assistant_masks"], bool)] == newline).all()
    (our_wall, our_cpu), (peer_wall, peer_cpu) = seconds.values()
    ratio = Spread.of([peer_wall.median / each for each in our_wall])
    return [name, f"{our_wall:.2f}", f"{peer_wall:.2f}", f"{ratio:.1f}", f"{peer_cpu / our_cpu:.1f}"]


def main(count=20_000):
    import datasets
    from transformers import PreTrainedTokenizerFast

    datasets.disable_progress_bars()
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chats.jsonl"
        write_chats(path, count)
        rows = [compare(name, path, tokenizer, folder) for name in ("smollm2", "qwen2_5")]
        title = f"{count:,} chats, {path.stat().st_size / MB:.0f} MB, with the tokenizer of {MODEL}"
    print_table(title, ["Template", "tokenloom, s", "datasets.map, s", "Times as fast", "By CPU time"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
