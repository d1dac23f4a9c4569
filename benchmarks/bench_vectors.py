"""Batches of 1,024-wide vectors: prepared against a bare memory copy, and in place against pyarrow's own reading."""

import argparse
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import MB, WORK, Spread, print_table, run_command

import tokenloom as tl

WIDTH, BATCH_VECTORS, GROUP_ROWS = 1024, 4096, 256
COLUMNS = ["vectors", "sentences"]


def data_set(documents):
    """A Parquet file of float32 vectors and their sentences, 8 to 56 a document, beside a column that is not needed."""
    path = WORK / f"vectors-{documents}.parquet"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        random, writer = np.random.default_rng(0), None
        for _ in range(documents // GROUP_ROWS):
            offsets = np.cumsum([0, *random.integers(8, 57, GROUP_ROWS)], dtype=np.int32)
            numbers = random.standard_normal(offsets[-1] * WIDTH, np.float32)
            vectors = pa.ListArray.from_arrays(offsets, pa.FixedSizeListArray.from_arrays(numbers, WIDTH))
            sentences = pa.ListArray.from_arrays(offsets, [random.bytes(50).hex() for _ in range(offsets[-1])])
            raw = [random.bytes(4000) for _ in range(GROUP_ROWS)]
            table = pa.table({"vectors": vectors, "sentences": sentences, "raw": raw})
            writer = writer or pq.ParquetWriter(path.with_suffix(".partial"), table.schema)
            writer.write_table(table)
        writer.close()
        path.with_suffix(".partial").replace(path)
    return path


def record(dtype):
    return tl.Vectors("vectors", source_text="sentences", dtype=dtype)


def loader(data, layout, **options):
    if layout == "Padded, token budget":
        return tl.Loader(tl.Padded(data), max_tokens=BATCH_VECTORS, tensors="numpy", **options)
    return tl.Loader(getattr(tl, layout)(data, 128), BATCH_VECTORS // 128, tensors="numpy", **options)


def drain(batches):
    return sum(int(batch["attention_mask"].sum()) for batch in batches)


def arrow_batches(path):
    """The fastest of pyarrow's ways here that do not hold the whole file."""
    file = pq.ParquetFile(path)
    for group in range(file.num_row_groups):
        yield file.read_row_group(group, COLUMNS)["vectors"].chunk(0).values


def compare(ours, peer, vectors, repeats):
    """Rates in thousands of vectors a second and their ratio, by the clock and by CPU time. The two take turns."""
    times = np.empty((repeats, 2, 2))
    for repeat in range(repeats):
        for side, function in enumerate((ours, peer)):
            started = np.array([time.perf_counter(), time.process_time()])
            assert function() == vectors
            times[repeat, side] = [time.perf_counter(), time.process_time()] - started
    rates = [f"{Spread.of(vectors / times[:, side, 0] / 1000):,.0f}" for side in (0, 1)]
    return [*rates, *(f"{Spread.of(times[:, 1, clock] / times[:, 0, clock]):.2f}" for clock in (0, 1))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=4096)
    parser.add_argument("--stream", help="only stream this file, to measure memory")
    args = parser.parse_args()
    if args.stream:
        drain(loader(tl.Stream(args.stream, record=record("float16")), "Chunks"))
        return

    path = data_set(args.documents)
    corpus = tl.prepare(path, WORK / f"vectors-{args.documents}", record=record("float16"))
    vectors, header = corpus.num_tokens, ["tokenloom, k/s", "peer, k/s", "ratio", "ratio by CPU time"]
    stored = np.concatenate([np.asarray(part.flatten()).astype(np.float16) for part in arrow_batches(path)])
    stored = stored.reshape(-1, WIDTH)
    for data in (corpus, tl.Stream(path, record=record("float16"))):
        batches = loader(data, "Chunks", shuffle=False)
        assert np.array_equal(np.concatenate([b["vectors"][b["attention_mask"] == 1] for b in batches]), stored)

    def copy():
        return sum(len(stored[start : start + BATCH_VECTORS].copy()) for start in range(0, vectors, BATCH_VECTORS))

    rows = []
    for layout in ("Chunks", "Packed", "Padded, token budget"):
        batches = loader(corpus, layout)
        rows.append([layout, *compare(lambda batches=batches: drain(batches), copy, vectors, 7)])
    print_table("Prepared float16 vectors, shuffled, against a memory copy", ["layout", *header], rows)

    rows = []
    for dtype, layout in [("float32", "Chunks"), ("float16", "Chunks"), ("float16", "Padded, token budget")]:
        batches = loader(tl.Stream(path, record=record(dtype)), layout)
        figures = compare(lambda b=batches: drain(b), lambda: sum(map(len, arrow_batches(path))), vectors, 3)
        rows.append([layout, dtype, *figures])
    print_table("Float32 Parquet read in place, shuffled, against pyarrow", ["layout", "cast to", *header], rows)

    rows = []
    for file in (data_set(args.documents // 2), path):
        cost = run_command([sys.executable, __file__, "--stream", file])
        rows.append([f"{file.stat().st_size / MB:,.0f}", f"{cost.peak_bytes / MB:,.0f}"])
    print_table("Memory of a stream with the default buffer", ["file, MB", "peak, MB"], rows)


if __name__ == "__main__":
    main()
