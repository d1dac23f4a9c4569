"""Chunks straight from a JSON Lines file, beside a streaming `datasets` pipeline. Each run is a process of its own."""

import itertools
import json
import sys
import time

import numpy as np
import xxhash
from harness import MB, Spread, print_table, python_source, run_command

TOKENIZER = "openai-community/gpt2"
LENGTH, BATCH_SIZE = 1024, 16
CHECKED_BATCHES = 200
PEER_TOKENS = 12 * 10**6
"""The peer would take minutes over the whole file."""


def tokenloom_batches(path, shuffle=False, repeat=False):
    import tokenloom as tl

    stream = tl.Stream(path, tokenizer=TOKENIZER, repeat=repeat)
    return tl.Loader(tl.Chunks(stream, LENGTH, keep_tail=False), BATCH_SIZE, shuffle=shuffle, tensors="numpy")


def datasets_batches(path):
    """Its quickest form: Arrow batches, the tokenizer's own threads on all cores, no offsets, and no shuffle."""
    import datasets
    import pyarrow as pa
    from tokenizers import Tokenizer

    tokenizer, left = Tokenizer.from_pretrained(TOKENIZER), np.empty(0, np.int64)
    end = [tokenizer.token_to_id("<|endoftext|>")]

    def chunk(table):
        nonlocal left
        encodings = tokenizer.encode_batch_fast(table["text"].to_pylist())
        ids = np.concatenate([left, *(part for encoding in encodings for part in (encoding.ids, end))], dtype=np.int64)
        ids, left = np.split(ids, [len(ids) // LENGTH * LENGTH])
        return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(ids, LENGTH)})

    dataset = datasets.load_dataset("json", data_files=path, split="train", streaming=True)
    chunks = dataset.with_format("arrow").map(chunk, batched=True, batch_size=128, remove_columns=["text"])
    rows = (table["input_ids"].combine_chunks().flatten().to_numpy() for table in chunks.iter(BATCH_SIZE))
    return ({"input_ids": ids.reshape(-1, LENGTH), "labels": ids.reshape(-1, LENGTH).copy()} for ids in rows)


CONTENDERS = {
    "tokenloom": (tokenloom_batches, None),
    "tokenloom, shuffled": (lambda path: tokenloom_batches(path, shuffle=True), None),
    "tokenloom, 500 million tokens": (lambda path: tokenloom_batches(path, shuffle=True, repeat=True), 5 * 10**8),
    "datasets, streaming": (datasets_batches, PEER_TOKENS),
}


def measure(name, path):
    """Imports and loading the tokenizer are left out. The wait for the first batch is not."""
    make, limit = CONTENDERS[name]
    batches, digest, tokens = make(path), xxhash.xxh3_64(), 0
    started, cpu_started = time.perf_counter(), time.process_time()
    for number, batch in enumerate(itertools.islice(batches, limit and limit // (LENGTH * BATCH_SIZE))):
        if number == 0:
            first = time.perf_counter() - started
        if number < CHECKED_BATCHES:
            digest.update(batch["input_ids"].tobytes())
        tokens += batch["input_ids"].size
    rates = [tokens / (time.perf_counter() - started) / 1e6, tokens / (time.process_time() - cpu_started) / 1e6]
    print(json.dumps([digest.hexdigest(), *rates, first]))


def main(megabytes=300, repeats=3):
    path, runs, digests = python_source(megabytes), {name: [] for name in CONTENDERS}, {}
    for repeat in range(repeats):
        for name, (_, limit) in CONTENDERS.items():
            if repeat == 0 or limit in (None, PEER_TOKENS):
                cost = run_command([sys.executable, __file__, name, path])
                digests[name], *figures = json.loads(cost.output)
                runs[name].append([*figures, cost.peak_bytes / MB])
    assert digests["tokenloom"] == digests["datasets, streaming"], "the pipelines give different batches"
    spreads = {name: list(map(Spread.of, zip(*found, strict=True))) for name, found in runs.items()}
    peer = spreads["datasets, streaming"][0].median
    print_table(
        f"Chunks of {LENGTH:,} streamed from {megabytes} MB of Python source, with GPT-2's tokenizer",
        ["Pipeline", "Million tokens/s", "Ratio", "Million tokens/CPU s", "First batch, s", "Peak MB"],
        [
            [name, f"{rate:.1f}", f"{rate.median / peer:.1f}", f"{cpu_rate:.1f}", f"{first:.2f}", f"{peak:.0f}"]
            for name, (rate, cpu_rate, first, peak) in spreads.items()
        ],
    )


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
