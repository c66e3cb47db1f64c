"""Random layouts, and the batches that the order gives for them."""

import numpy as np

from shardstream.order.plan import EpochPlan
from shardstream.order.settings import OrderSettings, Shuffle, SourceLayout, Topology


def extent(*segments, quota=None, stream_bytes=0):
    """Each segment is (records, stride, bytes a record)."""
    table = np.array([(records, stride, records * size) for records, stride, size in segments], np.int64).reshape(-1, 3)
    return SourceLayout(table, int(table[:, 0].sum()) if quota is None else quota, stream_bytes)


def random_extents(random, mixed):
    extents = []
    for _ in range(random.randint(2, 4) if mixed else 1):
        segments = [
            (random.choice([1, 3, 10, random.randint(1, 300)]), random.choice([1, 2, 7, 1000]), random.choice([8, 300]))
            for _ in range(random.choice([1, 2, 9]))
        ]
        extents.append(extent(*segments, quota=random.choice([1, 5, 200, 700]) if mixed else None))
    return extents


def random_settings(random):
    shuffle = random.choice([None, Shuffle(), Shuffle(4000), Shuffle(40_000, 500), Shuffle(1)])
    drop_last, even = random.choice([(True, True), (False, True), (False, False)])
    return OrderSettings(shuffle, random.randint(0, 9), drop_last, even)


def random_topology(random):
    return Topology(random.choice([1, 2, 3, 4, 7]), random.choice([1, 1, 2, 3]), random.choice([1, 2, 5, 8, 32]))


def ids_of(read):
    """Where records are grouped, each has a length that follows from its id."""
    if read.grouping is None:
        return read.ids()
    ids = read._replace(order=read.grouping.order).ids()
    return ids[read.grouping.picks(ids * 7919 % 53)]


def rank_batches(extents, settings, position, rank):
    """The rank's batches from `position` on, as a loader takes them from its workers in turn: lists of (id, pad)."""
    plan = EpochPlan(extents, settings, position)
    _, workers, batch_size = position.topology
    lanes = []
    for worker in range(workers):
        lane = []
        for visit in plan.reads(rank, worker):
            ids = ids_of(visit).tolist()
            lane += [(number, at >= len(ids) - visit.pads) for at, number in enumerate(ids)]
        lanes.append([lane[at : at + batch_size] for at in range(0, len(lane), batch_size)])
    batches = [lanes[(position.steps + step) % workers].pop(0) for step in range(plan.steps_left(rank))]
    assert not any(lanes)
    return batches


def all_batches(extents, settings, position):
    return [rank_batches(extents, settings, position, rank) for rank in range(position.topology.ranks)]


def real_ids(batches):
    return [number for batch in batches for number, pad in batch if not pad]
