"""Runs the Ray Train example on a private cluster. Its workers die once, then also try Ray's own loader wrapper."""

import json
import sys
from itertools import islice
from pathlib import Path

import ray
import ray.train.torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from shardstream import ShardedIterableDataset, StreamLoader
from tests.frameworks.watching import BATCH, ids_of, load_example, watch

WRAPPED_STEPS = (3, 9, 10)  # at 9 the wrapper has already taken the last batch
KILLED_AT = 13


def through_ray_wrapper(loader, dataset):
    """For each stop, the batches before a checkpoint and those after loading it."""
    wrapped, passes = ray.train.torch.prepare_data_loader(loader), []
    for epoch, steps in enumerate(WRAPPED_STEPS):
        dataset.set_epoch(epoch)
        before = [ids_of(batch["x"]) for batch in islice(wrapped, steps)]
        dataset.load_state_dict(dataset.state_dict(steps=steps))
        passes.append([before, [ids_of(batch["x"]) for batch in wrapped]])
    return passes


def main(folder, train_url, valid_url):
    example = load_example("ray_train")
    train_on_worker = example.train_on_worker
    datasets = [ShardedIterableDataset(train_url, batch_size=BATCH, shuffle=True) for _ in range(4)]
    loaders = {
        "stock": DataLoader(datasets[0], BATCH),
        "stock with workers": DataLoader(datasets[1], BATCH, num_workers=2),
        "StreamLoader": StreamLoader(datasets[2]),
    }
    elsewhere = StreamLoader(datasets[3], device="meta")

    def watched(config):
        restarted = ray.train.get_checkpoint() is not None
        report = ray.train.report

        def report_and_wait(*arguments, **options):  # or the kill could come before Ray has noted the checkpoint
            report(*arguments, **options)
            ray.train.get_all_reported_checkpoints()

        ray.train.report = report_and_wait
        watch(Path(folder, "after" if restarted else "before"), die_at=None if restarted else KILLED_AT)
        train_on_worker(config)
        found = {name: through_ray_wrapper(loader, loader.dataset) for name, loader in loaders.items()}
        found["devices"] = sorted({str(batch["x"].device) for batch in elsewhere})
        Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(found))

    example.train_on_worker = watched
    sys.argv = ["ray_train.py", train_url, valid_url, "--storage", str(Path(folder, "results"))]
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20)
    try:
        example.main()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
