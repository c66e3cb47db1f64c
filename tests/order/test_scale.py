"""The order on datasets far too large to list, and the quality of its shuffle."""

import json
import tracemalloc
from itertools import islice

import numpy as np
import pytest

from shardstream.order.checkpoint import Checkpoints
from shardstream.order.plan import EpochPlan
from shardstream.order.settings import OrderSettings, Position, Shuffle, Topology
from tests.order.layouts import extent

SHUFFLED = OrderSettings(Shuffle())


@pytest.fixture(scope="module")
def huge():
    return [extent(*[(100_000, 25, 2600)] * 100_000)]


@pytest.mark.parametrize("first", [Topology(1, 1, 64), Topology(1024, 8, 64)])
def test_ten_billion_records_need_no_array_of_them(huge, first):
    steps = 10**10 // (first.ranks * 64) * 9 // 10
    late = Position().on(first).after(steps)
    tracemalloc.start()
    try:
        for position in (Position().on(first), late, late.on(Topology(768, 6, 32)).after(100).on(Topology(512, 8, 64))):
            ids = next(EpochPlan(huge, SHUFFLED, position).reads(0, 0)).ids()
            assert len(np.unique(ids)) == len(ids) > 0
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert len(json.dumps(Checkpoints(huge, SHUFFLED, "0" * 16, 1).save(position))) < 2000


def test_a_consumer_of_a_huge_dataset_opens_few_shards(huge):
    reads = EpochPlan(huge, SHUFFLED, Position().on(Topology(1024, 8, 64))).reads(5, 3)
    assert len({segment for visit in reads for segment in visit.blocks.segments.tolist()}) < 40


@pytest.mark.parametrize(("stride", "least"), [(1, 0.90), (9, 0.75)])
def test_class_sorted_images_are_well_mixed(stride, least):
    plan = EpochPlan([extent(*[(2327, stride, 110_000)] * 550)], SHUFFLED, Position().on(Topology(8, 4, 64)))
    ids = np.concatenate([visit.ids() for visit in plan.reads(3, 1)])
    classes = ids[: len(ids) // 64 * 64].reshape(-1, 64) // 1280
    perfect = 1000 * (1 - (1 - 1 / 1000) ** 64)
    assert np.mean([len(set(batch)) for batch in classes.tolist()]) / perfect > least


@pytest.mark.parametrize(
    "segments",
    [[(10**6, 1, 1000)], [(10**6, 10**6, 1000)] * 3, [(10**6, 8000, 1000), (300, 1, 5 * 10**6), (10**7, 9000, 8)]],
)
def test_windows_keep_to_half_the_buffer(segments):
    plan = EpochPlan([extent(*segments)], SHUFFLED, Position().on(Topology(1, 1, 1)))
    for visit in islice(plan.reads(0, 0), 12):
        assert (visit.blocks.counts * plan.grid.record_bytes[visit.blocks.segments]).sum() < 1.15 * 128 * 2**20


def test_streamed_units_are_interleaved_and_each_is_read_front_to_back():
    plan = EpochPlan([extent(*[(2000, 2000, 100_000)] * 32)], SHUFFLED, Position().on(Topology(1, 1, 1)))
    reached = {}
    for visit in plan.reads(0, 0):
        assert len(set(visit.blocks.segments.tolist())) >= 6
        for first, count, segment in zip(*(part.tolist() for part in visit.blocks), strict=True):
            assert first == reached.get(segment, segment * 2000)
            reached[segment] = first + count


def test_a_small_source_in_one_row_group_reaches_every_window_of_a_mixture():
    extents = [extent(*[(500_000, 4000, 200)] * 8), extent((50_000, 50_000, 20))]
    plan = EpochPlan(extents, OrderSettings(Shuffle(64 * 2**20)), Position().on(Topology(4, 1, 64)))
    shares = [np.mean(visit.ids() >= 4_000_000) for rank in range(4) for visit in plan.reads(rank, 0)]
    assert 0.5 < min(shares) * 81 <= max(shares) * 81 < 1.5


def test_every_rank_sees_all_parts_of_one_sorted_row_group_that_fits_the_buffer():
    plan = EpochPlan([extent((20_000, 20_000, 3000))], SHUFFLED, Position().on(Topology(4, 1, 64)))
    assert set((next(plan.reads(0, 0)).ids()[:256] // 2000).tolist()) == set(range(10))
