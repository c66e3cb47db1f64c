"""Fit a linear model with JAX, on a table that has nulls. It needs no torch.

    pip install . jax
    python examples/jax_train.py prices/

A made-up table is built in that folder first.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

import shardstream
from shardstream import ShardedIterableDataset, StreamLoader, decode


def make_up_prices(rows=8192):
    random = np.random.default_rng(0)
    (size, age), unknown = random.normal(size=(2, rows)), random.random(rows) < 0.1
    return pa.table({"size": size, "age": pa.array(age, mask=unknown), "price": 3 * size - 2 * age * ~unknown})


@jax.jit
def step(weights, batch):
    return weights - 0.1 * jax.grad(lambda w: jnp.mean((batch["features"] @ w - batch["price"]) ** 2))(weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    folder = parser.parse_args().folder
    shardstream.build(make_up_prices(), folder, format="parquet")
    dataset = ShardedIterableDataset(
        folder,
        batch_size=128,
        shuffle=True,
        drop_last=True,  # batches of one shape are compiled once
        columns={"features": decode.Stack(["size", "age"], fill=0), "price": None},
        rank=jax.process_index(),
        world_size=jax.process_count(),
    )
    weights = jnp.zeros(2)
    for batch in StreamLoader(dataset, output="numpy"):
        weights = step(weights, batch)
    print("weights:", *(f"{weight:.2f}" for weight in weights))


if __name__ == "__main__":
    main()
