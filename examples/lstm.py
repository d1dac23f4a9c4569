"""Train a small stateful LSTM on WikiText-2 lanes, and report its validation perplexity at two context lengths.

python examples/lstm.py PATH

PATH is the WikiText-2 archive or its folder. The default run takes about two minutes on one CPU core.
"""

import argparse
import math
from itertools import islice

import numpy as np
import torch
from torch import nn

import tokenloom as tl


class Model(nn.Module):
    """Words are numbered by falling count, so an adaptive softmax can spend little on the rare ones."""

    def __init__(self, vocab_size, width=128):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(width, vocab_size, [vocab_size // 32, vocab_size // 6], 2.0, True)

    def forward(self, batch, state=None):
        """The summed loss, and the state that the next batch of the same lanes starts from."""
        hidden, state = self.lstm(self.embedding(batch["input_ids"]), None if batch.reset else state)
        scored = batch["targets"] != -100
        return -self.softmax(hidden[scored], batch["targets"][scored]).output.sum(), [part.detach() for part in state]


def train(model, corpus, steps):
    loader = tl.Loader(tl.Lanes(corpus, 35, roll=True), batch_size=32)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    state = None
    for batch in islice(loader.cycle(), steps):
        loss, state = model(batch, state)
        loss = loss / batch.loss_divisor
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if batch.step % 200 == 0:
            print(f"step {batch.step}: loss {loss.item():.2f}", flush=True)


@torch.no_grad()
def validate(model, corpus, context):
    """Each window starts from a cleared state, so no target sees more than `context` tokens."""
    windows = tl.Windows(corpus, context, context // 2, across_documents=True, shift=True)
    loss = targets = 0
    for batch in tl.Loader(windows, batch_size=4096 // context):
        loss += model(batch)[0].item()
        targets += batch.num_targets
    return math.exp(loss / targets)


def unigram_perplexity(train_ids, valid_ids, vocab_size):
    counts = np.bincount(train_ids, minlength=vocab_size) + 1
    return math.exp(-np.log(counts / counts.sum())[valid_ids[1:]].mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="the WikiText-2 archive or its folder")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    data = tl.presets.load("wikitext-2", arguments.path)
    model = Model(data["train"].vocab_size)
    train(model, data["train"], arguments.steps)

    ids = [np.concatenate(list(data[split])) for split in ("train", "valid")]
    print(f"validation perplexity, unigram model: {unigram_perplexity(*ids, data['train'].vocab_size):.1f}")
    for context in (4, 64):
        print(f"validation perplexity, LSTM with context {context}: {validate(model, data['valid'], context):.1f}")


if __name__ == "__main__":
    main()
