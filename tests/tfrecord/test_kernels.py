"""The C kernels against the plain code that stands in for them."""

import zlib
from random import Random

import crc32c
import numpy as np
import pytest

from shardstream.native.kernels import OFFSET_BITS, plain_join_slices, plain_scatter, plain_to_strings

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


@pytest.mark.parametrize(
    ("to_strings", "join"), [(native.to_strings, native.join_slices), (plain_to_strings, plain_join_slices)]
)
def test_slices_are_copied_exactly_and_stay_inside_their_chunks(to_strings, join):
    data = Random(0).randbytes(100_000)
    chunks, last = (memoryview(data), b"", "é\0x".encode()), 2 << OFFSET_BITS
    slices = np.array([[0, 0], [5, 4], [-1, -1], [1, 99_999], [1 << OFFSET_BITS, 0], [last, 4], [last + 1, 3]])
    expected = [b"", data[5:9], None, data[1:], b"", chunks[2], chunks[2][1:]]
    assert to_strings(chunks, slices, False) == expected and to_strings((), slices[:0], False) == []
    assert to_strings(chunks, slices[[5, 2, 4]], True) == ["é\0x", None, ""]
    join(chunks, slices, out := np.zeros(slices[:, 1].sum() + 1, np.uint8))
    assert out.tobytes() == b"".join(filter(None, expected))
    for outside in ([99_999, 2], [1 << OFFSET_BITS, 1], [3 << OFFSET_BITS, 0], [last + 5, 0], [0, 2**62]):
        with pytest.raises((IndexError, ValueError)):
            to_strings(chunks, np.array([outside]), False)
    with pytest.raises((IndexError, ValueError)):
        join(chunks, slices, out[1:])
    with pytest.raises(UnicodeDecodeError):
        to_strings(chunks, slices[6:], True)
    with pytest.raises(TypeError):
        to_strings(("text",), slices[:1], False)


def test_a_whole_bytes_object_is_handed_on_without_a_copy():
    data = bytes(1000)
    assert native.to_strings((data,), np.array([[0, 1000]]), False)[0] is data


def test_rows_of_one_size_agree_with_the_stand_in_and_stay_inside_their_chunks():
    chunks = tuple(memoryview(Random(number).randbytes(size)) for number, size in enumerate([700, 0, 3000]))
    slices = np.array([[place, 600] for place in (2 << OFFSET_BITS | 2400, 100, 2 << OFFSET_BITS | 1, 0)])
    ours, theirs = np.zeros((2, 4 * 600), np.uint8)
    native.join_slices(chunks, slices, ours)
    plain_join_slices(chunks, slices, theirs)
    assert ours.tobytes() == theirs.tobytes() and ours[600:1200].tobytes() == chunks[0][100:]
    for outside in (101, 1 << OFFSET_BITS, 3 << OFFSET_BITS, -1):
        with pytest.raises(IndexError):
            native.join_slices(chunks, np.array([[outside, 600]]), ours[:600])


@pytest.mark.parametrize("scatter", [native.scatter, plain_scatter])
def test_scatter_fills_each_array_and_stays_inside_its_chunks(scatter):
    chunks = np.arange(50_000, dtype=np.int32).reshape(-1, 2), memoryview(b""), memoryview(b"abcdefgh")
    outs = [np.zeros((20_000, 2), np.int32), np.zeros((3, 0)), np.zeros(3, np.uint8)]
    scatter(chunks, np.array([[40_000, 160_000], [1 << OFFSET_BITS, 0], [2 << OFFSET_BITS | 5, 3]]), outs)
    assert np.array_equal(outs[0], chunks[0][5000:]) and outs[2].tobytes() == b"fgh"
    for outside in ([2 << OFFSET_BITS | 6], [1 << OFFSET_BITS], [3 << OFFSET_BITS], [-1], []):
        with pytest.raises((IndexError, ValueError)):
            scatter(chunks, np.array([[place, 3] for place in outside], np.int64), outs[2:])
    with pytest.raises(ValueError):
        scatter(chunks, np.array([[0, 4]]), outs[2:])
    with pytest.raises((TypeError, ValueError, BufferError)):
        scatter(chunks, np.array([[0, 9]]), [np.frombuffer(b"read-only", np.uint8)])


@pytest.mark.skipif(not hasattr(native, "crc32"), reason="this CPU has no carry-less multiplication")
def test_crc32_is_zlibs_at_every_length_alignment_and_start():
    random = Random(0)
    data = memoryview(random.randbytes(200_000))
    for size in [*range(700), 65_536, 199_000]:
        part, start = data[size % 67 :][:size], random.getrandbits(32)
        assert native.crc32(part, start) == zlib.crc32(part, start), size
