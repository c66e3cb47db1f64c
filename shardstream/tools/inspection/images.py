"""Recognise images among a record's values, and make thumbnails that a browser can show.

Only raster formats count: SVG is markup. Pillow is optional, and is used only to shrink large files.
"""

from __future__ import annotations

import io
import re
import struct
import warnings
import zlib
from typing import Any, NamedTuple

import numpy as np

from shardstream.native.codec import MAX_PIXELS

THUMBNAIL_PIXELS = 256
SMALL_FILE_BYTES = 24 * 2**10  # shown as they are
_MIN_SIDE = 5  # anything thinner is more likely a table of small numbers

_SIGNATURES = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
    rb"|(?P<bmp>BM....\0\0\0\0....[\x0c\x28\x38\x6c\x7c]\0\0\0)|(?P<avif>....ftypavif)",
    re.DOTALL,
)
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}


class Thumbnail(NamedTuple):
    format: str
    data: bytes


def image_format(data: bytes) -> str | None:
    found = _SIGNATURES.match(data)
    return found.lastgroup if found else None


def find_image(value: Any) -> bytes | np.ndarray | None:
    """An image file, or pixels as (height, width, channels). A struct or list gives the first image in it."""
    if isinstance(value, bytes):
        return value if image_format(value) else None
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        return _pixels(value)
    inner = value.values() if isinstance(value, dict) else value[:1] if isinstance(value, list) else ()
    return next((image for image in map(find_image, inner) if image is not None), None)


def _pixels(array: np.ndarray) -> np.ndarray | None:
    if array.ndim == 2:
        array = array[:, :, None]
    elif array.ndim == 3 and array.shape[2] not in _PNG_COLOUR_TYPES:
        array = array.transpose(1, 2, 0)  # channels first, as torch has them
    fits = array.ndim == 3 and array.shape[2] in _PNG_COLOUR_TYPES and min(array.shape[:2]) >= _MIN_SIDE
    return array if fits else None


def thumbnail(value: Any) -> Thumbnail | None:
    image = find_image(value)
    if image is None:
        return None
    if isinstance(image, np.ndarray):
        step = -(-max(image.shape[:2]) // THUMBNAIL_PIXELS)
        return Thumbnail("png", _png(image[::step, ::step]))
    whole = Thumbnail(image_format(image) or "", image)
    return whole if len(image) <= SMALL_FILE_BYTES else _shrunk(whole)


def _png(pixels: np.ndarray) -> bytes:
    height, width, channels = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each row opens with its filter: none
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOUR_TYPES[channels], 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _shrunk(whole: Thumbnail) -> Thumbnail:
    try:
        from PIL import Image

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(io.BytesIO(whole.data), formats=[whole.format.upper()]) as image:
                if image.width * image.height > MAX_PIXELS or image.mode.startswith(("I", "F")):
                    return whole  # Pillow would clip 16-bit pixels to white
                image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
                clear = "A" in image.mode or "transparency" in image.info
                small, format = io.BytesIO(), "png" if clear else "jpeg"
                image.convert("RGBA" if clear else "RGB").save(small, format)
                return Thumbnail(format, small.getvalue())
    except Exception:  # no Pillow, or any of the many errors that it raises for a broken file: let the browser try
        return whole
