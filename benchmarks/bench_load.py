"""Shuffled chunks and the first batch, beside `datasets`, a nanoGPT-style loop and the bare copying."""

import itertools
import tempfile
import time

import datasets
import numpy as np
import pyarrow as pa
import torch
from harness import Spread, print_table
from loading import python_corpus, token_rates
from torch.utils.data import DataLoader

import tokenloom as tl

LENGTH = 2048


def arrow_dataset(rows, folder):
    column = pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), LENGTH)
    datasets.Dataset(pa.table({"input_ids": column}), fingerprint="rows").save_to_disk(folder)
    return datasets.load_from_disk(folder).with_format("arrow")


class ArrowBatches:
    """The fastest way that we found to read `datasets`: a batch of indices at a time, in Arrow format."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitems__(self, indices):
        return self.dataset[indices]


def collate(table):
    ids = table["input_ids"].combine_chunks().flatten().to_numpy()
    return {"input_ids": torch.from_numpy(ids.astype(np.int64).reshape(-1, LENGTH))}


def datasets_loader(dataset, batch_size, **options):
    return DataLoader(ArrowBatches(dataset), batch_size, collate_fn=collate, **(options or {"shuffle": True}))


def nanogpt_batches(tokens, batch_size):
    for _ in range(len(tokens) // LENGTH // batch_size):
        starts = torch.randint(len(tokens) - LENGTH, (batch_size,))
        inputs = torch.stack([torch.from_numpy(tokens[i : i + LENGTH].astype(np.int64)) for i in starts])
        targets = torch.stack([torch.from_numpy(tokens[i + 1 : i + 1 + LENGTH].astype(np.int64)) for i in starts])
        yield {"input_ids": inputs, "targets": targets}


def bare_batches(rows, batch_size):
    order = np.random.default_rng().permutation(len(rows))
    for start in range(0, len(rows), batch_size):
        ids = rows[order[start : start + batch_size]].astype(np.int64)
        yield {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(ids.copy())}


def rates(layout, dataset, tokens, batch_size):
    rows = np.asarray(tokens).reshape(-1, LENGTH)
    loader = tl.Loader(layout, batch_size)
    found = token_rates(
        {
            "tokenloom": lambda: loader,
            "datasets, Arrow format, no labels": lambda: datasets_loader(dataset, batch_size),
            "nanoGPT-style memmap loop": lambda: nanogpt_batches(tokens, batch_size),
            "bare gather, cast and copy": lambda: bare_batches(rows, batch_size),
        }
    )
    ours = found["tokenloom"].median
    return [[batch_size, name, f"{rate:,.0f}", f"{ours / rate.median:.2f}"] for name, rate in found.items()]


def milliseconds_to_first_batch(make_batches):
    times = []
    for _ in range(15):
        started = time.perf_counter()
        next(iter(make_batches()))
        times.append((time.perf_counter() - started) * 1000)
    return f"{Spread.of(times):.1f}"


def first_batches(path, folder, fraction):
    def open_ours():
        return tl.Loader(tl.Chunks(tl.Corpus.open(path), LENGTH), 8)

    def ours():
        loader = open_ours()
        loader.load_state_dict(state)
        return loader

    def theirs():
        dataset = datasets.load_from_disk(folder).with_format("arrow")
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
        return datasets_loader(dataset, 8, sampler=order[int(len(dataset) * fraction) :].numpy())

    loader = open_ours()
    loader.seek(int(len(loader) * fraction))
    state = loader.state_dict()
    return [f"{fraction:.0%}", milliseconds_to_first_batch(ours), milliseconds_to_first_batch(theirs)]


def main():
    datasets.disable_progress_bars()
    path = python_corpus()
    corpus = tl.Corpus.open(path)
    layout = tl.Chunks(corpus, LENGTH, keep_tail=False)
    with tempfile.TemporaryDirectory() as folder:
        ids = np.concatenate([document.astype(np.uint16) for document in corpus])
        ids[: len(ids) // LENGTH * LENGTH].tofile(f"{folder}/tokens.bin")
        tokens = np.memmap(f"{folder}/tokens.bin", np.uint16, "r")
        dataset = arrow_dataset(np.asarray(tokens), f"{folder}/arrow")
        in_order = zip(tl.Loader(layout, 64, shuffle=False), datasets_loader(dataset, 64, shuffle=False), strict=True)
        assert all(torch.equal(ours["input_ids"], theirs["input_ids"]) for ours, theirs in in_order)
        print_table(
            f"An epoch of shuffled chunks of {LENGTH:,}, from {corpus.num_tokens:,} tokens in the page cache",
            ["Rows", "Loader", "Million tokens/s", "tokenloom's ratio"],
            list(itertools.chain.from_iterable(rates(layout, dataset, tokens, size) for size in (8, 64))),
        )
        print_table(
            "From opening the data to the first batch of a resumed run, in ms",
            ["Position in the epoch", "tokenloom", "datasets, with a sampler that starts there"],
            [first_batches(path, f"{folder}/arrow", fraction) for fraction in (0, 0.5, 0.99)],
        )


if __name__ == "__main__":
    main()
