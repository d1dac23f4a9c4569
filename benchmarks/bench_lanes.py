"""Lanes, document lanes and windows, against the loops that people write for them."""

import time
import tracemalloc

import numpy as np
import torch
from harness import MB, Spread, print_table, timed

import tokenloom as tl

SENTENCES = 400_000
LOOP_SENTENCES = 40_000


def sentences(count):
    """Lengths like those of the One Billion Word benchmark: 27 tokens on average, markers included."""
    generator = np.random.default_rng(0)
    lengths = generator.gamma(4, 6.25, count).astype(np.int64) + 3
    return np.split(generator.integers(0, 793_470, lengths.sum()), np.cumsum(lengths)[:-1])


def copy_loop(tensors, lanes, length):
    """Copies each sentence into its lane. The tensors are made beforehand, and the batch is in their own order."""
    queue, held = iter(tensors), [(None, 0, 0)] * lanes
    while True:
        inputs, targets = (torch.empty(lanes, length, dtype=torch.int64) for _ in range(2))
        for lane, (sentence, place, pairs) in enumerate(held):
            column = 0
            while column < length:
                if place == pairs:
                    if (sentence := next(queue, None)) is None:
                        return
                    place, pairs = 0, len(sentence) - 1
                count = min(pairs - place, length - column)
                inputs[lane, column : column + count] = sentence[place : place + count]
                targets[lane, column : column + count] = sentence[place + 1 : place + count + 1]
                place, column = place + count, column + count
            held[lane] = sentence, place, pairs
        yield {"input_ids": inputs, "targets": targets}


def slice_loop(stream, lanes, length):
    """Slices a matrix of int64 ids that is held in memory."""
    matrix = stream[: len(stream) // lanes * lanes].view(lanes, -1)
    for start in range(0, matrix.shape[1] - 1, length):
        stop = min(start + length, matrix.shape[1] - 1)
        yield {"input_ids": matrix[:, start:stop].contiguous(), "targets": matrix[:, start + 1 : stop + 1].contiguous()}


def require_equal(ours, theirs):
    for batch, expected in zip(ours, theirs, strict=True):
        assert all(torch.equal(batch[key], expected[key]) for key in expected)


def rate(batches):
    """Millions of positions in a second of CPU time, from a standing start."""
    rates = []
    for _ in range(3):
        started = time.process_time()
        positions = sum(batch["input_ids"].numel() for batch in batches())
        rates.append(positions / (time.process_time() - started) / 1e6)
    return Spread.of(rates)


def compare_document_lanes(documents, corpus, lanes, length):
    tensors = [torch.from_numpy(ids) for ids in documents[:LOOP_SENTENCES]]
    same = tl.DocumentLanes(corpus.select(range(len(tensors))), length, keep_tail=False)
    require_equal(tl.Loader(same, lanes, shuffle=False), copy_loop(tensors, lanes, length))
    loop, layout = rate(lambda: copy_loop(tensors, lanes, length)), tl.DocumentLanes(corpus, length)
    for order, shuffle in {"in order": False, "shuffled": True}.items():
        ours = rate(lambda shuffle=shuffle: tl.Loader(layout, lanes, shuffle=shuffle))
        yield f"DocumentLanes, {order}", f"{lanes} x {length}", ours, loop


def compare_lanes(stream, corpus, lanes, length):
    layout = tl.Lanes(corpus, length)
    require_equal(tl.Loader(layout, lanes), slice_loop(stream, lanes, length))
    ours, loop = rate(lambda: tl.Loader(layout, lanes)), rate(lambda: slice_loop(stream, lanes, length))
    yield "Lanes", f"{lanes} x {length}", ours, loop


def first_batch(name, make):
    def start():
        next(iter(tl.Loader(make(), 32)))

    seconds = timed(start)
    tracemalloc.start()
    start()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return name, f"{seconds.median * 1000:.1f}", f"{peak / MB:.1f}"


def main():
    torch.set_num_threads(1)
    documents = sentences(SENTENCES)
    corpus, stream = tl.Corpus.from_documents(documents), torch.from_numpy(np.concatenate(documents))
    results = [row for shape in [(64, 32), (32, 512)] for row in compare_document_lanes(documents, corpus, *shape)]
    results += [row for shape in [(20, 35), (32, 512)] for row in compare_lanes(stream, corpus, *shape)]
    print_table(
        "Lanes, in millions of positions a second",
        ["layout", "batch", "tokenloom", "loop", "ratio"],
        [[*row, f"{ours:.1f}", f"{loop:.1f}", f"{ours.median / loop.median:.2f}"] for *row, ours, loop in results],
    )
    layouts = {
        "Windows across documents, stride 1": lambda: tl.Windows(corpus, 512, 1, across_documents=True),
        "Windows within documents, stride 1": lambda: tl.Windows(corpus, 8, 1),
        "Lanes": lambda: tl.Lanes(corpus, 512),
        "DocumentLanes": lambda: tl.DocumentLanes(corpus, 512),
    }
    print_table(
        f"From a corpus of {SENTENCES:,} documents and {corpus.num_tokens:,} tokens to the first batch",
        ["layout", "ms", "peak MB"],
        [first_batch(name, make) for name, make in layouts.items()],
    )


if __name__ == "__main__":
    main()
