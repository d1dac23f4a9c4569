"""`python -m peers.preparers NAME TOKENIZER_JSON INPUT_FOLDER OUTPUT_FOLDER`, and readers of what each writes."""

import sys
from functools import partial
from pathlib import Path

import bench_prepare
import numpy as np
import orjson
from bench_prepare import CORES, encoder


def run_datasets(definition, files, out):
    bench_prepare.OUT = out
    bench_prepare.run_datasets("gigatoken", definition, files)


def run_datatrove(definition, files, out):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    writer = DocumentTokenizer(out, definition, eos_token="<|endoftext|>", shuffle_documents=False, batch_size=64)
    steps = [JsonlReader(str(Path(files[0]).parent)), writer]
    LocalPipelineExecutor(steps, tasks=CORES, logging_dir=f"{out}/logs", start_method="fork").run()


def documents_of(definition, file):
    encode = encoder("gigatoken", definition)
    with open(file, "rb") as lines:
        for line in lines:
            yield from encode([orjson.loads(line)["text"]])


def run_litdata(definition, files, out):
    from litdata import TokensLoader, optimize

    settings = {"chunk_size": 1 << 24, "num_workers": CORES, "start_method": "fork", "verbose": False}
    optimize(partial(documents_of, definition), files, out, item_loader=TokensLoader(), **settings)


def written_ids(name, out):
    """The ids in a peer's output, as arrays of whole documents."""
    if name == "datasets":
        import pyarrow as pa

        for file in out.rglob("cache-*.arrow"):
            for batch in pa.ipc.open_stream(pa.memory_map(str(file))):
                yield batch["input_ids"].flatten().to_numpy()
    elif name == "datatrove":
        yield from (np.fromfile(file, np.uint16) for file in out.glob("*.ds"))
    else:
        for chunk in orjson.loads((out / "index.json").read_bytes())["chunks"]:
            yield np.fromfile(out / chunk["filename"], np.uint16, offset=4 * (chunk["chunk_size"] + 2))


if __name__ == "__main__":
    name, definition, inputs, out = sys.argv[1:]
    globals()[f"run_{name}"](definition, sorted(map(str, Path(inputs).iterdir())), out)
