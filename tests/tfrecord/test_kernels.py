"""The C kernels against the plain code that stands in for them."""

from random import Random

import crc32c
import pytest

native = pytest.importorskip("shardstream.formats.tfrecord._native")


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
        assert native.to_bytes(views) == [view.tobytes() for view in views]
    with pytest.raises(TypeError):
        native.to_bytes([data, "text"])
