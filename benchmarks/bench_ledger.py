"""The ledger of ten million documents under each layout. We know of no peer that makes one."""

import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

from bench_pack import LENGTH, MILLION, document_lengths, stored
from harness import print_table

import tokenloom as tl

ROWS = {"batch_size": 8}
CASES = {
    "Chunks": (tl.Chunks, ROWS),
    "Chunks, isolated": (partial(tl.Chunks, isolate=True), ROWS),
    "Packed": (tl.Packed, ROWS),
    "Padded": (tl.Padded, ROWS),
    "Padded, token budget": (tl.Padded, {"max_tokens": 8 * LENGTH}),
    "Windows": (partial(tl.Windows, stride=LENGTH // 2), ROWS),
    "Lanes": (tl.Lanes, ROWS),
    "DocumentLanes": (tl.DocumentLanes, ROWS),
}


def main():
    warnings.simplefilter("ignore", tl.TokenloomWarning)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        corpus = stored(Path(folder, "corpus"), document_lengths(MILLION // 10), shards=100)
        for name, (layout, settings) in CASES.items():
            started = time.perf_counter()
            loader = tl.Loader(layout(corpus, LENGTH), tensors="numpy", **settings)
            made = time.perf_counter()
            assert loader.ledger().tokens == corpus.num_tokens
            rows.append([name, f"{made - started:.2f}", f"{time.perf_counter() - made:.2f}"])
    print_table(f"{len(corpus):,} documents without loss masks, in seconds", ["", "Making the loader", "Ledger"], rows)


if __name__ == "__main__":
    main()
