"""decode.Image equals Pillow within the stated error, crops at random as stated, and names a broken file's record."""

import random
import re
import struct
import tracemalloc
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageFile
from scipy import stats

from shardstream import (
    Files,
    Mix,
    ShardedDataset,
    ShardedIterableDataset,
    Shuffle,
    StreamLoader,
    TransformError,
    decode,
)
from shardstream.decode import pictures
from shardstream.native import jpeg, kernels
from shardstream.training import rank
from tests.decoding.pictures import every_kind, photograph, planes, reference, saved
from tests.decoding.tables import LOADERS, STORAGES, plain, store

RANDOM = {"image": decode.Image(12, crop="random", flip=True)}


def decoded(data, decoder, draw=0):
    picture, out = pictures.Picture(data), np.empty((len(decoder.mode), *decoder.shape), np.uint8)
    picture.render(*decoder.choose(*picture.size, draw), decoder.mode, out)
    return out


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """One picture, 40 times."""
    table = pa.table({"image": [saved(photograph())] * 40})
    return store(tmp_path_factory.mktemp("copies") / "data", "pyarrow", table, group_rows=4)


@pytest.mark.parametrize("kind", every_kind())
def test_every_kind_of_file_is_within_two_levels_of_pillow(kind):
    chance, data = random.Random(kind), every_kind()[kind]
    for draw in range(12):
        size, crop = (chance.randint(31, 200), chance.randint(41, 200)), chance.choice(["random", "center", None])
        decoder = decode.Image(size, crop, flip=True, mode=("RGB", "L", "RGBA")[draw % 3])
        assert abs(decoded(data, decoder, draw) - reference(data, decoder, draw)).max() <= 2, decoder


@pytest.mark.parametrize("orientation", [1, 6, 7])
@pytest.mark.parametrize(("side", "divisor"), [(200, 1), (100, 2), (50, 4), (20, 8)])
def test_a_large_jpeg_is_decoded_in_part_and_at_a_reduced_scale(monkeypatch, side, divisor, orientation):
    data, calls = saved(photograph(1003, 701), orientation=orientation), []
    monkeypatch.setattr(pictures, "decode_part", lambda *given: calls.append(jpeg.decode_part(*given)) or calls[-1])
    decoder = decode.Image(side, "random", flip=True, scale=(0.4, 0.5), ratio=(1, 1))
    for draw in range(3):
        assert abs(decoded(data, decoder, draw) - reference(data, decoder, draw)).mean() < 2
    assert all(520 <= len(pixels) * divisor <= 690 for pixels, _ in calls) and len(calls) == 3


def test_without_the_native_parts_pillow_does_it_all(monkeypatch):
    monkeypatch.setattr(jpeg, "_kernel", lambda: None)
    monkeypatch.setattr(pictures, "resample", kernels.plain_resample)
    decoder = decode.Image((30, 50), "random", flip=True)
    for draw, data in enumerate(every_kind().values()):
        assert abs(decoded(data, decoder, draw) - reference(data, decoder, draw)).max() <= 2


@pytest.mark.parametrize(
    ("decoder", "resized", "box"),
    [
        (decode.Image(60), (80, 60), (10, 0, 70, 60)),
        (decode.Image(50, resize=70), (93, 70), (22, 10, 72, 60)),
        (decode.Image((30, 80)), (80, 60), (0, 15, 80, 45)),
        (decode.Image((70, 20), crop=None), (20, 70), (0, 0, 20, 70)),
    ],
)
def test_the_centre_is_cut_from_the_resized_picture(decoder, resized, box):
    wanted = planes(photograph().resize(resized, Image.BILINEAR).crop(box))
    assert abs(decoded(saved(photograph(), "PNG"), decoder) - wanted).max() <= 2


@pytest.mark.parametrize("storage", [*STORAGES, "Hugging Face", "files"])
def test_every_loader_decodes_from_every_storage(tmp_path, storage):
    files, decoder = list(every_kind().values()), decode.Image((40, 48))
    if storage == "files":
        for number, data in enumerate(files):
            (tmp_path / f"{number:02}.jpg").write_bytes(data)  # whatever its format
        source = Files(tmp_path)
    elif storage == "Hugging Face":
        source = store(tmp_path / "d", "pyarrow", pa.table({"data": [{"bytes": f, "path": "a.jpg"} for f in files]}))
    else:
        source = store(tmp_path / "d", storage, pa.table({"data": files}))
    wanted = np.stack([reference(data, decoder, 0) for data in files])
    data = ShardedIterableDataset(source, batch_size=8, shuffle=True, columns={"data": decoder}, with_ids=True)
    for name, load in LOADERS.items():
        for batch in map(plain, load(data, 2 * (name == "threads" and storage == "tfrecord"))):
            assert abs(np.array(batch["data"]) - wanted[batch["__id__"]]).max() <= 2
    record = ShardedDataset(source, columns={"data": decoder})[3]["data"]
    assert record.dtype == np.uint8 and abs(record - wanted[3]).max() <= 2


def crops(source, *, ranks=1, workers=0, load=LOADERS["threads"], state=None, epoch=0, **settings):
    found = {}
    for number in range(ranks):
        given = {"batch_size": 4, "columns": RANDOM, "with_ids": True, "rank": number, "world_size": ranks}
        data = ShardedIterableDataset(source, **given | settings)
        data.set_epoch(epoch) if state is None else data.load_state_dict(state)
        for batch in map(plain, load(data, workers)):
            rows = zip(batch["__id__"], batch["image"], batch["__pad__"], strict=True)
            found |= {id: str(image) for id, image, pad in rows if not pad}
    return found


