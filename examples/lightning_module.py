"""Train, validate and test a small recurrent model with Lightning, and then score every line of the text.

Stop it and run it again: it goes on from its last checkpoint.
"""

import argparse
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchmetrics import MeanMetric

import tokenloom as tl
from tokenloom.lightning import DataModule


class Model(pl.LightningModule):
    def __init__(self, vocab_size, width=32):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.layer = nn.GRU(width, width, batch_first=True)
        self.mean_loss = MeanMetric()

    def forward(self, batch):
        """The summed loss of each row."""
        logits = self.head(self.layer(self.tokens(batch["input_ids"]))[0])
        return nn.functional.cross_entropy(logits.mT, batch["targets"], reduction="none").sum(1)

    def training_step(self, batch):
        return self(batch).sum() / batch.loss_divisor

    def validation_step(self, batch):
        self.mean_loss.update(self(batch).sum() / max(batch.num_targets, 1), weight=batch.num_targets)
        self.log("loss", self.mean_loss, prog_bar=True)

    test_step = validation_step

    def predict_step(self, batch):
        return list(zip(self(batch).tolist(), batch.metadata["line"].to_pylist(), strict=False))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file; each line is a document")
    parser.add_argument("--folder", type=Path, default=Path("build/lightning"), help="for the corpus and checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    corpus = tl.prepare(args.text, args.folder / "corpus", tokenizer="bytes", record=tl.Text(split="line"))
    data = DataModule.from_corpus(
        corpus, lambda part: tl.Padded(part, 128, overflow="truncate", shift=True), valid=0.1, test=0.1, batch_size=16
    )

    pl.seed_everything(0)
    model, last = Model(data.vocab_size), args.folder / "latest.ckpt"
    saver = ModelCheckpoint(args.folder, last.stem, every_n_train_steps=10, enable_version_counter=False)
    trainer = pl.Trainer(max_steps=args.steps, devices=1, callbacks=[saver], logger=False)
    trainer.fit(model, data, ckpt_path=last if last.exists() else None)
    loss = trainer.test(model, data, verbose=False)[0]["loss"]
    scores = [score for batch in trainer.predict(model, data) for score in batch]
    print(
        f"step {trainer.global_step} test loss {loss:.4f}; line {max(scores)[1]} is the least likely of {len(scores)}"
    )


if __name__ == "__main__":
    main()
