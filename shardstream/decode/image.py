"""The image decoder: its settings, and the part of each picture that it takes."""

from __future__ import annotations

import math
import numbers
import random
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.buffers import ByteSlices, CodedStrings
from shardstream.columns.schema import Column, Schema
from shardstream.decode.base import ColumnDecoder, DecodeContext
from shardstream.errors import UsageError
from shardstream.native.codec import MAX_PIXELS
from shardstream.runtime.arguments import whole_number

Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels of the upright picture

MODES = ("RGB", "L", "RGBA")  # each has a letter for each channel
_CROP_ATTEMPTS = 10


@dataclass(frozen=True)
class Image(ColumnDecoder):
    """JPEG, PNG, WebP, GIF and BMP files as uint8 B × C × H × W, turned upright as their EXIF orientation says.

    Args:
        size: A side, or (H, W).
        crop: "center" resizes the short side to `resize` and takes the middle. "random" takes a box whose share of the
            area is within `scale`, and whose width over height is within `ratio`. None stretches the whole picture.
        flip: Mirror half of the pictures, at random.
        resize: By default the least that fills `size`.
        mode: "RGB", "L" for greyscale, or "RGBA". The first two drop a picture's alpha.
    """

    size: int | tuple[int, int]
    crop: str | None = "center"
    flip: bool = False
    resize: int | None = None
    scale: tuple[float, float] = (0.08, 1)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    mode: str = "RGB"

    takes = "image files as bytes, or Hugging Face's structs of bytes and path"

    def __post_init__(self) -> None:
        if find_spec("PIL") is None:
            message = "decode.Image needs Pillow. Install it, or shardstream with its [image] extra."
            raise ModuleNotFoundError(message, name="PIL")
        if math.prod(self.shape) > MAX_PIXELS:
            raise UsageError(f"Image's size is {self.size!r}, past the limit of {MAX_PIXELS:,} pixels.")
        if self.crop not in ("center", "random", None):
            raise UsageError(f"Image's crop is {self.crop!r}. Choose from: 'center', 'random', None.")
        if self.mode not in MODES:
            raise UsageError(f"Image's mode is {self.mode!r}. Choose from: {', '.join(map(repr, MODES))}.")
        if not isinstance(self.flip, (bool, np.bool_)):
            raise UsageError(f"Image's flip must be True or False, not {self.flip!r}.")
        if self.resize is not None:
            whole_number("Image's resize", self.resize, min(self.shape))
            if self.crop != "center":
                raise UsageError(f"Image's resize goes with crop='center', not crop={self.crop!r}. Leave it out.")
        _check_range("scale", self.scale, 1, "(0.08, 1)")
        _check_range("ratio", self.ratio, MAX_PIXELS, "(3/4, 4/3)")
        if self.crop != "random" and (*self.scale, *self.ratio) != (*Image.scale, *Image.ratio):
            raise UsageError(f"Image's scale and ratio go with crop='random', not crop={self.crop!r}. Leave them out.")

    @property
    def shape(self) -> tuple[int, int]:
        pair = isinstance(self.size, Sequence) and len(self.size) == 2
        height, width = self.size if pair else (self.size, self.size)  # type: ignore[misc]
        name = "Image's size is a side or (H, W), and each"
        return whole_number(name, height, 1), whole_number(name, width, 1)

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random"

    @classmethod
    def fits(cls, stored: Column) -> bool:
        fields = {field.name: field.type for field in stored.arrow} if pa.types.is_struct(stored.arrow) else {}
        return stored.is_bytes or fields.get("bytes") == pa.binary()

    def result(self, name: str, inputs: Schema) -> Column:
        return Column(name, pa.uint8(), (len(self.mode), *self.shape))

    def record_bytes(self, result: Column) -> int:
        return len(self.mode) * math.prod(self.shape)

    def decode(self, values: Sequence[Any], result: Column, context: DecodeContext) -> np.ndarray:
        from shardstream.decode.pictures import Picture  # which imports Pillow

        files, draws = _files(values[0]), context.draws.tolist()
        out = np.empty((len(files), len(self.mode), *self.shape), np.uint8)

        def decode_one(row: int) -> None:
            try:
                picture = Picture(files[row : row + 1].to_list()[0])
                picture.render(*self.choose(*picture.size, draws[row]), self.mode, out[row])
            except MemoryError:
                raise
            except Exception as error:  # Pillow raises many kinds for a broken file
                context.failures.setdefault(row, f"the image in {result.name!r} cannot be decoded: {error}")

        list(context.map(decode_one, range(len(files))))
        return out

    def choose(self, width: int, height: int, draw: int) -> tuple[Box, bool]:
        """The box to take from a picture of that size, and whether to mirror it."""
        generator = random.Random(draw)  # the stream of its `random()` is the same in every Python
        mirrored = generator.random() < 0.5 and bool(self.flip)
        if self.crop == "random":
            return self._random_box(width, height, generator), mirrored
        return self._centre_box(width, height) if self.crop else (0, 0, width, height), mirrored

    def _centre_box(self, width: int, height: int) -> Box:
        """As if the picture were resized to whole pixels first, and then cut between pixels."""
        rows, columns = self.shape
        zoom = max((self.resize or 0) / min(width, height), rows / height, columns / width)
        wide, high = int(width * zoom + 1e-6), int(height * zoom + 1e-6)
        left, top = round((wide - columns) / 2), round((high - rows) / 2)
        return left * width / wide, top * height / high, (left + columns) * width / wide, (top + rows) * height / high

    def _random_box(self, width: int, height: int, generator: random.Random) -> Box:
        """The area is uniform, and so is the ratio's logarithm. A box that does not fit is drawn again."""
        for _ in range(_CROP_ATTEMPTS):
            area = width * height * generator.uniform(*self.scale)
            ratio = math.exp(generator.uniform(*map(math.log, self.ratio)))
            wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < wide <= width and 0 < high <= height:
                left, top = (int(generator.random() * (room + 1)) for room in (width - wide, height - high))
                break
        else:  # the largest box in the middle that has an allowed ratio
            wide = max(1, min(width, round(height * self.ratio[1])))
            high = max(1, min(height, round(width / self.ratio[0])))
            left, top = (width - wide) // 2, (height - high) // 2
        return left, top, left + wide, top + high


def _check_range(name: str, ends: Any, most: float, example: str) -> None:
    pair = isinstance(ends, Sequence) and len(ends) == 2 and all(isinstance(end, numbers.Real) for end in ends)
    if not pair or not 0 < ends[0] <= ends[1] <= most:
        raise UsageError(f"Image's {name} is {ends!r}. Give its least and its most, above 0, as in {example}.")


def _files(values: Any) -> ByteSlices:
    if isinstance(values, CodedStrings):
        return values.slices()
    if isinstance(values, ByteSlices):
        return values
    return ByteSlices.of(values.flatten()[values.type.get_field_index("bytes")])
