"""The share of a training step that is spent waiting for data, beside a `datasets` DataLoader at each worker count."""

import os
import tempfile
import time
import warnings

import datasets
import numpy as np
import torch
from bench_load import LENGTH, ArrowBatches, arrow_dataset, collate
from harness import Spread, print_table
from loading import python_corpus
from torch.utils.data import DataLoader

import tokenloom as tl

# The loader plans 256 such steps at once, so that many hold one pause for planning, as a long run does.
ROWS, STEP_SECONDS, STEPS, WARM_UP, REPEATS = 64, 0.010, 256, 10, 5


def with_labels(table):
    batch = collate(table)
    return {**batch, "labels": batch["input_ids"].clone()}


def waiting_share(loader):
    """The step sleeps, as a process does while its GPU works. Starting workers is not counted."""
    batches, waited = iter(loader), 0.0
    for step in range(-WARM_UP, STEPS):
        if step == 0:
            started, waited = time.perf_counter(), 0.0
        asked = time.perf_counter()
        batch = next(batches)
        waited += time.perf_counter() - asked
        assert batch["labels"].shape == (ROWS, LENGTH)
        time.sleep(STEP_SECONDS)
    return waited / (time.perf_counter() - started)


def main():
    datasets.disable_progress_bars()
    warnings.filterwarnings("ignore", message="This DataLoader will create")
    torch.set_num_threads(1)
    corpus = tl.Corpus.open(python_corpus())
    chunks, packed = tl.Chunks(corpus, LENGTH, keep_tail=False), tl.Packed(corpus, LENGTH, overflow="split")
    with tempfile.TemporaryDirectory() as folder:
        ids = np.concatenate([document.astype(np.uint16) for document in corpus])
        rows = ArrowBatches(arrow_dataset(ids[: len(ids) // LENGTH * LENGTH], folder))
        ours, theirs = tl.Loader(chunks, ROWS, shuffle=False), DataLoader(rows, ROWS, collate_fn=with_labels)
        assert all(torch.equal(a[key], b[key]) for a, b in zip(ours, theirs, strict=True) for key in b)
        contenders = {
            "tokenloom, Chunks": lambda seed: tl.Loader(chunks, ROWS, seed=seed),
            "tokenloom, Packed, with positions": lambda seed: tl.Loader(packed, ROWS, seed=seed),
        }
        for workers in sorted({0, 1, 2, min(os.cpu_count(), 8)}):
            contenders[f"datasets in Arrow format, {workers} workers"] = lambda seed, workers=workers: DataLoader(
                rows, ROWS, shuffle=True, collate_fn=with_labels, num_workers=workers
            )
        if torch.cuda.is_available():
            contenders["tokenloom, Chunks, to the GPU"] = lambda seed: tl.Loader(chunks, ROWS, seed=seed, device="cuda")
        shares = {name: [] for name in contenders}
        for seed in range(REPEATS):
            for name, make in contenders.items():
                shares[name].append(100 * waiting_share(make(seed)))
    found = {name: Spread.of(values) for name, values in shares.items()}
    best = min(share.median for name, share in found.items() if name.startswith("datasets"))
    print_table(
        f"Waiting for {ROWS} shuffled rows of {LENGTH:,}, with a stand-in step of {STEP_SECONDS * 1000:.0f} ms",
        ["Loader", "% of the step", "Times the best of datasets"],
        [[name, f"{share:.2f}", f"{share.median / best:.2f}"] for name, share in found.items()],
    )


if __name__ == "__main__":
    main()
