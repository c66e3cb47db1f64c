"""Train with Ray Train, on loaders that are made on the driver.

    python examples/ray_train.py TRAIN_URL VALID_URL --workers 2

Both datasets have the columns `x` (float32[8]) and `y` (0 or 1). If a worker dies, Ray restarts from the last epoch.
"""

import argparse
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from shardstream import ShardedIterableDataset, StreamLoader


@torch.no_grad()
def validate(model, loader):
    model.eval()
    totals = torch.zeros(2, dtype=torch.int64, device=ray.train.torch.get_device())
    for batch in loader:
        real = ~batch["__pad__"]  # pads are repeats that give every rank as many steps
        right = model(batch["x"]).argmax(1) == batch["y"]
        totals += torch.stack([(right & real).sum(), real.sum()])
    dist.all_reduce(totals)
    model.train()
    return {"right": int(totals[0]), "records": int(totals[1])}


def train_on_worker(config):
    train_loader, valid_loader = config["train"], config["valid"]
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    parts = {"model": model, "optimizer": optimizer, "loader": train_loader}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(Path(folder, "state.pt"), map_location="cpu").items():
                parts[name].load_state_dict(state)

    for _ in range(train_loader.dataset.epoch, config["epochs"]):
        for batch in train_loader:
            optimizer.zero_grad()
            cross_entropy(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
        metrics = validate(model, valid_loader)
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:  # the loader's state is the same on every rank
                torch.save({name: part.state_dict() for name, part in parts.items()}, Path(folder, "state.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report(metrics, checkpoint=checkpoint)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--storage", help="where Ray keeps checkpoints: a URL or full path that all nodes can reach")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()

    # Made here, so that all workers read the same version of the data. Each copy finds its rank, and which GPU
    # "cuda" means, when its worker first reads from it.
    device = "cuda" if args.gpu else "cpu"
    train = StreamLoader(ShardedIterableDataset(args.train, batch_size=16, shuffle=True), device=device)
    valid = StreamLoader(ShardedIterableDataset(args.valid, batch_size=16, with_ids=True), device=device)

    result = ray.train.torch.TorchTrainer(
        train_on_worker,
        train_loop_config={"train": train, "valid": valid, "epochs": args.epochs},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(
            storage_path=args.storage, failure_config=ray.train.FailureConfig(max_failures=3)
        ),
    ).fit()
    print(f"{result.metrics['right']} of {result.metrics['records']} right")


if __name__ == "__main__":
    main()
