"""Files that other programs wrote."""

import gzip
import json
import random
import zlib

import pytest

from shardstream.errors import DamagedError, DataError, SchemaError
from shardstream.formats import tfrecord
from shardstream.storage import Store
from tests.tfrecord.shards import entry_of, iter_payloads, open_foreign, plain, read
from tests.tfrecord.wire import example, floats, frames, header, ints, strings, unframe

RAW = {"__record__": "byte"}


def save(folder, name, payloads, pack=bytes):
    (folder / name).write_bytes(pack(frames(payloads)))
    return folder / name


def types(catalog):
    return {column.name: column.type_text for column in catalog.manifest.schema}


def test_one_type_a_column_is_learnt_from_all_shards(tmp_path, codec):
    first = [
        example({"id": ints(0), "late": b"", "empty": floats(), "pair": floats(1, 2), "never": b"", "s": strings()}),
        example(
            [("s", strings(b"a\0")), ("id", strings(b"old")), ("pair", floats(3, 4, packed=False)), ("id", ints(-1))]
        ),
    ]
    last = {"late": floats(0.5), "id": ints(2), "pair": floats(5, 6), "s": strings(b"\0", b"", b"c\0\0")}
    second = [example(last | {"empty": ints(7, 2**62, packed=False)})]
    catalog = open_foreign(save(tmp_path, "a", first), save(tmp_path, "b", []), save(tmp_path, "c", second))
    assert types(catalog) == {
        "empty": "int64[?]?",
        "id": "int64",
        "late": "float32?",
        "never": "null?",
        "pair": "float32[2]",
        "s": "bytes[?]",
    }
    assert plain(read(catalog)) == {
        "empty": [[], None, [7, 2**62]],
        "id": [0, -1, 2],
        "late": [None, None, 0.5],
        "never": [None] * 3,
        "pair": [[1, 2], [3, 4], [5, 6]],
        "s": [[], [b"a\0"], [b"\0", b"", b"c\0\0"]],
    }
    assert read(catalog, RAW)["__record__"] == first + second


def test_a_feature_of_two_kinds_is_refused_only_when_it_is_asked_for(tmp_path):
    payloads = [example({"x": ints(1), "y": ints(2)}), example({"x": floats(1), "y": ints(3)})]
    catalog = open_foreign(save(tmp_path, "a", payloads[:1]), save(tmp_path, "b", payloads[1:]))
    for columns in (None, ["x"], {"x": "float"}):
        with pytest.raises(SchemaError, match="'x' is int64_list in 'a' and float_list in 'b'"):
            read(catalog, columns)
    assert read(catalog, ["y"])["y"].tolist() == [2, 3]
    assert read(catalog, RAW)["__record__"] == payloads


def test_sequence_examples(tmp_path, codec):
    payloads = [
        example({"x": ints(1)}, x=[ints(5), ints(6)], box=[floats(1, 2)], words=[strings(b"a", b"b"), strings(), b""]),
        example({"x": ints(2)}, x=[], words=[strings(b"c")], ids=[ints(1), ints(2, 3)]),
    ]
    catalog = open_foreign(save(tmp_path, "a", payloads))
    assert [types(catalog)[name] for name in ("x", "x[]", "box")] == ["int64", "int64[?]", "float32[?,2]?"]
    assert plain(read(catalog)) == {
        "x": [1, 2],
        "x[]": [[5, 6], []],
        "box": [[[1, 2]], None],
        "words": [[[b"a", b"b"], [], None], [[b"c"]]],
        "ids": [None, [[1], [2, 3]]],
    }
    found = read(catalog, {"x[]": "int8", "words": "string", "ids": "int"})
    assert found["x[]"][0].dtype == "int8" and found["words"][1] == [["c"]]
    assert read(catalog, {"x[]": "int32[2]"}, order=[0])["x[]"].tolist() == [[5, 6]]


