"""The C kernels against the plain code that stands in for them."""

import zlib
from random import Random

import crc32c
import numpy as np
import pytest

from shardstream.native.kernels import OFFSET_BITS, plain_gather, plain_scatter, plain_to_bytes

native = pytest.importorskip("shardstream.native._native")


@pytest.mark.parametrize("special", [False, True])
def test_crc32c_is_right_at_every_length_alignment_and_start(special):
    random = Random(0)
    data = memoryview(random.randbytes(200_000))
    native.use_special_instructions(special)
    try:
        for size in [*range(1700), 6143, 6144, 65_536, 199_000]:
            part, start = data[size % 67 :][:size], random.getrandbits(32)
            assert native.crc32c(part, start) == crc32c.crc32c(part, start), size
    finally:
        native.use_special_instructions(True)


def test_to_bytes_copies_each_view_and_refuses_anything_else():
    data = memoryview(Random(0).randbytes(100_000))
    for views in ([], [data[:0], data[:1], data[5:9]], [data, data[1:]]):
        assert native.to_bytes(views) == plain_to_bytes(views)
    with pytest.raises(TypeError):
        native.to_bytes([data, "text"])


def test_gather_agrees_with_its_stand_in_and_stays_inside_its_chunks():
    chunks = [memoryview(Random(number).randbytes(size)) for number, size in enumerate([700, 0, 3000])]
    places = np.array([2 << OFFSET_BITS | 2400, 100, 2 << OFFSET_BITS | 1, 0])
    ours, theirs = np.zeros((2, 4 * 600), np.uint8)
    native.gather(chunks, places, ours)
    plain_gather(chunks, places, theirs)
    assert ours.tobytes() == theirs.tobytes() and ours[600:1200].tobytes() == chunks[0][100:]
    for outside in (101, 1 << OFFSET_BITS, 3 << OFFSET_BITS, -1):
        with pytest.raises(IndexError):
            native.gather(chunks, np.array([outside]), ours[:600])


@pytest.mark.parametrize("scatter", [native.scatter, plain_scatter])
def test_scatter_fills_each_array_and_stays_inside_its_chunks(scatter):
    chunks = [np.arange(50_000, dtype=np.int32).reshape(-1, 2), memoryview(b""), memoryview(b"abcdefgh")]
    outs = [np.zeros((20_000, 2), np.int32), np.zeros((3, 0)), np.zeros(3, np.uint8)]
    scatter(chunks, np.array([40_000, 1 << OFFSET_BITS, 2 << OFFSET_BITS | 5]), outs)
    assert np.array_equal(outs[0], chunks[0][5000:]) and outs[2].tobytes() == b"fgh"
    for outside in ([2 << OFFSET_BITS | 6], [1 << OFFSET_BITS], [3 << OFFSET_BITS], [-1], []):
        with pytest.raises((IndexError, ValueError)):
            scatter(chunks, np.array(outside, np.int64), outs[2:])
    with pytest.raises((TypeError, ValueError, BufferError)):
        scatter(chunks, np.array([0]), [np.frombuffer(b"read-only", np.uint8)])


@pytest.mark.skipif(not hasattr(native, "crc32"), reason="this CPU has no carry-less multiplication")
def test_crc32_is_zlibs_at_every_length_alignment_and_start():
    random = Random(0)
    data = memoryview(random.randbytes(200_000))
    for size in [*range(700), 65_536, 199_000]:
        part, start = data[size % 67 :][:size], random.getrandbits(32)
        assert native.crc32(part, start) == zlib.crc32(part, start), size
