"""Train a click model with embedding bags on partitioned Parquet, read where it lies.

    pip install '.[torch]'
    python examples/click_model.py clicks/

If the folder does not exist, a made-up table is written there, with nulls, strings and lists of ids.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from shardstream import ShardedIterableDataset, StreamLoader, decode

BUCKETS, ITEMS = 2**14, 200
COLUMNS = {
    "clicked": "float32",
    "dense": decode.Stack(["price", "position"], fill=0),
    "site": decode.Hash(BUCKETS),
    "day": decode.Hash(BUCKETS),  # from the folders' names
    "history": decode.Jagged(),
}


def make_up_clicks(folder, rows=40_000):
    """A click follows from the price, the site and the items seen before."""
    random = np.random.default_rng(0)
    price, unknown, site = random.normal(size=rows), random.random(rows) < 0.2, random.integers(0, 50, rows)
    history = [random.integers(0, ITEMS, count) for count in random.integers(0, 6, rows)]
    score = site % 2 * 2 - 1 - price * ~unknown + np.array([(items % 2 * 2 - 1).sum() for items in history])
    table = {
        "clicked": score > 0,
        "price": pa.array(price, mask=unknown),
        "position": random.random(rows),
        "site": [f"site-{number}.example" for number in site],
        "day": random.choice(["mon", "tue", "wed"], rows),
        "history": history,
    }
    pq.write_to_dataset(pa.table(table), folder, partition_cols=["day"])


class ClickModel(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.sites, self.days = nn.Embedding(BUCKETS, width), nn.Embedding(BUCKETS, width)
        self.items = nn.EmbeddingBag(ITEMS, width, mode="sum", include_last_offset=True)
        self.head = nn.Linear(2 + 3 * width, 1)

    def forward(self, batch):
        seen = self.items(batch["history"]["values"], batch["history"]["offsets"])
        return self.head(torch.cat([batch["dense"], self.sites(batch["site"]), self.days(batch["day"]), seen], 1))[:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not folder.exists():
        make_up_clicks(folder)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = ClickModel().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    loader = StreamLoader(ShardedIterableDataset(folder, batch_size=512, shuffle=True, columns=COLUMNS), device=device)
    for epoch in range(3):
        correct = 0
        for batch in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(logits := model(batch), batch["clicked"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            correct += int(((logits > 0) == batch["clicked"]).sum())
        print(f"epoch {epoch}: accuracy {correct / len(loader.dataset):.3f}")


if __name__ == "__main__":
    main()
