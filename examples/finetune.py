"""Fine-tune a chat model for a few steps on packed chats, on the CPU. Only the assistant's turns are scored."""

import argparse
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import tokenloom as tl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", help="a file of chats, in OpenAI or ShareGPT form")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("build/finetune"), help="for the corpus and the model")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()

    corpus = tl.prepare(args.chats, args.folder / "corpus", tokenizer=args.model, record=tl.Chat())
    loader = tl.Loader(tl.Packed(corpus, args.length, overflow="truncate"), batch_size=1, seed=0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    for batch in islice(loader.cycle(), args.steps):
        # The batch's position_ids and use_cache=False keep the chats of a row from seeing each other.
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {batch.step} chats {len(batch.documents)} targets {batch.num_targets} loss {loss.item():.4f}")
    model.save_pretrained(args.folder / "model")


if __name__ == "__main__":
    main()
