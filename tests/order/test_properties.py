"""The table of guarantees, and resuming, over seeded random layouts and topologies."""

import json
from collections import Counter
from random import Random

import numpy as np
import pytest

from shardstream.order import runs
from shardstream.order.checkpoint import Checkpoints
from shardstream.order.settings import OrderSettings, Position, Shuffle, Topology
from tests.order.layouts import (
    all_batches,
    extent,
    random_extents,
    random_settings,
    random_topology,
    rank_batches,
    real_ids,
)


def check_table(ranks, records, topology, settings):
    """`ranks` holds each rank's batches of a stage that was dealt `records` records."""
    world, _, batch_size = topology
    sizes = [sum(map(len, batches)) for batches in ranks]
    pads = [[pad for batch in batches for _, pad in batch] for batches in ranks]
    assert all(len(batch) == batch_size for batches in ranks for batch in batches[:-1])
    assert not any(pad for marks in pads for pad in marks[:-1])
    if settings.drop_last:
        assert sizes == [records // (world * batch_size) * batch_size] * world
    elif settings.even:
        assert sizes == [-(-records // world)] * world
    else:
        assert max(sizes) - min(sizes) <= 1 and sum(sizes) == records
    assert sum(map(sum, pads)) == (-records % world if settings.even and not settings.drop_last else 0)


def check_quotas(ids, extents):
    first = 0
    for source in extents:
        counts = Counter(number for number in ids if first <= number < first + source.records)
        passes, rest = divmod(source.quota, source.records)
        expected = Counter({passes + 1: rest, passes: source.records - rest})
        assert Counter(counts[number] for number in range(first, first + source.records)) == +expected
        first += source.records


@pytest.fixture(params=["single blocks", "long runs"])
def run_length(request, monkeypatch):
    """Small layouts reach the code for huge datasets once few runs are allowed."""
    if request.param == "long runs":
        monkeypatch.setattr(runs, "MAX_RUNS", 5)


@pytest.mark.parametrize("mixed", [False, True])
def test_any_chain_of_topologies_repeats_and_loses_nothing(run_length, mixed):
    for seed in range(70):
        random = Random(seed)
        extents, settings = random_extents(random, mixed), random_settings(random)
        checkpoints = Checkpoints(extents, settings, "f", 1)
        draws = sum(source.quota for source in extents)
        position, seen = Position(random.randint(0, 3)), []
        everything = real_ids(rank_batches(extents, OrderSettings(), Position().on(Topology(1, 1, 1)), 0))
        for stages_left in reversed(range(random.randint(1, 4))):
            position = position.on(topology := random_topology(random))
            ranks = all_batches(extents, settings, position)
            if not position.steps:
                check_table(ranks, draws - len(seen), topology, settings)
            steps = random.randint(0, len(ranks[0])) if stages_left else len(ranks[0])
            seen += [number for batches in ranks for number in real_ids(batches[:steps])]
            position = checkpoints.load(json.loads(json.dumps(checkpoints.save(position.after(steps)))))
            if steps:
                assert all_batches(extents, settings, position) == [batches[steps:] for batches in ranks], seed
        assert 0 <= draws - len(seen) < (topology.ranks * topology.batch_size if settings.drop_last else 1), seed
        if settings.drop_last:  # the rest is still there for a run that can use it
            seen += real_ids(rank_batches(extents, settings, position.on(Topology(1, 1, 1)), 0))
        assert len(seen) == len(everything)
        check_quotas(seen, extents)


def test_unshuffled_ranks_get_contiguous_ranges(run_length):
    for seed in range(60):
        random = Random(seed)
        extents, topology = random_extents(random, False), random_topology(random)
        ranks = [real_ids(b) for b in all_batches(extents, OrderSettings(even=False), Position().on(topology))]
        joined = [number for ids in ranks for number in (ids if topology.workers == 1 else sorted(ids))]
        assert joined == list(range(extents[0].records))


@pytest.mark.parametrize("segments", [[(1000, 1, 100)], [(1000, 1000, 100)], [(1000, 1000, 10**6)]])
def test_dropped_records_change_with_the_epoch(segments):
    settings = OrderSettings(Shuffle(), drop_last=True)
    kept = set()
    for epoch in range(3):
        ranks = all_batches([extent(*segments)], settings, Position(epoch).on(Topology(3, 2, 8)))
        kept.add(frozenset(number for batches in ranks for number in real_ids(batches)))
    assert len(kept) == 3 and {len(ids) for ids in kept} == {984}


def test_seed_and_epoch_do_not_stand_in_for_each_other():
    def order(seed, epoch):
        position = Position(epoch).on(Topology(1, 1, 10))
        return tuple(real_ids(rank_batches([extent((100, 1, 8))], OrderSettings(Shuffle(), seed), position, 0)))

    assert len({order(seed, epoch) for seed in range(4) for epoch in range(4)}) == 16


@pytest.mark.parametrize("shuffle", [None, Shuffle(100_000)])
def test_a_mixture_is_unreadable_all_the_way_and_its_parts_change(shuffle):
    extents = [extent((5000, 4, 50), quota=2800), extent((500, 2, 50), quota=1200)]
    parts = set()
    for epoch in range(3):
        for batches in all_batches(extents, OrderSettings(shuffle), Position(epoch).on(Topology(2, 1, 250))):
            assert all(0.55 < np.mean([number < 5000 for number, _ in batch]) < 0.85 for batch in batches)
        parts.add(frozenset(real_ids(batches)))
    assert len(parts) == 3
