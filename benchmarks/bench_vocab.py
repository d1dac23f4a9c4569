"""Building a word vocabulary and encoding a corpus of WikiText-103's size, against a `Counter` and a dictionary loop.

Usage: bench_vocab.py [TEXT_FILE] [--megabytes N]. The text is repeated up to that size; give WikiText-2's training file
where you have it. Without one, the text is drawn to WikiText's word frequencies and lengths of words and lines.
"""

import argparse
import hashlib
import shutil
import sys
from pathlib import Path

import numpy as np
from harness import MB, WORK, print_table, run_command

import tokenloom as tl

OURS = """
import sys
import tokenloom as tl
tl.prepare(sys.argv[1], sys.argv[2], tokenizer=tl.Vocab.build(sys.argv[1]), record=tl.Text(split="line"))
"""
PEER = """
import sys
from array import array
from collections import Counter

def main(path, output):
    counts = Counter()
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            counts.update(line.split())
    ids = {word: index for index, word in enumerate(["<eos>", *(word for word, _ in counts.most_common())])}
    tokens = array("I")
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            tokens.fromlist([ids[word] for word in line.split()])
            tokens.append(0)
    with open(output, "wb") as file:
        tokens.tofile(file)

main(*sys.argv[1:])
"""


def drawn_text() -> bytes:
    """Two million words of 33,000 kinds by Zipf's law, commoner ones shorter, in paragraphs between blank lines."""
    random = np.random.default_rng(0)
    ranks = np.arange(1, 33_001)
    letters = np.array(list("etaoinshrdlucmfwypvbgk" * 40 + "é"))
    words = np.array(["".join(random.choice(letters, 1 + random.poisson(0.65 * np.log(rank)))) for rank in ranks])
    drawn = random.choice(words, 2_000_000, p=1 / ranks / np.sum(1 / ranks))
    paragraphs = np.split(drawn, np.sort(random.choice(len(drawn), 24_000, replace=False)))
    return "".join(f" {' '.join(each)} \n" + " \n" * (index % 2) for index, each in enumerate(paragraphs)).encode()


def digest_of(corpus: tl.Corpus) -> str:
    digest = hashlib.sha256()
    for ids in corpus:
        digest.update(ids.astype(np.uint32))
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--megabytes", type=int, default=540)
    arguments = parser.parse_args()
    folder = WORK / "vocab"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    text, path = arguments.text.read_bytes() if arguments.text else drawn_text(), folder / "train.txt"
    with path.open("wb") as file:
        file.writelines([text] * max(1, round(arguments.megabytes * MB / len(text))))
    peer = run_command([sys.executable, "-c", PEER, path, folder / "peer.bin"])
    ours = run_command([sys.executable, "-c", OURS, path, folder / "corpus"])
    corpus = tl.Corpus.open(folder / "corpus")
    with (folder / "peer.bin").open("rb") as file:
        assert digest_of(corpus) == hashlib.file_digest(file, "sha256").hexdigest(), "The ids differ."
    rows = [
        [
            name,
            f"{cost.seconds:.1f}",
            f"{cost.cpu_seconds:.1f}",
            f"{corpus.num_tokens / cost.seconds / 1e6:.1f}",
            f"{peer.seconds / cost.seconds:.1f}",
            f"{cost.peak_bytes / MB:,.0f}",
        ]
        for name, cost in (("Counter and dict", peer), ("tokenloom", ours))
    ]
    title = f"Count and encode {corpus.num_tokens:,} tokens of {arguments.text or 'drawn text'}"
    print_table(title, ["", "seconds", "CPU seconds", "million tokens/s", "ratio", "peak MB"], rows)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
