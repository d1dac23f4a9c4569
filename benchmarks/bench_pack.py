"""Packing: the time to the first batch, the fill, and the rate of packed batches, beside TRL and lightbinpack."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import Spread, print_table, run_command, timed

LENGTH = 2048
MILLION = 1_000_000
IDS = np.arange(1, 50_000, dtype=np.int32)
ROOT = Path(__file__).resolve().parents[1]


def document_lengths(count):
    return np.random.default_rng(0).lognormal(np.log(300), 1.0, count).astype(np.int64).clip(2, LENGTH)


def stored(folder, lengths, shards=1, filled=False):
    """Shards with these lengths. Packing reads no ids, so unless `filled` they are a hole in the file."""
    sys.path.insert(0, str(ROOT / "tests"))
    from scale.synthetic import sparse_corpus

    return sparse_corpus(folder, shards, lengths, (lambda _: np.resize(IDS, lengths.sum())) if filled else None)


def trl_dataset(lengths):
    import datasets
    import pyarrow as pa

    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    ids = pa.ListArray.from_arrays(offsets, np.resize(IDS, offsets[-1]))
    return datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="documents")


def run_lightbinpack():
    from lightbinpack import pack

    lengths = document_lengths(MILLION).tolist()
    seconds = timed(lambda: pack(lengths, LENGTH, strategy="obfd"))
    print(json.dumps([seconds, len(pack(lengths, LENGTH, strategy="obfd"))]))


def first_batches(folder):
    from trl import pack_dataset

    import tokenloom as tl

    def first_batch(corpus):
        return next(iter(tl.Loader(tl.Packed(corpus, LENGTH), 8)))

    found = {}
    for shards, name in ((1, "tokenloom"), (10, "tokenloom, ten million")):
        corpus = stored(folder / name, document_lengths(MILLION), shards)
        seconds = timed(lambda corpus=corpus: first_batch(corpus))
        found[name] = seconds, corpus.num_tokens, len(tl.Rows(tl.Packed(corpus, LENGTH)))
    tokens = found["tokenloom"][1]
    seconds, rows = json.loads(run_command([ROOT / ".venv-peers/bin/python", __file__, "lightbinpack"]).output)
    found["lightbinpack, assigning only"] = Spread(*seconds), tokens, rows
    dataset = trl_dataset(document_lengths(MILLION))
    for size in (1000, 100_000):
        started = time.perf_counter()
        packed = pack_dataset(dataset, LENGTH, map_kwargs={"batch_size": size})
        seconds = Spread.of([time.perf_counter() - started])
        assert sum(map(sum, packed["seq_lengths"])) == tokens
        found[f"TRL pack_dataset, {size:,} at a time"] = seconds, tokens, len(packed)
    ours = found["tokenloom"][0].median
    print_table(
        f"A million documents (log-normal, median 300) packed at {LENGTH:,}, to the first batch",
        ["", "Seconds", "Times tokenloom's", "Fill"],
        [
            [name, f"{seconds:.3f}", f"{seconds.median / ours:.1f}", f"{tokens / rows / LENGTH:.4%}"]
            for name, (seconds, tokens, rows) in found.items()
        ],
    )


def rates(folder):
    from loading import token_rates
    from torch.utils.data import DataLoader
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    import tokenloom as tl

    lengths = document_lengths(MILLION // 5)
    layout = tl.Packed(stored(folder / "filled", lengths, filled=True), LENGTH)
    packed = pack_dataset(trl_dataset(lengths), LENGTH)
    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    assert {"input_ids", "labels", "position_ids"} <= collate([packed[0]]).keys()
    rows = []
    for size in (8, 64):
        loader = tl.Loader(layout, size)
        contenders = {"tokenloom": lambda loader=loader: loader}
        for name, dataset in {"lists": packed, "tensors": packed.with_format("torch")}.items():
            peer = DataLoader(dataset, size, shuffle=True, collate_fn=collate)
            contenders[f"TRL's packed dataset and collator, {name}"] = lambda peer=peer: peer
        found = token_rates(contenders, repeats=3)
        ours = found["tokenloom"].median
        rows += [[size, name, f"{rate:,.1f}", f"{ours / rate.median:.1f}"] for name, rate in found.items()]
    header = ["Rows", "Loader", "Million tokens/s", "tokenloom's ratio"]
    print_table("Shuffled packed batches with labels and positions", header, rows)


def main():
    import datasets

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        first_batches(Path(folder))
        rates(Path(folder))


if __name__ == "__main__":
    run_lightbinpack() if sys.argv[1:] == ["lightbinpack"] else main()
