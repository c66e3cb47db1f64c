"""Units and segments, blocks in and across them, and what a damaged or replaced shard does to a reader."""

import gzip
import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shardstream.columns.schema import parse_column
from shardstream.errors import DamagedError, DataError
from shardstream.formats import Block, tfrecord
from shardstream.formats.tfrecord.index import IndexBuilder, decode_index
from shardstream.storage import Store
from tests.support.windows import take
from tests.tfrecord import wire
from tests.tfrecord.shards import catalog_of, plain, read, reader_of, write

SCHEMA = (parse_column("id", "int64"), parse_column("data", "bytes"))
COMPRESSIONS = pytest.mark.parametrize("compression", [None, "gzip", "zlib"])


def records(count, seed=0, size=60):
    rng = random.Random(seed)
    return {"id": list(range(count)), "data": [rng.randbytes(size) for _ in range(count)]}


def one_shard(folder, columns, store=None, **options):
    described = write(folder, "a", SCHEMA, columns, **options)
    return catalog_of(store or folder, SCHEMA, [described]), described.shard


def index_of(sizes, step=10**9):
    builder, ends = IndexBuilder(), np.cumsum(sizes)
    for start in range(0, len(ends), step):
        builder.add(ends[start : start + step], ends[start : start + step].astype(np.uint32))
    return builder.finish()


@pytest.mark.parametrize(("count", "mean", "unit"), [(3000, 50, 256), (100_000, 670, 16_384), (600_000, 700, 65_536)])
def test_uneven_records_still_make_one_segment(count, mean, unit):
    index = index_of(16 + np.random.default_rng(0).lognormal(np.log(mean / 1.65), 1, count).astype(np.int64))
    (segment,) = index.segments()
    assert segment.bytes * segment.stride / segment.records == pytest.approx(unit, rel=0.2)
    assert len(index.encode()) < 100 + 7 * len(index.starts)


def test_the_stride_follows_a_lasting_shift_and_no_unit_is_huge():
    sizes = np.concatenate([np.full(1_200_000, 40), np.full(500, 10**6), np.full(50_000, 900), [10**8], [40] * 999])
    index = index_of(sizes)
    assert len(index.segments()) < 12
    assert np.diff(index.offsets)[np.diff(index.starts) > 1].max() <= 4 * 2**20
    assert np.array_equal(index.shard("a", 0, {}, None)[0].unit_starts(), index.starts)
    for step in (1000, 77_777):
        assert index_of(sizes, step).encode() == index.encode()


@COMPRESSIONS
def test_streamed_blocks_start_and_stop_anywhere(tmp_path, compression):
    columns = records(2000)
    catalog, shard = one_shard(tmp_path, columns, compression=compression)
    assert (len(shard.unit_starts()) == 2) == bool(compression)
    reader = reader_of(catalog)
    for start, stop in [*pairwise([0, 1, 2, 3, 50, 51, 1234, 2000]), (700, 702), (10, 20)]:
        found = take(reader, [Block(0, start, stop, True)])
        assert plain(found) == {name: values[start:stop] for name, values in columns.items()}
    reader.close()


def test_a_compressed_shard_is_fetched_once_and_in_pieces(tmp_path):
    store = Store(tmp_path)
    catalog, shard = one_shard(tmp_path, records(1200, size=5000), store, compression="gzip")
    assert shard.segments[0].bytes == len(gzip.decompress((tmp_path / "a").read_bytes()))
    reader, ids = reader_of(catalog, ["id"]), []
    for start in range(0, 1200, 150):
        blocks = [Block(0, start + 77, start + 150, True), Block(0, start, start + 77, True)]
        ids += sorted(take(reader, blocks)["id"])
        assert start or store.counters()["bytes"] < shard.bytes / 2
    assert ids == list(range(1200))
    assert store.counters()["bytes"] == shard.bytes


def test_records_larger_than_every_buffer(tmp_path):
    columns = {"id": [0, 1, 2], "data": [b"a", random.Random(0).randbytes(18 * 2**20), b"c"]}
    catalog, shard = one_shard(tmp_path, columns)
    assert plain(read(catalog)) == columns
    entry = catalog.data.stat("a")
    assert tfrecord.describe(catalog.data, entry, thorough=True).shard.checksum == shard.checksum


@COMPRESSIONS
def test_a_shard_with_no_records(tmp_path, compression):
    catalog, shard = one_shard(tmp_path, records(0), compression=compression)
    assert (shard.records, shard.segments) == (0, ())
    assert list(tfrecord.verify(catalog, shard)) == []


