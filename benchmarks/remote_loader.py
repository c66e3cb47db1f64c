"""RemoteDataLoader against torch's DataLoader with as many local workers, on a heavy image transform.

The two take whole epochs in turn, after one to warm up, with persistent workers. Ray runs on this machine, so the
figures hold its overhead and no network. The trainer's CPU time counts every thread of its process, Ray's included.
"""

import argparse
import io
import os
import random
import statistics
import time
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch.utils.data import DataLoader, Dataset

from shardstream import RemoteDataLoader

BATCH_SIZE = 32
SIDE = 224
TARGET_SPEED, TARGET_CPU = 0.85, 0.15


class Augmented(Dataset):
    """Decodes a 500 × 375 JPEG, then rotates, crops, flips, jitters and blurs it into 3 × 224 × 224 floats."""

    def __init__(self, size: int) -> None:
        self.size, self.files = size, []
        noise = np.random.default_rng(0)
        for _ in range(32):
            coarse = Image.fromarray(noise.integers(0, 256, (94, 125, 3), np.uint8))
            coarse.resize((500, 375), Image.Resampling.BICUBIC).save(encoded := io.BytesIO(), "JPEG", quality=90)
            self.files.append(encoded.getvalue())

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(io.BytesIO(self.files[index % len(self.files)]))
        image = image.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)
        left, top = random.randint(0, 200), random.randint(0, 75)
        image = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, (left, top, left + 300, top + 300))
        image = ImageOps.mirror(image) if random.random() < 0.5 else image
        for jitter in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = jitter(image).enhance(random.uniform(0.6, 1.4))
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255, index


class Epoch(NamedTuple):
    seconds: float
    cpu_seconds: float
    first_batch_seconds: float


def run_epoch(loader) -> Epoch:
    began, cpu_began = time.perf_counter(), time.process_time()
    seen, first = [], 0.0
    for _, indexes in loader:
        first = first or time.perf_counter() - began
        seen += indexes.tolist()
    if sorted(seen) != list(range(len(loader.dataset))):
        raise SystemExit("the loader lost or repeated an image")
    return Epoch(time.perf_counter() - began, time.process_time() - cpu_began, first)


def main(workers: int | None = None, batches_per_worker: int = 16, rounds: int = 5) -> dict[str, float]:
    workers = workers or min(os.cpu_count() or 1, 8)
    torch.set_num_threads(1)  # as in the workers; idle threads that spin would flatter the share of CPU time
    images = Augmented(workers * batches_per_worker * BATCH_SIZE)
    options = {"batch_size": BATCH_SIZE, "shuffle": True}
    stock = DataLoader(images, num_workers=workers, persistent_workers=True, **options)
    stock_start = run_epoch(stock).first_batch_seconds  # forks, so it comes before Ray's threads
    alone = run_epoch(DataLoader(images, **options))
    with RemoteDataLoader(images, num_workers=workers, **options) as remote:
        remote_start = run_epoch(remote).first_batch_seconds
        pairs = [(run_epoch(stock), run_epoch(remote)) for _ in range(rounds)]
    figures = {
        "workers": workers,
        "stock_images_per_second": len(images) / statistics.median(theirs.seconds for theirs, _ in pairs),
        "remote_images_per_second": len(images) / statistics.median(ours.seconds for _, ours in pairs),
        "speed_ratio": statistics.median(theirs.seconds / ours.seconds for theirs, ours in pairs),
        "trainer_cpu_seconds_alone": alone.cpu_seconds,
        "trainer_cpu_seconds_remote": statistics.median(ours.cpu_seconds for _, ours in pairs),
        "stock_first_batch_seconds": stock_start,
        "remote_first_batch_seconds": remote_start,
    }
    figures["trainer_cpu_share"] = figures["trainer_cpu_seconds_remote"] / alone.cpu_seconds
    for name, value in figures.items():
        print(f"{name:28} {value:10.3f}")
    print(f"targets: speed_ratio at least {TARGET_SPEED}, trainer_cpu_share under {TARGET_CPU}")
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--batches-per-worker", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    main(**vars(parser.parse_args()))
