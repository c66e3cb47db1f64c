"""Mixtures of datasets."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from shardstream.errors import UsageError
from shardstream.runtime.arguments import whole_number


class Mix:
    """Several sources read as one, each giving its weight's share of an epoch's records.

    A source is anything that a dataset takes; write a list of shards as a tuple. Weights need not add up to 1.
    `epoch_size` defaults to the sum of the sources' sizes. A source gives whole passes over its records, and then a
    part that changes with the epoch. `__source__` counts the sources in the order given, from 0.
    """

    def __init__(self, weights: Mapping[Any, float], *, epoch_size: int | None = None) -> None:
        if not isinstance(weights, Mapping) or not weights:
            raise UsageError("Mix takes a dict of sources and weights, as in Mix({'web': 0.7, 'books': 0.3}).")
        for source, weight in weights.items():
            if isinstance(source, Mix):
                raise UsageError("a Mix cannot hold another Mix. List all the sources in one, with their weights.")
            if not isinstance(weight, numbers.Real) or not math.isfinite(weight) or weight < 0:
                raise UsageError(f"a weight in a Mix must be a finite number of at least 0, not {weight!r}.")
        if not any(weights.values()):
            raise UsageError("every weight in this Mix is 0. Give at least one source a share.")
        self.weights = dict(weights)
        self.epoch_size = None if epoch_size is None else whole_number("epoch_size", epoch_size, 1)

    def quotas(self, sizes: Sequence[int]) -> list[int]:
        """Whole numbers of records that add up to the epoch, by largest remainder."""
        total = sum(sizes) if self.epoch_size is None else self.epoch_size
        # Through the decimal text, 0.7 is seven tenths rather than the float next to it.
        weights = [Fraction(str(float(weight))) for weight in self.weights.values()]
        whole = sum(weights)
        shares = [weight * total / whole for weight in weights]
        quotas = [math.floor(share) for share in shares]
        for number in sorted(range(len(shares)), key=lambda at: quotas[at] - shares[at])[: total - sum(quotas)]:
            quotas[number] += 1
        return quotas

    def __repr__(self) -> str:
        return f"Mix({len(self.weights)} sources, weights={list(self.weights.values())}, epoch_size={self.epoch_size})"
