"""A mixture of a hundred sources, beside one source and `datasets.interleave_datasets`."""

import tempfile
import warnings
from pathlib import Path

import datasets
import numpy as np
from bench_load import LENGTH, arrow_dataset, datasets_loader
from harness import print_table
from loading import python_corpus, token_rates

import tokenloom as tl

SOURCES = 100


def main():
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", tl.TokenloomWarning)
    whole = tl.Corpus.open(python_corpus())
    ids = np.concatenate([document.astype(np.uint16) for document in whole])
    parts = np.array_split(ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH), SOURCES)
    weights = 1 / np.arange(10, SOURCES + 10)
    weights /= weights.sum()
    with tempfile.TemporaryDirectory() as folder:
        layouts, tables = {}, []
        for number, rows in enumerate(parts):
            records = [{"input_ids": row} for row in rows]
            corpus = tl.prepare(records, Path(folder, f"corpus-{number}"), record=tl.Tokens(), workers=1)
            layouts[str(number)] = tl.Chunks(corpus, LENGTH)
            tables.append(arrow_dataset(rows, Path(folder, f"arrow-{number}")))
            assert corpus[0].tolist() == tables[-1][0]["input_ids"][0].as_py()
        mix = tl.Mix(layouts, dict(zip(layouts, weights, strict=True)))
        interleaved = datasets.interleave_datasets(tables, weights, seed=0, stopping_strategy="all_exhausted")
        interleaved = interleaved.with_format("arrow")
        rows = []
        for size in (8, 64):
            mixed, single = tl.Loader(mix, size), tl.Loader(tl.Chunks(whole, LENGTH), size)
            found = token_rates(
                {
                    f"tokenloom, {SOURCES} sources": mixed.cycle,
                    "tokenloom, one source": single.cycle,
                    "interleave_datasets, Arrow format": lambda size=size: datasets_loader(interleaved, size),
                },
                repeats=3,
            )
            ours = next(iter(found.values())).median
            rows += [[size, name, f"{rate:,.0f}", f"{ours / rate.median:.2f}"] for name, rate in found.items()]
    print_table(
        f"Shuffled, weighted rows of {LENGTH:,}", ["Rows", "Loader", "Million tokens/s", "The mixture's ratio"], rows
    )


if __name__ == "__main__":
    main()
