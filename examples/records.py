"""Score every record of a log of network measurements by how badly an autoencoder reconstructs it.

The log is made up here: most answers are ordinary, and a few are block pages from the wrong address.
"""

import argparse
import csv
import json
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import torch
from torch import nn

import tokenloom as tl

RECORD = tl.Fields(
    "response.text",
    ["address", "flags.connected", "flags.tls"],
    duration=("start", "end"),
    unit=0.1,
    max_text=24,
    ranges={"address": 256, "flags.connected": 2, "flags.tls": 2, "duration": 600},
)


def write_log(path, count):
    pick, start = random.Random(0), datetime(2024, 3, 1, tzinfo=UTC)
    with path.open("w") as file:
        for number in range(count):
            site, odd = pick.randrange(8), number % 100 == 50
            record = {
                "id": number,
                "domain": f"site-{site}.example",
                "address": [pick.randrange(256) for _ in range(4)] if odd else [192, 0, 2, 10 + site],
                "flags": {"connected": True, "tls": not odd},
                "start": start.isoformat(),
                "end": (
                    start := start + timedelta(seconds=pick.uniform(5, 50) if odd else pick.uniform(0.1, 0.3))
                ).isoformat(),
                "response": {"text": f"Blocked, case {pick.getrandbits(32):x}" if odd else f"200 OK from site {site}"},
            }
            print(json.dumps(record), file=file)


class Autoencoder(nn.Module):
    def __init__(self, vocab_size, width=48, code=8):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(64, width)
        self.encode, self.expand = nn.Linear(width, code), nn.Linear(code, width)
        self.decode = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, vocab_size))

    def forward(self, input_ids, attention_mask, labels):
        """Each record's mean loss."""
        lengths = attention_mask.sum(1, keepdim=True)
        code = self.encode((self.tokens(input_ids) * attention_mask[..., None]).sum(1) / lengths)
        logits = self.decode(self.expand(code)[:, None] + self.positions.weight[: input_ids.shape[1]])
        losses = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return (losses.view_as(labels) / lengths).sum(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/records"))
    parser.add_argument("--records", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    write_log(log := args.folder / "log.jsonl", args.records)

    corpus = tl.prepare(log, args.folder / "corpus", tokenizer="bytes", record=RECORD, metadata=["id", "domain"])
    splits = corpus.split(train=0.7, valid=0.1, test=0.2)
    loaders = {name: tl.Loader(tl.Padded(split), 32, shuffle=name == "train") for name, split in splits.items()}
    torch.manual_seed(0)
    model = Autoencoder(corpus.vocab_size)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    @torch.no_grad()
    def mean_loss(name):
        return torch.cat([model(**batch) for batch in loaders[name]]).mean()

    for epoch in range(args.epochs):
        for batch in loaders["train"]:
            model(**batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch} valid loss {mean_loss('valid'):.3f}")
    print(f"test loss {mean_loss('test'):.3f}")

    with (args.folder / "scores.csv").open("w", newline="") as file, torch.no_grad():
        writer = csv.writer(file)
        writer.writerow(["id", "domain", "score"])
        for batch in tl.Loader(tl.Padded(corpus), 256, shuffle=False):
            columns = batch.metadata.select(["id", "domain"]).to_pydict().values()
            writer.writerows(zip(*columns, model(**batch).tolist(), strict=True))
    print(f"wrote a score for each of {len(corpus):,} records to {args.folder / 'scores.csv'}")


if __name__ == "__main__":
    main()