def test_records_that_are_not_examples(tmp_path, codec):
    payloads = [example({"x": ints(1)}), b"\x09" + bytes(8), b""]
    with pytest.warns(UserWarning, match="record 1 of 'a' is not an Example"):
        catalog = open_foreign(save(tmp_path, "a", payloads))
    assert catalog.manifest.records == 3 and read(catalog, RAW)["__record__"] == payloads
    for columns in (None, ["x"]):
        with pytest.raises(DataError, match=r"not tf.train.Example.*__record__"):
            read(catalog, columns)
    with pytest.warns(UserWarning, match="record 0 of 'b' is not an Example"):
        open_foreign(save(tmp_path, "a", payloads[:1]), save(tmp_path, "b", payloads[1:]))


def in_members(data):
    return b"".join(map(gzip.compress, [b"", data[:5], data[5:1000], b"", data[1000:]])) + bytes(70_000)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress, in_members])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_compression_is_told_from_content(tmp_path, pack, count):
    payloads = [example({"id": ints(n)}) for n in range(count)]
    path = save(tmp_path, "a.txt", payloads, pack)
    data = path.read_bytes()
    assert tfrecord.sniff(data, len(data))
    assert list(iter_payloads(Store(tmp_path), entry_of(path))) == payloads
    catalog = open_foreign(path)
    assert catalog.manifest.shard(0).checksum == f"crc32:{zlib.crc32(data):08x}"
    assert catalog.manifest.records == count
    assert not count or read(catalog)["id"].tolist() == list(range(count))


@pytest.mark.parametrize("size", [0x088B1F, 0x9C78])
def test_a_length_that_looks_like_compression(tmp_path, size):
    assert read(open_foreign(save(tmp_path, "a", [bytes(size)])), RAW)["__record__"] == [bytes(size)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
@pytest.mark.parametrize("cut", [1, 5, 200])
def test_a_truncated_file_raises(tmp_path, pack, cut):
    path = save(tmp_path, "a", [example({"id": ints(n)}) for n in range(300)], lambda data: pack(data)[:-cut])
    with pytest.raises(DamagedError, match=r"/a: .*(cut short|ends in the middle)"):
        open_foreign(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("size", "cause"), [(2**30, "ends in the middle"), (2**50, "past the limit")])
def test_a_huge_length_is_refused(tmp_path, pack, size, cause):
    (tmp_path / "a").write_bytes(pack(frames([b"x"]) + header(size) + bytes(100)))
    with pytest.raises(DataError, match=f"record 1, at byte 17.*{cause}"):
        open_foreign(tmp_path / "a")


def test_other_files_are_not_taken_for_tfrecord(tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    for data in (pointer, b"x", b"x^2 + y^2\n", b"PAR1" * 9, bytes(40), gzip.compress(b"a,b\n1,2\n" * 9), b"\x1f\x8b"):
        assert not tfrecord.sniff(data, len(data))
    (tmp_path / "a").write_bytes(pointer)
    with pytest.raises(DataError, match="Git LFS pointer"):
        open_foreign(tmp_path / "a")


def indexed(folder, odd_one=None, name="a.idx", spell=str):
    """A megabyte of records with a text index beside it. Record 250 lies outside the sample."""
    rng = random.Random(0)
    records = [{"id": ints(n), "data": strings(rng.randbytes(rng.randrange(2000)))} for n in range(1000)]
    records[250] |= odd_one or {}
    path, store = save(folder, "a.tfrecord", map(example, records)), Store(folder)
    made = tfrecord.describe(store, entry_of(path), thorough=True, text_index=True)
    (folder / name).write_bytes(spell(made.files["_shardstream/text-index/a.tfrecord.idx"].decode()).encode())
    return path


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("a.idx", str),
        ("a.tfrecord.idx", str.strip),
        ("a.tfindex", lambda t: "\ufeff" + t.replace("\n", "\r\n") + "\r\n"),
    ],
)
def test_a_text_index_saves_the_scan(tmp_path, name, spell):
    path = indexed(tmp_path, name=name, spell=spell)
    assert tfrecord.has_text_index(Store(tmp_path), entry_of(path))
    catalog = open_foreign(path)
    assert catalog.data.counters()["bytes"] < path.stat().st_size / 4
    assert catalog.manifest.shard(0).segments == open_foreign(path, thorough=True).manifest.shard(0).segments
    assert read(catalog)["id"].tolist() == list(range(1000))
    assert list(tfrecord.verify(catalog, catalog.manifest.shard(0))) == []


