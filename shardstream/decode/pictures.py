"""From one image file to pixels. Of a JPEG only the wanted part is decoded; Pillow decodes all else whole."""

from __future__ import annotations

import io
import math
import struct
from typing import NamedTuple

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

# JPEG's markers: the usual kinds of frame, the start of the pixels, and segments that say nothing of size or rotation.
_FRAMES, _SCAN, _PASSED_OVER = (
    (0xFFC0, 0xFFC1, 0xFFC2),
    0xFFDA,
    (0xFFE0, 0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE2, 0xFFF0)),
)


class _Header(NamedTuple):
    format: str
    size: tuple[int, int]
    end: int
    jpeg_mode: str | None  # "L", "RGB" or "CMYK"; None for other formats


class Picture:
    """An image file whose header has been read and checked."""

    def __init__(self, data: bytes | None) -> None:
        if not data:
            raise DataError("it is empty" if data == b"" else "it is null, or only its path was stored")
        if data[8:12] == b"WEBP" and len(data) < int.from_bytes(data[4:8], "little") + 8:
            raise _truncated("WEBP", data)
        self._data = data
        self._opened: Pillow.Image | None = None
        self._header = header = _plain_jpeg_header(data) or self._open()
        width, height = header.size
        if width * height > MAX_PIXELS:
            raise DataError(f"it has {width} × {height} pixels, past the limit of {MAX_PIXELS:,}")
        # The search starts after the header, which may hold a thumbnail with an ending of its own.
        if data.rfind(_ENDINGS.get(header.format, b""), header.end) < 0:
            raise _truncated(header.format, data)
        self._turn = 0 if self._opened is None else _TURNS.get(_orientation(self._opened), 0)
        self.size = (height, width) if self._turn & TRANSPOSE else (width, height)  # when upright

    def _open(self) -> _Header:
        try:
            self._opened = image = Pillow.open(file := io.BytesIO(self._data), formats=FORMATS)
        except UnidentifiedImageError:
            raise DataError(
                f"it starts with {self._data[:12]!r}, and has no whole header of {', '.join(FORMATS)}"
            ) from None
        except Pillow.DecompressionBombError:
            raise DataError(f"it is far past the limit of {MAX_PIXELS:,} pixels") from None
        jpeg_mode = image.mode if image.format in ("JPEG", "MPO") else None
        return _Header(image.format or "", image.size, file.tell(), jpeg_mode)

    def render(self, box: Box, mirrored: bool, mode: str, out: np.ndarray) -> None:
        """Fill `out`, which is C × H × W, from that box of the upright picture."""
        (width, height), turn = self._header.size, self._turn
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
        if (stored := self._header.jpeg_mode) is None:
            return None
        across, down = (box[2] - box[0]) / columns, (box[3] - box[1]) / rows
        divisor = next((n for n in (8, 4, 2) if n * _SPARE_SCALE <= min(across, down)), 1)
        left, top, right, bottom = (edge / divisor for edge in box)
        width, height = (-(-side // divisor) for side in self._header.size)
        beside, above = across / divisor + _MARGIN, down / divisor + _MARGIN
        first = max(0, int(left - beside)), max(0, int(top - above))
        last = min(width, math.ceil(right + beside)), min(height, math.ceil(bottom + above))
        decoded = mode if (stored, mode) == ("L", "RGB") else stored
        if (part := decode_part(self._data, divisor, len(decoded), (*first, *last))) is None:
            return None
        pixels, start = part
        if decoded != mode:
            layout = "CMYK;I" if decoded == "CMYK" else decoded  # JPEGs store it inverted
            image = Pillow.frombytes(decoded, pixels.shape[1::-1], pixels.data, "raw", layout)
            pixels = np.atleast_3d(np.asarray(image.convert(mode)))
        return pixels, (left - start, top - first[1], right - start, bottom - first[1])

    def _whole(self, mode: str) -> np.ndarray:
        image: Pillow.Image = self._opened or Pillow.open(io.BytesIO(self._data), formats=FORMATS)
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
            image = Pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif "transparency" in image.info:
            image = image.convert("RGBA")
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _truncated(format: str, data: bytes) -> DataError:
    return DataError(f"it is truncated: the {format} file stops after {len(data):,} bytes")


def _plain_jpeg_header(data: bytes) -> _Header | None:
    """The header of a JPEG that has no EXIF data and nothing unusual. Pillow would hold the GIL ten times as long."""
    at, frame = 2, None
    while data.startswith(b"\xff\xd8") and at + 10 <= len(data):
        marker, length, bits, height, width, channels = struct.unpack_from(">HHBHHB", data, at)
        if marker == _SCAN and frame:
            return frame._replace(end=at)
        if marker in _FRAMES and not frame and bits == 8 and channels in (1, 3) and width and height:
            frame = _Header("JPEG", (width, height), at, "L" if channels == 1 else "RGB")
        elif marker not in _PASSED_OVER:
            break
        at += 2 + length
    return None


def _orientation(image: Pillow.Image) -> int:
    """Broken EXIF data is common, and says nothing about the pixels."""
    if image.format == "PNG":
        image.load()  # reading its EXIF data would do so, and a fault in the pixels must not pass for one in that
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1
