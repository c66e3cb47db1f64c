"""Files with no index, through the whole reader and real DataLoaders."""

import gzip
import zlib

import pytest
from torch.utils.data import DataLoader

from shardstream import ShardedIterableDataset, Shuffle
from tests.tfrecord.wire import example, frames, ints, strings

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize("workers", [0, 1, 4])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_each_id_comes_once_over_ranks_and_workers(tmp_path, pack, workers):
    for name, numbers in {"a": range(900), "b": range(0), "c": range(900, 1001)}.items():
        payloads = [example({"id": ints(n), "text": strings(b"%d" % n * (n % 50))}) for n in numbers]
        (tmp_path / f"{name}.tfrecord").write_bytes(pack(frames(payloads)))
    seen = []
    for rank in range(2):
        shuffle = Shuffle(buffer_bytes=20_000)  # far less than the first file
        dataset = ShardedIterableDataset(tmp_path, batch_size=16, shuffle=shuffle, even=False, rank=rank, world_size=2)
        assert len(dataset) == 501 - rank
        for batch in DataLoader(dataset, batch_size=16, num_workers=workers):
            assert batch["text"] == [b"%d" % n * (n % 50) for n in batch["id"].tolist()]
            seen += batch["id"].tolist()
    assert sorted(seen) == list(range(1001)) != seen


def test_a_kind_known_from_one_shard_types_the_others(corpus):
    records = list(ShardedIterableDataset(str(corpus / "tfrecord/ydf/toy.tfe-tfrecord-*")))
    assert len(records) == 4 and records[3]["Bool_2"] is None
    assert {type(record["Bool_2"]).__name__ for record in records} == {"int64", "NoneType"}
