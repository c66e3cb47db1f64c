"""From one image file to pixels. libjpeg-turbo decodes ordinary JPEGs, and Pillow all headers and other files."""

from __future__ import annotations

import io
import math

import numpy as np
from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as Pillow

from shardstream.decode.image import Box
from shardstream.errors import DataError
from shardstream.native.codec import MAX_PIXELS
from shardstream.native.jpeg import decode_part
from shardstream.native.kernels import FLIP_COLUMNS, FLIP_ROWS, TRANSPOSE, plain_resample, resample

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")

# What sets a picture upright, for each EXIF orientation.
_TURNS = {
    2: FLIP_COLUMNS,
    3: FLIP_COLUMNS | FLIP_ROWS,
    4: FLIP_ROWS,
    5: TRANSPOSE,
    6: FLIP_ROWS | TRANSPOSE,
    7: FLIP_COLUMNS | FLIP_ROWS | TRANSPOSE,
    8: FLIP_COLUMNS | TRANSPOSE,
}
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}
_MARGIN = 2  # pixels beyond the reach of the filter: colours are interpolated from their neighbours
_SPARE_SCALE = 2  # a JPEG is decoded at a reduced scale only if that leaves this many pixels for each one wanted


class Picture:
    """An image file whose header has been read and checked. No memory has been taken for its pixels yet."""

    def __init__(self, data: bytes | None) -> None:
        if not data:
            raise DataError("it is null" if data is None else "it is empty")
        try:
            self._data, self._image = data, Pillow.open(file := io.BytesIO(data), formats=FORMATS)
        except UnidentifiedImageError:
            raise DataError(f"it starts with {data[:12]!r}, and has no whole header of {', '.join(FORMATS)}") from None
        except Pillow.DecompressionBombError:
            raise DataError(f"it is far past the limit of {MAX_PIXELS:,} pixels") from None
        width, height = self._image.size
        if width * height > MAX_PIXELS:
            raise DataError(f"it has {width} × {height} pixels, past the limit of {MAX_PIXELS:,}")
        # The search starts after the header, which may hold a thumbnail with an ending of its own.
        if data.rfind(_ENDINGS.get(self._image.format or "", b""), file.tell()) < 0:
            raise DataError(f"it is truncated: the {self._image.format} file stops after {len(data):,} bytes")
        self._turn = _TURNS.get(_orientation(self._image), 0)
        self.size = (height, width) if self._turn & TRANSPOSE else (width, height)  # when upright

    def render(self, box: Box, mirrored: bool, mode: str, out: np.ndarray) -> None:
        """Fill `out`, which is C × H × W, from that box of the upright picture."""
        (width, height), turn = self._image.size, self._turn
        left, top, right, bottom = box
        rows, columns = out.shape[1:]
        if turn & TRANSPOSE:
            left, top, right, bottom, rows, columns = top, left, bottom, right, columns, rows
        if turn & FLIP_COLUMNS:
            left, right = width - right, width - left
        if turn & FLIP_ROWS:
            top, bottom = height - bottom, height - top
        if mirrored:
            turn ^= FLIP_ROWS if turn & TRANSPOSE else FLIP_COLUMNS
        box = left, top, right, bottom
        pixels, box = self._jpeg_part(box, rows, columns, mode) or (self._whole(mode), box)
        # Pillow weighs colours by their alpha, so that hidden ones do not bleed into the visible.
        (plain_resample if mode == "RGBA" else resample)(pixels, pixels.shape, box, out, (rows, columns), turn)

    def _jpeg_part(self, box: Box, rows: int, columns: int, mode: str) -> tuple[np.ndarray, Box] | None:
        """The pixels that resizing `box` needs, and the box among those. None if this file has to be decoded whole."""
        image = self._image
        if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L") or mode == "RGBA":
            return None
        across, down = (box[2] - box[0]) / columns, (box[3] - box[1]) / rows
        divisor = next((n for n in (8, 4, 2) if n * _SPARE_SCALE <= min(across, down)), 1)
        left, top, right, bottom = (edge / divisor for edge in box)
        width, height = (-(-side // divisor) for side in image.size)
        beside, above = across / divisor + _MARGIN, down / divisor + _MARGIN
        first = max(0, int(left - beside)), max(0, int(top - above))
        last = min(width, math.ceil(right + beside)), min(height, math.ceil(bottom + above))
        if (part := decode_part(self._data, divisor, len(mode), (*first, *last))) is None:
            return None
        pixels, start = part
        return pixels, (left - start, top - first[1], right - start, bottom - first[1])

    def _whole(self, mode: str) -> np.ndarray:
        image = self._image
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
            image = Pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # type: ignore[assignment]
        elif "transparency" in image.info:
            image = image.convert("RGBA")  # type: ignore[assignment]
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        return pixels.reshape(*pixels.shape[:2], -1)


def _orientation(image: Pillow.Image) -> int:
    """Broken EXIF data is common, and says nothing about the pixels."""
    if image.format == "PNG":
        image.load()  # reading its EXIF data would do so, and a fault in the pixels must not pass for one in that
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1
