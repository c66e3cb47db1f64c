"""Train a small classifier on photographs that other machines decode, crop and flip afresh in every epoch.

    python examples/remote_augment.py                        # Ray on this machine
    python examples/remote_augment.py --address HOST:6379    # a cluster; see docs/remote.md
    python examples/remote_augment.py --images photos/       # your own, with a folder for each class

Without --images, the classes are the two photographs that come with scikit-learn, cut into tiles.
"""

import argparse
import io
import random
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from shardstream import RemoteDataLoader

SIDE = 32
TILE = 96


class Photos(torch.utils.data.Dataset):
    """It holds the encoded files, so the workers need no shared disk. For more than fits in memory, build shards."""

    def __init__(self, files: list[tuple[bytes, int]], transform) -> None:
        self.files, self.transform = files, transform

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        data, label = self.files[index]
        image = self.transform(Image.open(io.BytesIO(data)).convert("RGB"))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1), label  # bytes: a quarter of the traffic of floats


def random_crop(image: Image.Image) -> Image.Image:
    side = max(1, int(min(image.size) * random.uniform(0.5, 1)))
    left, top = random.randint(0, image.width - side), random.randint(0, image.height - side)
    return image.resize((SIDE, SIDE), box=(left, top, left + side, top + side))


def random_flip(image: Image.Image) -> Image.Image:
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def read_folder(root: Path) -> list[tuple[bytes, int]]:
    classes = sorted(folder for folder in root.iterdir() if folder.is_dir())
    return [
        (path.read_bytes(), label)
        for label, folder in enumerate(classes)
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")
    ]


def sample_tiles() -> list[tuple[bytes, int]]:
    sklearn = find_spec("sklearn")
    if sklearn is None:
        raise SystemExit("Pass --images, or install scikit-learn for its sample photographs.")
    tiles = []
    for label, name in enumerate(["china.jpg", "flower.jpg"]):
        photo = Image.open(Path(sklearn.origin).parent / "datasets" / "images" / name)
        for top in range(0, photo.height - TILE, TILE // 2):
            for left in range(0, photo.width - TILE, TILE // 2):
                encoded = io.BytesIO()
                photo.crop((left, top, left + TILE, top + TILE)).save(encoded, "JPEG")
                tiles.append((encoded.getvalue(), label))
    return tiles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="a folder with a folder of images for each class")
    parser.add_argument("--address", help="the Ray cluster's HOST:PORT")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    files = read_folder(arguments.images) if arguments.images else sample_tiles()
    if not files:
        parser.error(f"{arguments.images} has no folders of images")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 3, stride=2),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(16, 1 + max(label for _, label in files)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    photos = Photos(files, lambda image: random_flip(random_crop(image)))

    with RemoteDataLoader(
        photos, batch_size=16, shuffle=True, num_workers=arguments.workers, address=arguments.address, device=device
    ) as loader:
        for epoch in range(arguments.epochs):
            total, brightness = 0.0, 0.0
            for images, labels in loader:
                loss = torch.nn.functional.cross_entropy(model(images / 127.5 - 1), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item() * len(labels)
                brightness += images.float().mean().item() * len(labels)
            print(f"epoch {epoch}: loss {total / len(photos):.3f}, mean pixel {brightness / len(photos):.3f}")


if __name__ == "__main__":
    main()
