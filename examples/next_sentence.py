"""Train a small model to predict the vector of a text's next sentence, on the CPU.

It needs the "sentences" extra. The text is embedded once; later runs reuse the corpus.
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
from torch import nn

import tokenloom as tl


class Model(nn.Module):
    def __init__(self, width, hidden=128):
        super().__init__()
        self.recurrent, self.out = nn.GRU(width, hidden, batch_first=True), nn.Linear(hidden, width)

    def forward(self, vectors):
        # A sentence resembles the one before it, so the model learns what to add to that.
        return vectors + self.out(self.recurrent(vectors)[0])


def summed_loss(model, batch):
    """The cosine distance between each prediction and the next sentence's vector."""
    batch = batch.to(torch.float32)
    similarity = nn.functional.cosine_similarity(model(batch["vectors"]), batch["targets"], dim=-1)
    return ((1 - similarity) * batch["loss_mask"]).sum()


@torch.no_grad()
def mean_loss(model, loader):
    sums = [(summed_loss(model, batch).item(), batch.num_targets) for batch in loader]
    return sum(loss for loss, _ in sums) / sum(count for _, count in sums)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help='a text file, or JSON Lines or Parquet with a "text" field')
    parser.add_argument("--folder", type=Path, default=Path("build/next_sentence"), help="for the corpus")
    parser.add_argument("--embed", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    corpus = tl.prepare(args.text, args.folder / "corpus", record=tl.Sentences(args.embed))
    print(corpus)
    corpus = corpus.select(corpus.lengths > 1)  # A lone sentence has no next one.
    # A single long text has no documents to hold out.
    parts = corpus.split(train=0.9, valid=0.1) if len(corpus) >= 10 else {"train": corpus}
    layouts = {name: tl.Padded(part, 32, overflow="split", shift=True) for name, part in parts.items()}
    loaders = {name: tl.Loader(layout, max_tokens=512) for name, layout in layouts.items()}

    torch.manual_seed(0)
    model = Model(corpus[0].shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    held_out = mean_loss(model, loaders["valid"]) if "valid" in loaders else None
    for batch in islice(loaders["train"].cycle(), args.steps):
        loss = summed_loss(model, batch) / batch.loss_divisor
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {batch.step} loss {loss.item():.4f}")
    if held_out is not None:
        print(f"held-out loss {held_out:.4f} before, {mean_loss(model, loaders['valid']):.4f} after")


if __name__ == "__main__":
    main()
