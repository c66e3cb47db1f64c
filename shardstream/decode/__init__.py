"""Decoders: values for `columns={...}` that turn stored columns into the tensors that a model takes."""

from shardstream.decode.hashing import Hash
from shardstream.decode.image import Image
from shardstream.decode.numbers import Fill, Stack
from shardstream.decode.ragged import Jagged, Padded

__all__ = ["Fill", "Hash", "Image", "Jagged", "Padded", "Stack"]