def test_random_crops_follow_the_seed_and_the_draw_alone(copies, monkeypatch):
    first = crops(copies)
    assert len(set(first.values())) == 40
    for cores in (1, 7):
        monkeypatch.setattr(rank, "usable_cpus", lambda cores=cores: cores)
        random.seed(cores), np.random.seed(cores)
        assert crops(copies) == first
    assert crops(copies, workers=2, load=LOADERS["stock"]) == crops(copies, ranks=3, batch_size=5) == first
    for other in (crops(copies, seed=1), crops(copies, epoch=1)):
        assert not set(other.values()) & set(first.values())
    twice = ShardedIterableDataset(Mix({copies: 1}, epoch_size=80), batch_size=80, columns=RANDOM)
    assert len(set(map(str, plain(next(iter(StreamLoader(twice))))["image"]))) == 80
    records = ShardedDataset(copies, columns=RANDOM)
    assert len({records[0]["image"].tobytes() for _ in range(5)}) > 1


@pytest.mark.parametrize("shuffle", [True, Shuffle(group_by="image")])
def test_a_resume_on_another_topology_keeps_each_records_crop(copies, shuffle):
    loader = StreamLoader(ShardedIterableDataset(copies, batch_size=4, shuffle=shuffle, columns=RANDOM))
    assert len(list(islice(loader, 3))) == 3
    rest = crops(copies, shuffle=shuffle, state=loader.state_dict(), ranks=3, batch_size=2)
    assert len(rest) == 28 and rest.items() <= crops(copies, shuffle=shuffle).items()


def test_a_rank_and_its_workers_share_the_cores(monkeypatch):
    monkeypatch.setattr(rank, "usable_cpus", lambda: 64)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert [rank.core_share(workers) for workers in (1, 3, 100)] == [8, 2, 1]


def test_the_distribution_of_random_crops():
    """These boxes always fit, so no draw is thrown away, and each quantity is uniform."""
    decoder = decode.Image(8, "random", flip=True, scale=(0.1, 0.4), ratio=(1 / 2, 2))
    boxes, flips = zip(*(decoder.choose(4000, 4000, 2**61 + draw) for draw in range(5000)), strict=True)
    left, top, right, bottom = np.array(boxes).T
    wide, high = right - left, bottom - top
    shares = [(wide * high / 4000**2 - 0.1) / 0.3, np.log2(wide / high) / 2 + 0.5]
    shares += [left / (4000 - wide), top / (4000 - high)]
    assert min(stats.kstest(share, "uniform").pvalue for share in shares) > 0.001
    assert stats.binomtest(sum(flips), 5000).pvalue > 0.001
    assert abs(np.corrcoef([*shares, flips, np.roll(shares[0], 1)]) - np.eye(6)).max() < 0.05
    assert decode.Image(8, "random", scale=(1, 1)).choose(1000, 30, 0) == ((480, 0, 520, 30), False)


def broken_files():
    whole = saved(photograph(), quality=95)
    frame = whole.index(b"\xff\xc0") + 5
    thumbnail = saved(photograph(), icc_profile=saved(photograph(8, 8)), orientation=1)
    kinds = ("progressive JPEG", "CMYK JPEG", "PNG", "WebP", "animated GIF", "BMP")
    return {
        "null": (None, "it is null"),
        "empty": (b"", "it is empty"),
        "a web page": (b"<html>Not Found</html>", "starts with b'<html>"),
        "half a header": (whole[:100], "truncated|Truncated|no whole header"),
        "truncated below the crop": (whole[:-20], "truncated"),
        "truncated, with a thumbnail": (thumbnail[:-20], "truncated"),
        "truncated and closed": (whole[: len(whole) // 3] + b"\xff\xd9", "premature end"),
        "CMYK, truncated and closed": (every_kind()["CMYK JPEG"][:2000] + b"\xff\xd9", "premature end"),
        "too large": (whole[:frame] + struct.pack(">HH", 9000, 9000) + whole[frame + 4 :], "9000 × 9000 pixels"),
        "too large a PNG": (saved(Image.new("1", (8200, 8200)), "PNG"), "past the limit of 67,108,864"),
        **{f"truncated {kind}": (every_kind()[kind][:1000], "truncated") for kind in kinds},
    }


@pytest.mark.parametrize(("data", "words"), broken_files().values(), ids=broken_files())
def test_a_broken_file_is_an_error_that_names_its_record(tmp_path, data, words):
    source = store(tmp_path / "d", "pyarrow", pa.table({"image": [saved(photograph())] * 3 + [data]}))
    batches = iter(StreamLoader(ShardedIterableDataset(source, batch_size=1, columns={"image": decode.Image(64)})))
    assert len(list(islice(batches, 3))) == 3
    with pytest.raises(TransformError, match=rf"record 3 \(number 1 in .*1.parquet\).*({words})") as raised:
        next(batches)
    assert raised.value.record_id == 3


def test_a_loose_file_is_named_by_its_path(tmp_path):
    (tmp_path / "a.jpg").write_bytes(saved(photograph()))
    (tmp_path / "b.jpg").write_bytes(b"no picture")
    with pytest.raises(TransformError, match=r"record 1 \(.*/b.jpg\)") as raised:
        ShardedDataset(Files(tmp_path), columns={"data": decode.Image(8)})[1]
    assert raised.value.record_id == 1


def test_no_memory_is_taken_for_a_file_that_is_refused(monkeypatch):
    files = broken_files()
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # which many programs set
    monkeypatch.setattr(Image.core, "new", None)
    tracemalloc.start()
    try:
        for name in (name for name in files if re.fullmatch("too large.*|truncated.*(crop|nail|JPEG|PNG|WebP)", name)):
            with pytest.raises((ValueError, OSError)):
                decoded(files[name][0], decode.Image(8))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
