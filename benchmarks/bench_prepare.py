"""JSON Lines to GPT-2 ids on disk: the whole `tokenloom prepare` command, beside its peers and the bare tokenizer.

Every contender is a fresh process that may use all cores, and starts with nothing cached but the input and the
tokenizer. The ids of each are compared with tokenloom's.
"""

import argparse
import compileall
import json
import os
import shutil
import sys
import time

from harness import MB, WORK, Spread, print_table, python_source, run_command

MODEL = "openai-community/gpt2"
EOS = 50256
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
OUT = WORK / "prepare"
PEERS = {"gigatoken": "datasets.map with gigatoken", "tokenizers": "datasets.map with tokenizers"}


def encoder(engine, definition):
    """A function from texts to the ids of each, ending in the end token."""
    import numpy as np

    if engine == "gigatoken":
        import gigatoken

        fast = gigatoken.Tokenizer(definition)
        return lambda texts: [np.append(fast.encode(text), EOS).astype(np.uint16) for text in texts]
    import tokenizers

    reference = tokenizers.Tokenizer.from_file(definition)
    return lambda texts: [np.array([*row.ids, EOS], np.uint16) for row in reference.encode_batch_fast(texts)]


def run_datasets(engine, definition, source):
    """The usual recipe, tuned: a process a core, batches, two-byte ids and no second copy of the result."""
    import datasets

    engines = {}

    def tokenize(batch):
        if engine not in engines:
            engines[engine] = encoder(engine, definition)
        return {"input_ids": engines[engine](batch["text"])}

    data = datasets.load_dataset("json", data_files=source, split="train", cache_dir=OUT, chunksize=32 << 20)
    features = datasets.Features({"input_ids": datasets.List(datasets.Value("uint16"))})
    data = data.map(tokenize, batched=True, batch_size=256, num_proc=CORES, remove_columns="text", features=features)
    print(json.dumps([file["filename"] for file in data.cache_files]))


def run_bare(definition, source):
    """One core's seconds inside the tokenizer alone: no start-up, parsing or writing."""
    import gigatoken

    fast, seconds = gigatoken.Tokenizer(definition), 0.0
    with open(source, "rb") as lines:
        for line in lines:
            text = json.loads(line)["text"]
            started = time.perf_counter()
            fast.encode(text)
            seconds += time.perf_counter() - started
    print(seconds)


def require_same_ids(corpus, arrow_files):
    import numpy as np
    import pyarrow as pa

    count = 0
    for name in arrow_files:
        for batch in pa.ipc.open_stream(pa.memory_map(name)):
            for ids in batch["input_ids"]:
                if not np.array_equal(ids.values.to_numpy(), corpus[count]):
                    raise AssertionError(f"document {count} differs from the peer's")
                count += 1
    if count != len(corpus):
        raise AssertionError(f"the peer has {count} documents and tokenloom {len(corpus)}")


def afresh(command, folder, **options):
    shutil.rmtree(folder, ignore_errors=True)
    return run_command(command, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--scale", type=int, default=10, help="also prepare this many times the input; 0 to skip")
    arguments = parser.parse_args()

    from huggingface_hub import hf_hub_download

    import tokenloom as tl

    compileall.compile_dir(os.path.dirname(tl.__file__), quiet=1)  # As an installer does, and did for the peers.
    source, folder = python_source(arguments.megabytes), WORK / "corpus-prepare"
    definition = hf_hub_download(MODEL, "tokenizer.json")
    tl.prepare(iter(["Fetch the tokenizer."]), folder, tokenizer=MODEL)
    size = source.stat().st_size
    command = [sys.executable, "-m", "tokenloom", "prepare", "--tokenizer", MODEL, "-o", folder]
    ours = [afresh([*command, source], folder) for _ in range(arguments.repeats)]
    speed = Spread.of([size / cost.seconds for cost in ours]).median
    rows = []

    def report(name, costs, size=size):
        rate = Spread.of([size / MB / cost.seconds for cost in costs])
        cpu, peak = Spread.of([cost.cpu_seconds for cost in costs]), max(cost.peak_bytes for cost in costs)
        rows.append([name, f"{rate:.1f}", f"{speed / MB / rate.median:.2f}", f"{cpu.median:.1f}", peak // MB])

    report("tokenloom prepare", ours)
    rerun = run_command([*command, source])
    for engine in arguments.peers:
        peer = [sys.executable, __file__, "datasets", engine, definition, source]
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
        repeats = arguments.repeats if engine == "gigatoken" else 1
        costs = [afresh(peer, OUT, env=environment) for _ in range(repeats)]
        require_same_ids(tl.Corpus.open(folder), json.loads(costs[-1].output))
        report(PEERS[engine], costs)
    bare = size / float(run_command([sys.executable, __file__, "bare", definition, source]).output)
    rows.append(["gigatoken alone, one core, encoding only", f"{bare / MB:.1f}", f"{speed / bare:.2f}", "", ""])
    if arguments.scale:
        OUT.mkdir(exist_ok=True)
        with (large := OUT / "large.jsonl").open("wb") as out:
            for _ in range(arguments.scale):
                with source.open("rb") as part:
                    shutil.copyfileobj(part, out)
            os.fsync(out.fileno())
        costs = [afresh([*command, large], folder)]
        report(f"tokenloom prepare, {arguments.scale} times the input", costs, size * arguments.scale)
    for leftover in (OUT, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    header = ["", "MB/s", "tokenloom's speed over this", "CPU seconds", "Peak MB, all processes"]
    print_table(f"Preparing {size / MB:.0f} MB of Python source with GPT-2 on {CORES} cores", header, rows)
    print(f"\nA rerun with unchanged input takes {rerun.seconds:.2f} s.")


if __name__ == "__main__":
    contender = {"datasets": run_datasets, "bare": run_bare}.get(sys.argv[1] if sys.argv[1:] else None)
    contender(*sys.argv[2:]) if contender else main()
