"""Seeding the global generators for a batch, without disturbing the trainer's own."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shardstream.order.arrays import Key, seed_of


@contextmanager
def seeded(key: Key) -> Iterator[None]:
    """Seed Python, NumPy and torch (on the CPU) from `key`, and put their states back afterwards."""
    saved = random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()
    seed = seed_of(key)
    random.seed(seed)
    np.random.seed([seed >> 64 & 0xFFFFFFFF, seed >> 96])
    torch.default_generator.manual_seed(seed & (2**63 - 1))
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.default_generator.set_state(saved[2])
