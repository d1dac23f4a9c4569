"""Train a small Llama on packed lines of text with the Hugging Face Trainer, alone or under torchrun.

Stop it and run it again: it goes on from its last checkpoint.
"""

import argparse
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed

import tokenloom as tl
from tokenloom.hf import Trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file; each line is a document")
    parser.add_argument("--folder", type=Path, default=Path("build/hf"), help="for the corpus and checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    corpus = tl.prepare(args.text, args.folder / "corpus", tokenizer="bytes", record=tl.Text(split="line"))
    splits = corpus.split(valid=0.05)

    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    arguments = TrainingArguments(
        args.folder,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        logging_steps=10,
        save_steps=10,
        save_total_limit=2,
    )
    trainer = Trainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=corpus.vocab_size, **sizes)),
        arguments,
        train_dataset=tl.Packed(splits["train"], 128, overflow="split"),
        eval_dataset=tl.Packed(splits["valid"], 128, overflow="split"),
    )
    finished = [path.parent for path in args.folder.glob("checkpoint-*/trainer_state.json")]
    last = max(finished, key=lambda path: int(path.name.split("-")[1]), default=None)
    trainer.train(resume_from_checkpoint=last and str(last))
    print(f"step {trainer.state.global_step} validation loss {trainer.evaluate()['eval_loss']:.4f}")


if __name__ == "__main__":
    main()
