"""Train with Accelerate, and resume in mid-epoch.

    accelerate launch examples/accelerate_train.py TRAIN_URL
    accelerate launch examples/accelerate_train.py TRAIN_URL --resume checkpoints/epoch-0-step-100

The dataset has the columns `x` (float32[8]) and `y` (0 or 1).
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

from shardstream import ShardedIterableDataset, StreamLoader


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"), help="the folder to save in")
    parser.add_argument("--resume", help="the checkpoint to start from")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    args = parser.parse_args()

    accelerator = Accelerator()
    model = torch.nn.Linear(8, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))

    # The loader needs no prepare(): it gives each process its share, on that process's device.
    train = ShardedIterableDataset(args.train, batch_size=16, shuffle=True)
    loader = StreamLoader(train, device=accelerator.device)
    accelerator.register_for_checkpointing(loader)
    if args.resume:
        accelerator.load_state(args.resume)

    for epoch in range(train.epoch, args.epochs):
        for batch in loader:  # a complete pass moves on to the next epoch's order
            optimizer.zero_grad()
            loss = cross_entropy(model(batch["x"]), batch["y"])
            accelerator.backward(loss)
            optimizer.step()
            step = len(loader) - loader.steps_left
            if step % args.save_every == 0:
                accelerator.save_state(args.checkpoints / f"epoch-{epoch}-step-{step}")
                accelerator.print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
