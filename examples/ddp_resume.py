"""Train with DistributedDataParallel, and resume in mid-epoch on any number of ranks.

    torchrun --nproc-per-node 2 examples/ddp_resume.py TRAIN_URL VALID_URL

Both datasets have the columns `x` (float32[8]) and `y` (0 or 1). Kill the job at any time and run it again.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from shardstream import ShardedIterableDataset, StreamLoader


def save(path, parts):
    """Replace the checkpoint in one step, so that a kill leaves either the old one or the new one."""
    unfinished = path.with_suffix(".tmp")
    with open(unfinished, "wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


@torch.no_grad()
def validate(model, loader, device):
    model.eval()
    totals = torch.zeros(2, dtype=torch.int64, device=device)
    for batch in loader:
        real = ~batch["__pad__"]  # pads are repeats that give every rank as many steps
        right = model(batch["x"]).argmax(1) == batch["y"]
        counts = torch.stack([(right & real).sum(), real.sum()])
        dist.all_reduce(counts)
        totals += counts
    model.train()
    return totals.tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"), help="a file that all ranks can read")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    train = ShardedIterableDataset(args.train, batch_size=16, shuffle=True)
    valid = ShardedIterableDataset(args.valid, batch_size=16, with_ids=True)
    train_loader = StreamLoader(train, num_workers=args.workers, device=device)
    valid_loader = StreamLoader(valid, device=device)
    model = DistributedDataParallel(torch.nn.Linear(8, 2).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    # The loader's state is the same on every rank, so one rank saves it and all ranks load it.
    parts = {"model": model, "optimizer": optimizer, "loader": train_loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)

    for epoch in range(train.epoch, args.epochs):
        for step, batch in enumerate(train_loader, 1):  # a complete pass moves on to the next epoch's order
            optimizer.zero_grad()
            cross_entropy(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
            if step % args.save_every == 0 and dist.get_rank() == 0:
                save(args.checkpoint, parts)
        right, records = validate(model, valid_loader, device)
        if dist.get_rank() == 0:
            save(args.checkpoint, parts)
            print(f"epoch {epoch}: {right} of {records} right")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
