"""Pretrain a small transformer on a text file, such as WikiText-2's wiki.train.tokens, on the CPU.

Kill it at any moment and run it again: it goes on from its last checkpoint with the losses that it would have had.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import tokenloom as tl


class Model(nn.Module):
    def __init__(self, vocab_size, length, width=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, input_ids):
        mask = nn.Transformer.generate_square_subsequent_mask(input_ids.shape[1])
        hidden = self.layers(self.tokens(input_ids) + self.positions.weight, mask, is_causal=True)
        return hidden @ self.tokens.weight.T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file; each line is a document")
    parser.add_argument("--folder", type=Path, default=Path("build/pretrain"), help="for the corpus and the checkpoint")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--save-every", type=int, default=20)
    args = parser.parse_args()

    corpus = tl.prepare(
        args.text, args.folder / "corpus", tokenizer="openai-community/gpt2", record=tl.Text(split="line")
    )
    loader = tl.Loader(tl.Chunks(corpus, args.length, shift=True), batch_size=4, seed=0)
    torch.manual_seed(0)
    model = Model(corpus.vocab_size, args.length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    checkpoint, parts = args.folder / "checkpoint.pt", {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for batch in loader.cycle():
        if batch.step >= args.steps:
            break
        logits = model(batch["input_ids"]).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, batch["targets"].flatten(), reduction="sum") / batch.loss_divisor
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {batch.step} loss {loss.item():.6f}", flush=True)
        if (batch.step + 1) % args.save_every == 0:
            # Renaming keeps the last checkpoint whole if the run is killed while saving.
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)


if __name__ == "__main__":
    main()
