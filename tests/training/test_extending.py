"""The two places where reading is meant to grow: another stage, and another order."""

from itertools import count, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest

from shardstream import Mix, ShardedDataset, ShardedIterableDataset, StreamLoader
from shardstream.columns.buffers import ByteSlices
from shardstream.order.plan import WindowRead
from shardstream.order.runs import RecordRanges
from shardstream.order.settings import Topology
from shardstream.training.dataset import stream_of
from shardstream.training.position import PositionTracker
from shardstream.training.rank import Rank, RankFinder
from tests.parquet.helpers import SAMPLES, every_type, exactly, picked
from tests.support.datasets import numbered, write_dataset
from tests.training.loading import numbers, stock

BOTH_FORMATS = [name for name in SAMPLES if name != "nothing"]


def test_a_stage_gets_buffers_of_every_type_also_from_a_mix_of_formats(tmp_path):
    schema, batch, expected = every_type(BOTH_FORMATS)
    folders = [write_dataset(tmp_path / format, format, [[batch]] * 2, schema) for format in ("parquet", "tfrecord")]
    data = ShardedIterableDataset(Mix(dict.fromkeys(folders, 1)), batch_size=12, shuffle=True, with_ids=True)
    seen = []
    stream_of(data).stages.insert(0, lambda chunk, map: seen.append(chunk.columns) or chunk)
    (found,) = StreamLoader(data)
    for column in schema:
        kind = np.ndarray if column.dense else ByteSlices if column.is_bytes else pa.Array
        assert isinstance(seen[0][column.name], kind), column.name
    values = {c.name: found[c.name].numpy() if c.dense else found[c.name] for c in schema}
    assert exactly(values) == exactly(picked(expected, (found["__id__"] % 3).tolist()))
    assert sorted(found["__source__"].tolist()) == [0] * 6 + [1] * 6


def test_a_record_that_is_asked_for_twice_has_values_of_its_own(tmp_path, format):
    schema, batch, _ = every_type(["ragged", "point", "vector"])
    first, _, again = ShardedDataset(write_dataset(tmp_path, format, [[batch]], schema)).__getitems__([2, 0, 2])
    before = exactly(again)
    first["ragged"][0], first["point"]["x"], first["vector"][0] = 9, 9, 9
    assert exactly(again) == before


class Cursor(NamedTuple):
    """A place in an endless stream, whose epochs are 5 steps of 2 records."""

    step: int = 0
    topology: Topology | None = None

    @property
    def epoch(self):
        return self.step // 5

    @property
    def steps(self):
        return self.step % 5

    def on(self, topology):
        return Cursor(self.step, topology)

    def after(self, steps):
        return Cursor(self.step + steps, self.topology)

    def to_json(self):
        return {"step": self.step, "topology": self.topology}


class CountingPlan(NamedTuple):
    position: Cursor

    def steps_left(self, rank):
        return 5 - self.position.steps

    def records_left(self, rank):
        return 2 * self.steps_left(rank)

    def reads(self, rank, worker):
        first, size = 2 * self.position.step, self.records_left(rank)
        yield WindowRead(RecordRanges(np.array([first]), np.array([size]), np.array([0])), np.arange(size), 0)

    def record_bytes(self, read):
        return 8

    def batch_keys(self, rank, worker):
        return zip(count(self.position.step))


class CountingOrder:
    """Unlike the released order, it runs on through the epochs, and goes on from where a pass was left."""

    plan = CountingPlan

    def rank_records(self, rank, topology):
        return 10

    def start_of(self, epoch):
        return Cursor(5 * epoch)

    def after_leaving(self, position):
        return Cursor(position.step)

    def position_from_json(self, stored):
        return Cursor(stored["step"], stored["topology"] and Topology(*stored["topology"]))

    def save(self, position):
        return {"step": position.step}

    def load(self, state):
        return Cursor(state["step"])


@pytest.fixture
def counting(tmp_path):
    def make():
        data = ShardedIterableDataset(numbered(tmp_path, [40]), batch_size=2)
        data._tracker = PositionTracker(CountingOrder(), RankFinder(Rank(0, 1)), 2)
        return data

    return make


def test_loaders_follow_any_order_that_has_the_interface(counting):
    loader = StreamLoader(counting())
    assert len(loader) == 5 and numbers(islice(loader, 2)) == [[0, 1], [2, 3]]
    assert loader.state_dict() == {"step": 2} and numbers(loader) == [[4, 5], [6, 7], [8, 9]]
    loader.skip(1)
    assert loader.dataset.epoch == 1 and next(iter(loader))["n"].tolist() == [12, 13]
    resumed = counting()
    resumed.load_state_dict(loader.state_dict())
    assert numbers(stock(resumed)) == [[14, 15], [16, 17], [18, 19]]
    assert resumed.state_dict(steps=1) == {"step": 8}
