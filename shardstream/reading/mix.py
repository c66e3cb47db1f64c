"""Pickles made by release 0.1.0, such as the settings in a model's checkpoint, look for `Mix` here."""

from shardstream.datasets.mix import Mix

__all__ = ["Mix"]
