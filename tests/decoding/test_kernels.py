"""The C kernels of the decoders equal their plain versions, and refuse buffers that do not fit."""

import random

import numpy as np
import pytest

from shardstream.native import _native, kernels


def compare_kernels(chance):
    """Each kernel on one random input."""
    random = np.random.default_rng(chance.getrandbits(32))
    count, dtype = chance.choice([0, 1, 9, 700]), np.dtype(chance.choice(["u1", "i2", "u4", "i8"]))

    def both(name, out, *before, after=(), tolerance=0):
        ours, theirs = out, out.copy()
        getattr(_native, name)(*before, ours, *after)
        getattr(kernels, f"plain_{name}")(*before, theirs, *after)
        assert abs(ours.astype(np.int64) - theirs.astype(np.int64)).max(initial=0) <= tolerance, name

    def numbers(*shape):
        return random.integers(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8).view(dtype)

    rows, table = random.integers(-1, 20, count, chance.choice(["i4", "i8"])), numbers(20, chance.randint(1, 5))
    both("gather_rows", np.zeros((count, table.shape[1]), dtype), table, rows, rows.itemsize)
    spans = np.stack([random.integers(0, 30, 20), random.integers(-1, 30, 20), random.integers(0, 2, 20)], 1)
    slices = np.zeros((count, 2), np.int64)
    both("pick_slices", slices, spans.astype(np.int32), abs(rows).astype(np.int64), dtype.itemsize)
    both("hash_slices", np.zeros(count, np.int64), (numbers(60), numbers(60)), slices, chance.choice([1, 97, 2**32]))
    columns = tuple(
        (numbers(count + offset), chance.choice([None, random.bytes(-(-(count + offset) // 8))]), offset)
        for offset in chance.choices([0, 3, 8], k=3)
    )
    both("stack_numbers", np.zeros((count, 3), dtype), columns, numbers(1))

    height, width, *size = (chance.choice([1, 2, chance.randint(3, 90)]) for _ in range(4))
    pixels = random.integers(0, 256, (height, width, chance.choice([1, 3])), np.uint8)
    (left, right), (top, bottom) = (sorted(chance.sample(range(4 * side + 1), 2)) for side in (width, height))
    box, turn = (left / 4, top / 4, right / 4, bottom / 4), chance.randrange(8)
    out = np.zeros((pixels.shape[2], *(size[::-1] if turn & kernels.TRANSPOSE else size)), np.uint8)
    both("resample", out, pixels, pixels.shape, box, after=(tuple(size), turn), tolerance=1)


def test_the_kernels_equal_their_plain_versions():
    for seed in range(200):
        compare_kernels(random.Random(seed))


def zeros(*shape, dtype=np.int64):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gather_rows", (zeros(3), np.array([3]), 8, zeros(1))),
        ("gather_rows", (zeros(3), np.array([-4]), 8, zeros(1))),
        ("gather_rows", (zeros(3), zeros(0), 8, zeros(1))),
        ("pick_slices", (zeros(2, 3, dtype=np.int32), np.array([2]), 1, zeros(1, 2))),
        ("pick_slices", (zeros(2, 3, dtype=np.int32), zeros(2), 1, zeros(1, 2))),
        ("hash_slices", ((b"ab",), np.array([[0, 2]]), 0, zeros(1))),
        ("hash_slices", ((b"ab",), np.array([[0, 2]]), 5, zeros(0))),
        ("stack_numbers", (((zeros(9), None, 1),), zeros(1), zeros(9, 1))),
        ("stack_numbers", (((zeros(9), b"\0", 0),), zeros(1), zeros(9, 1))),
        ("resample", (bytes(4), (2, 2, 1), (0, 0, 3, 2), bytearray(1), (1, 1), 0)),
        ("resample", (bytes(3), (2, 2, 1), (0, 0, 2, 2), bytearray(1), (1, 1), 0)),
        ("resample", (bytes(4), (2, 2, 1), (0, 0, 2, 2), bytearray(1), (2, 1), 0)),
    ],
)
def test_buffers_that_do_not_fit_are_refused(name, arguments):
    with pytest.raises(ValueError, match=r"do not fit|no buckets"):
        getattr(_native, name)(*arguments)