@pytest.mark.parametrize(("compression", "flips"), [(None, 1000), ("gzip", 300), ("zlib", 100)])
def test_no_bit_flip_yields_a_wrong_record(tmp_path, compression, flips):
    columns = records(60)
    catalog, shard = one_shard(tmp_path, columns, compression=compression)
    sound, rng, raised = (tmp_path / "a").read_bytes(), random.Random(1), 0
    for _ in range(flips):
        data, at = bytearray(sound), rng.randrange(len(sound))
        data[at] ^= 1 << rng.randrange(8)
        (tmp_path / "a").write_bytes(data)
        assert list(tfrecord.verify(catalog, shard))
        try:
            assert plain(read(catalog)) == columns  # the bit may be in a compressed file's header or trailer
        except DamagedError as error:
            raised += 1
            assert str(error).startswith(f"{catalog.data.locate('a')}: ")
    assert raised == flips if compression is None else raised > 0.95 * flips


def test_damage_is_named_by_record_and_byte_and_verify_lists_it_all(tmp_path):
    catalog, shard = one_shard(tmp_path, records(100))
    data = bytearray((tmp_path / "a").read_bytes())
    size = len(data) // 100
    data[37 * size + 50] ^= 1
    data[80 * size + 2] ^= 1
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(DamagedError, match=f"/a: record 37, at byte {37 * size}: the record fails its checksum"):
        read(catalog)
    first, second = tfrecord.verify(catalog, shard)
    assert "record 37" in first and f"record 80, at byte {80 * size}: the record's length" in second
    assert take(reader_of(catalog), [Block(0, 0, shard.segments[0].stride)])["id"][0] == 0


@pytest.mark.parametrize("change", ["other values", "two swapped", "other sizes"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_valid_file_of_the_same_size_in_its_place_is_an_error(tmp_path, compression, change):
    columns = records(100)
    catalog, shard = one_shard(tmp_path, columns, compression=compression)
    stored = (tmp_path / "a").read_bytes()
    payloads = wire.unframe(gzip.decompress(stored) if compression else stored)
    payloads[1:3] = {
        "other values": [payloads[1], payloads[1]],
        "two swapped": [payloads[2], payloads[1]],
        "other sizes": [payloads[1] + payloads[2][:9], payloads[2][9:]],
    }[change]
    data = wire.frames(payloads)
    packed = gzip.compress(data) if compression else data
    (tmp_path / "a").write_bytes(packed.ljust(len(stored), b"\0")[: len(stored)])
    place = "record 2, at byte 210" if change == "other values" else "record 0, at byte 0"  # two records a unit
    with pytest.raises(DamagedError, match=f"{place}.*replaced or changed"):
        take(reader_of(catalog), [Block(0, 0, 3, True)])
    assert list(tfrecord.verify(catalog, shard))


@COMPRESSIONS
def test_a_truncated_or_missing_shard(tmp_path, compression):
    catalog, shard = one_shard(tmp_path, records(100), compression=compression)
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-40])
    with pytest.raises(DamagedError, match="/a"):
        read(catalog)
    assert "the manifest says" in next(tfrecord.verify(catalog, shard))
    (tmp_path / "a").unlink()
    with pytest.raises(DamagedError, match="/a: the shard is missing"):
        read(catalog)
    assert "missing" in next(tfrecord.verify(catalog, shard))


class Garbling(Store):
    """A remote store whose first long read arrives with a bit flipped."""

    garbled = False

    def __init__(self, folder):
        super().__init__(folder)
        self.is_local = False

    def read_into(self, path, start, buffer):
        super().read_into(path, start, buffer)
        self._garble(buffer)

    def read(self, *args, **kwargs):
        return bytes(self._garble(bytearray(super().read(*args, **kwargs))))

    def _garble(self, buffer):
        if len(buffer) > 5000 and not self.garbled:
            buffer[3000] ^= 1
            self.garbled = True
        return buffer


@COMPRESSIONS
def test_a_bad_checksum_is_fetched_again(tmp_path, compression):
    columns, stores = records(100), [Garbling(tmp_path), Garbling(tmp_path)]
    catalog, shard = one_shard(tmp_path, columns, stores[0], compression=compression)
    assert plain(read(catalog)) == columns
    again = tfrecord.describe(stores[1], stores[1].stat("a"), thorough=True).shard
    assert (again.signature, again.checksum) == (shard.signature, shard.checksum)
    assert [store.counters()["retries"] for store in stores] == [1, 1]


def test_a_bad_index_is_refused(tmp_path):
    catalog, shard = one_shard(tmp_path, records(100))
    data = catalog.read_index(shard)
    with pytest.raises(DataError, match=r"version 2.*Upgrade"):
        decode_index(data[:4] + b"\x02" + data[5:], shard, "x")
    for bad in (b"", data[:-1], data + b"\0", data[:8] + b"\xff\xff\xff\xff" + data[12:]):
        with pytest.raises(DamagedError, match="x: the index is damaged"):
            decode_index(bad, shard, "x")
    with pytest.raises(DamagedError, match="do not add up"):
        decode_index(data, replace(shard, records=101), "x")
    (report,) = tfrecord.verify(replace(catalog, held={}), shard)
    assert "the index is missing" in report
