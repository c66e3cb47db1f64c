"""A folder that streams also builds, to the same records: both ask the same classifier."""

import shutil

import pytest

import shardstream
from shardstream import DataError
from tests.parquet.helpers import read
from tests.support.datasets import numbered


@pytest.fixture(params=["parquet", "tfrecord"])
def folder(request, tmp_path):
    numbered(tmp_path / "in", [2, 3], request.param)
    shutil.rmtree(tmp_path / "in" / "_shardstream")
    return tmp_path / "in"


@pytest.mark.parametrize("name", ["stats.json", "a.csv", "vocab.txt", "plot.png", "z.log", "_stats", "CITATION.cff"])
@pytest.mark.parametrize("suffixes", [True, False], ids=["named", "bare"])
def test_a_sidecar_is_left_out_of_both(folder, name, suffixes):
    for path in [] if suffixes else sorted(folder.iterdir()):
        path.rename(folder / f"0000{path.stem[-1]}_0")
    (folder / name).write_text('{"n": 99}\n')
    with pytest.warns(UserWarning, match=f"Left out 1 file.*{name}"):
        shardstream.build(folder, folder.parent / "out")
    assert read(folder)["n"].tolist() == read(folder.parent / "out")["n"].tolist() == list(range(5))


def test_a_shard_with_a_sidecars_name_is_taken_by_both(folder):
    max(folder.iterdir()).rename(folder / "z.json")
    shardstream.build(folder, folder.parent / "out")
    assert read(folder)["n"].tolist() == read(folder.parent / "out")["n"].tolist() == list(range(5))


def test_a_build_does_not_take_a_folder_of_images_for_the_sidecars_of_a_table(folder):
    for number in range(20):
        (folder / f"{number}.png").write_bytes(b"pixels")
    with pytest.raises(DataError, match="more than one kind of input"):
        shardstream.build(folder, folder.parent / "out")


def test_any_other_file_stops_both(folder):
    (folder / "sound.wav").write_bytes(b"RIFF" * 20)
    for use in (read, lambda source: shardstream.build(source, folder.parent / "out")):
        with pytest.raises(DataError, match=r"sound\.wav"):
            use(folder)


@pytest.mark.parametrize("name", ["train.jsonl", "train.csv"])
def test_a_build_does_not_take_a_file_that_outweighs_the_shards_for_a_sidecar(folder, name):
    (folder / name).write_text('{"n": 99}\n' * 5000)
    with pytest.raises(DataError, match="more than one kind of input"):
        shardstream.build(folder, folder.parent / "out")


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.0", "a.TFR-1"])
def test_a_lone_empty_file_with_a_tfrecord_name_has_no_records(tmp_path, name):
    (tmp_path / name).touch()
    assert len(shardstream.ShardedDataset(tmp_path)) == 0
