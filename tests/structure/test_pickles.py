"""Users' own pickles and pickling hooks keep working."""

import pickle

import torch

from shardstream import Files, Mix, ShardedDataset, ShardedIterableDataset, Shuffle, build
from tests.support.datasets import numbered

# pickle.dumps([Mix({Files("a"): 1, "b": 2}, epoch_size=5), Shuffle(buffer_bytes=2**24)], 2) at commit fdfb114
RELEASED = (
    b"\x80\x02]q\x00(cshardstream.reading.mix\nMix\nq\x01)\x81q\x02}q\x03(X\x07\x00\x00\x00weightsq\x04}q\x05("
    b"cshardstream.formats.files\nFiles\nq\x06)\x81q\x07}q\x08X\x06\x00\x00\x00sourceq\tX\x01\x00\x00\x00aq\nsbK\x01"
    b"X\x01\x00\x00\x00bq\x0bK\x02uX\n\x00\x00\x00epoch_sizeq\x0cK\x05ubcshardstream.order.settings\nShuffle\nq\r)"
    b"\x81q\x0e}q\x0f(X\x0c\x00\x00\x00buffer_bytesq\x10J\x00\x00\x00\x01X\x0b\x00\x00\x00block_bytesq\x11Nube."
)


def test_settings_that_the_release_pickled_load():
    mix, shuffle = pickle.loads(RELEASED)
    assert type(mix) is Mix and (mix.weights, mix.epoch_size) == ({Files("a"): 1, "b": 2}, 5)
    assert shuffle == Shuffle(buffer_bytes=2**24)


class WithHandle(ShardedIterableDataset):
    def __getstate__(self):
        state = super().__getstate__()
        state["handle"] = None
        return state

    def __setstate__(self, state):
        super().__setstate__(state)
        self.handle = "reopened"


def test_a_subclass_can_extend_the_datasets_pickling(tmp_path):
    data = WithHandle(numbered(tmp_path, [3]))
    data.handle = "open"
    twin = pickle.loads(pickle.dumps(data))
    assert (data.handle, twin.handle, [record["n"] for record in twin]) == ("open", "reopened", [0, 1, 2])


def test_the_tensors_of_a_transform_reach_build_workers_as_they_are(tmp_path):
    weights = torch.ones(2)
    weights.scale = 3

    def transform(record):
        return {"n": record["n"] * weights.scale + len(weights.resize_(100))}

    build([{"n": 1}, {"n": 2}], tmp_path, transform=transform, workers=2)
    assert [record["n"] for record in ShardedDataset(tmp_path)] == [103, 106]
    assert len(weights) == 2 and len(weights.resize_(8)) == 8
