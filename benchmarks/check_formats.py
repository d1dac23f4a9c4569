"""Checks other tools' files against those tools' own code: `.venv-peers/bin/python benchmarks/check_formats.py`."""

import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "LOGURU_LEVEL": "ERROR", "TOKENIZERS_PARALLELISM": "false"}

import numpy as np
import tokenizers
import torch
from datatrove.data import Document
from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

import tokenloom as tl

EOS = 0


def random_documents(vocab_size):
    random = np.random.default_rng(vocab_size)
    return [[*random.integers(1, vocab_size, random.integers(3, 40)).tolist(), EOS] for _ in range(30)]


def listed(documents):
    return [document.tolist() for document in documents]


def report(what, agrees):
    print("ok    " if agrees else "FAILED", what, flush=True)
    return agrees


def check_megatron(folder, vocab_size, dtype):
    documents = random_documents(vocab_size)
    tl.prepare([{"input_ids": ids} for ids in documents], folder / "corpus", record=tl.Tokens(), eos=EOS)
    command = ["export", folder / "corpus", "--format", "megatron", "-o", folder / "ours"]
    subprocess.run([sys.executable, "-m", "tokenloom", *command], check=True, stdout=subprocess.DEVNULL)
    for mapped in (True, False):
        theirs = IndexedDataset(str(folder / "ours"), mmap=mapped)
        same = listed(theirs[number] for number in range(len(theirs))) == documents and theirs[0].dtype == dtype
        edges = theirs.document_indices.tolist() == list(range(len(documents) + 1))
        yield report(f"megatron-core reads our {dtype.__name__} export, mmap={mapped}", same and edges)
    for pieces, multimodal in product((1, 3), (False, True)):
        prefix = folder / f"theirs-{pieces}-{multimodal}"
        builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
        for ids in documents:
            for sequence in torch.tensor(ids).tensor_split(pieces):
                builder.add_item(sequence)
            builder.end_document()
        builder.finalize(f"{prefix}.idx")
        what = f"we read megatron-core's {dtype.__name__}, {pieces} sequences a document, multimodal={multimodal}"
        yield report(what, listed(tl.Corpus.open(prefix)) == documents)


def check_datatrove(folder, vocab_size, loss):
    """A word is an id, so the expected ids are known. With `loss`, each document's first word is not scored."""
    documents, definition = random_documents(vocab_size), str(folder / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(vocab_size)}, "1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(definition)
    texts = [
        Document(" ".join(map(str, ids[:-1])), "", metadata={"no_loss_ranges": [(0, len(str(ids[0])) + 1)]})
        for ids in documents
    ]

    def write(name, **settings):
        out = folder / f"{name}-{loss}"
        writer = DocumentTokenizer(str(out), definition, eos_token="0", save_loss_metadata=loss, seed=0, **settings)
        for rank, share in enumerate([texts[:20], texts[20:], []]):  # A task without input leaves empty files.
            writer.run(share, rank, 3)
        return out

    outputs = {
        "in order": (plain := write("plain", shuffle_documents=False)),
        "without metadata": write("bare", shuffle_documents=False, save_final_metadata=False),
        "without an index": write("unindexed", shuffle_documents=False, save_index=False),
        "shuffled": write("shuffled", max_tokens_per_file=100),
        "merged": (merged := folder / f"merged-{loss}"),
    }
    DocumentTokenizerMerger(str(plain), str(merged), "all", 200, save_loss_metadata=loss, seed=0, progress=False).run()
    for name, out in outputs.items():
        corpus = tl.Corpus.open(out, eos_id=EOS if name == "without an index" else None)
        arranged = sorted if name in ("shuffled", "merged") else list
        same = arranged(listed(corpus)) == arranged(documents)
        if loss:
            same &= all(corpus.loss_mask(n).tolist() == [0] + [1] * (len(ids) - 1) for n, ids in enumerate(corpus))
        yield report(f"we read datatrove's folder {name}, {vocab_size:,} words, loss file={loss}", same)


def main():
    results = []
    for vocab_size, dtype in ((60_000, np.uint16), (90_000, np.int32)):
        with tempfile.TemporaryDirectory() as folder:
            results += check_megatron(Path(folder), vocab_size, dtype)
            for loss in (False, True):
                results += check_datatrove(Path(folder), vocab_size, loss)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