@pytest.mark.parametrize(
    "odd_one",
    [{"new": ints(1)}, {"id": floats(1)}, {"id": ints(1, 2)}, {"id": b""}, {"data": strings()}, {"data": b""}],
)
def test_what_the_sample_missed_is_an_error_and_never_dropped(tmp_path, codec, odd_one):
    with pytest.raises(SchemaError, match=r"a.tfrecord: record 250, at byte \d+: .*`shardstream index"):
        read(open_foreign(indexed(tmp_path, odd_one)))


def test_a_stale_text_index_never_yields_wrong_records(tmp_path):
    path = indexed(tmp_path)
    payloads, lines = unframe(path.read_bytes()), (tmp_path / "a.idx").read_text().splitlines(keepends=True)
    for changed in (payloads[:-1], payloads[::-1]):  # told by the size, and by the sample
        catalog = open_foreign(save(tmp_path, path.name, changed))
        assert read(catalog, RAW)["__record__"] == changed
    merged = [*payloads[:250], payloads[250] + bytes(16) + payloads[251], *payloads[252:]]
    with pytest.raises(DamagedError, match="not those that the text index"):
        read(open_foreign(save(tmp_path, path.name, merged)))
    save(tmp_path, path.name, payloads)
    for text in (lines[1:], ["offset length\n", *lines], ["9" * 30 + " 5\n", *lines], ["7\n", *lines]):
        (tmp_path / "a.idx").write_text("".join(text))
        assert open_foreign(path).manifest.shard(0).checksum is not None  # it was scanned


def independently(payload):
    """A record's features as flat lists, and its feature lists as lists of those."""
    from tfrecord.example_pb2 import SequenceExample

    def values(feature):
        return list(getattr(feature, kind).value) if (kind := feature.WhichOneof("kind")) else None

    record = SequenceExample.FromString(payload)
    found = {key: values(feature) for key, feature in record.context.feature.items()}
    return found | {key: list(map(values, steps.feature)) for key, steps in record.feature_lists.feature_list.items()}


def as_lists(value, column):
    if value is not None and column.encoding == "sequence":
        return [step if isinstance(step, list) else [step] for step in value]
    return value if value is None or column.shape else [value]


@pytest.mark.filterwarnings("error")
def test_every_corpus_file_matches_an_independent_reader(corpus, codec):
    expected, checked = json.loads((corpus / "expected.json").read_text()), 0
    for path in sorted(path for path in (corpus / "tfrecord").rglob("*") if path.is_file()):
        data, facts = path.read_bytes(), expected.get(path.relative_to(corpus).as_posix(), {})
        assert tfrecord.sniff(data[:4096], len(data)) == ("payload_sha256" in facts), path
        if "payload_sha256" not in facts:
            with pytest.raises(DataError, match=r"Git LFS pointer|not a TFRecord file"):
                open_foreign(path)
            continue
        unpack = {"none": bytes, "gzip": gzip.decompress, "zlib": zlib.decompress}[facts["compression"]]
        payloads, catalog = unframe(unpack(data)), open_foreign(path)
        assert catalog.manifest.records == facts["records"] == len(payloads)
        assert not payloads or read(catalog, RAW)["__record__"] == payloads
        if facts["kind"] == "other":
            with pytest.raises(DataError, match=r"not tf\.train\.Example"):
                read(catalog)
        elif payloads:
            found, records = plain(read(catalog)), list(map(independently, payloads))
            assert set(found) == set().union(*records)
            for column in catalog.manifest.schema:
                ours = [as_lists(value, column) for value in found[column.name]]
                assert ours == [record.get(column.name) for record in records], (path, column)
        checked += 1
    assert checked >= 19
