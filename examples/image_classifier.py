"""Train a small image classifier on folders of pictures, one folder for each class.

    pip install '.[torch,image]'
    python examples/image_classifier.py pictures/ shards

The files go into the shards as they are. The loader decodes, crops and flips them, and replaces those that are broken.
"""

import argparse

import torch
from torch import nn

import shardstream
from shardstream import ShardedIterableDataset, StreamLoader, decode


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures")
    parser.add_argument("shards")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    shardstream.build(options.pictures, options.shards, label_from_folder=True, shuffle=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def loader(image, **settings):
        columns = {"data": image, "label": "int64"}
        dataset = ShardedIterableDataset(options.shards, batch_size=16, columns=columns, max_errors=10, **settings)
        return StreamLoader(dataset, device=device)

    labels = StreamLoader(ShardedIterableDataset(options.shards, batch_size=4096, columns=["label"]))
    classes = 1 + max(int(batch["label"].max()) for batch in labels)
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, classes)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    train = loader(decode.Image(options.size, crop="random", scale=(0.3, 1), flip=True), shuffle=True)
    for _ in range(options.epochs):
        for batch in train:  # the pictures cross to the device as uint8, and become floats there
            loss = nn.functional.cross_entropy(model(batch["data"] / 255 - 0.5), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    correct = total = 0
    with torch.no_grad():
        for batch in loader(decode.Image(options.size), with_ids=True):
            real = ~batch["__pad__"]  # a stand-in repeats another picture, so it does not count
            correct += int((model(batch["data"] / 255 - 0.5).argmax(1) == batch["label"])[real].sum())
            total += int(real.sum())
    print(f"{correct} of {total} pictures right; {train.stats()['replaced']} replaced in training")


if __name__ == "__main__":
    main()
