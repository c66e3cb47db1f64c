"""Seeding the global generators for a batch, without disturbing the trainer's own."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from shardstream.order.arrays import Key, seed_of
from shardstream.training.pytorch import torch


@contextmanager
def seeded(key: Key) -> Iterator[None]:
    """Seed Python, NumPy and torch (on the CPU) from `key`, and put their states back afterwards."""
    seed, generator = seed_of(key), None if torch is None else torch.default_generator
    with ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(np.random.set_state, np.random.get_state(legacy=False))
        random.seed(seed)
        np.random.seed([seed >> 64 & 0xFFFFFFFF, seed >> 96])
        if generator is not None:
            restoring.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed & (2**63 - 1))
        yield
