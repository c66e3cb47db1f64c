"""Decoding a part of a JPEG, with the libjpeg-turbo that Pillow has loaded. Pillow's wheels all include it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

FUNCTIONS = (
    "jpeg_std_error",
    "jpeg_CreateDecompress",
    "jpeg_mem_src",
    "jpeg_read_header",
    "jpeg_start_decompress",
    "jpeg_crop_scanline",
    "jpeg_skip_scanlines",
    "jpeg_read_scanlines",
    "jpeg_destroy_decompress",
)
_BLOCK_PIXELS = 32  # the widest that a JPEG's blocks can be


def decode_part(data: bytes, divisor: int, channels: int, box: tuple[int, ...]) -> tuple[np.ndarray, int] | None:
    """A box (left, top, right, bottom) of the picture at 1/`divisor` of its size, as grey, RGB or CMYK H × W × C.

    The box is widened to the left, to where a block starts, and that column is returned too. Raises ValueError for a
    damaged file. Gives None without the C extension, or if Pillow was built with another JPEG library.
    """
    if (kernel := _kernel()) is None:
        return None
    left, top, width, height = box[0], box[1], box[2] - box[0], box[3] - box[1]
    out = np.empty(height * (width + _BLOCK_PIXELS) * channels, np.uint8)
    if (found := kernel(data, divisor, channels, (left, top, width, height), out)) is None:
        return None
    left, width = found
    return out[: height * width * channels].reshape(height, width, channels), left


@cache
def _kernel() -> Callable[..., Any] | None:
    try:
        from PIL import _imaging

        from shardstream.native._native import decode_jpeg

        loaded = ctypes.CDLL(_imaging.__file__)  # a name is also looked up in the libraries that it needs
        addresses = [ctypes.cast(getattr(loaded, name), ctypes.c_void_p).value for name in FUNCTIONS]
    except (ImportError, AttributeError, OSError):
        return None
    return partial(decode_jpeg, np.array(addresses, np.uintp))
