"""Train with DistributedDataParallel and torch.distributed.checkpoint, on the CPU or a GPU for each rank.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/torch_distributed.py TEXT

Stop it and start it on 1, 2 or 4 ranks: it goes on with the same rows in the same steps.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import tokenloom as tl


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", help="a text file; each line is a document")
    parser.add_argument("--folder", type=Path, default=Path("build/torch"), help="for the corpus and checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    # Every rank makes the same call, and one does the work.
    corpus = tl.prepare(args.text, args.folder / "corpus", tokenizer="bytes", record=tl.Text(split="line"))
    loader = tl.Loader(tl.Chunks(corpus, 128, shift=True), batch_size=4, global_batch_size=16, device=device)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(corpus.vocab_size, 64), nn.Linear(64, corpus.vocab_size)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    state = {"model": model, "loader": loader}
    if finished := sorted(args.folder.glob("step-*/.metadata")):
        dcp.load(state, checkpoint_id=finished[-1].parent)
    model = nn.parallel.DistributedDataParallel(model)

    step_loss = torch.zeros((), device=device)
    for batch in loader.cycle():
        if batch.step >= args.steps:
            break
        summed = nn.functional.cross_entropy(model(batch["input_ids"]).mT, batch["targets"], reduction="sum")
        loss = summed / batch.loss_divisor
        loss.backward()
        step_loss += loss.detach()
        if not batch.ends_step:
            continue
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(step_loss)
        if dist.get_rank() == 0:
            print(f"step {batch.step} loss {step_loss.item() / dist.get_world_size():.4f}", flush=True)
        step_loss.zero_()
        if (batch.step + 1) % 10 == 0:
            dcp.save(state, checkpoint_id=args.folder / f"step-{batch.step + 1:08}")


if __name__ == "__main__":
    main()
    # The model must be gone first: if it holds the last reference to a gloo group, freeing it can deadlock.
    dist.destroy_process_group()
