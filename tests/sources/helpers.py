"""Reading a source as a build's workers do: from a spec and pieces that have been through JSON."""

import json
import random

import numpy as np

from shardstream.building.sources.options import SourceOptions
from shardstream.building.sources.pieces import Piece
from shardstream.building.sources.planning import open_source, plan_source
from shardstream.errors import DataError


def plan(source, piece_bytes=2**30, storage=None, declared=None, **options):
    return plan_source(source, SourceOptions(**options), storage, piece_bytes=piece_bytes, declared=declared)


def stop(place, error):
    raise DataError(f"{place}: {error}")


def batches(planned, pieces=None, on_error=stop, storage=None, held=None):
    source = open_source(json.loads(json.dumps(planned.spec)), storage, held)
    pieces = [Piece(*row) for row in json.loads(json.dumps(planned.pieces if pieces is None else pieces))]
    try:
        return list(source.read(pieces, on_error))
    finally:
        source.close()


def read(source, piece_bytes=2**30, storage=None, **options):
    planned = plan(source, piece_bytes, storage, **options)
    return [record for batch in batches(planned, storage=storage, held=source) for record in batch.records()]


def read_apart(planned, storage=None, held=None):
    """Each piece on its own, in random order. Gives the records, their places and the errors, in the source's order."""
    source = open_source(json.loads(json.dumps(planned.spec)), storage, held)
    found = {}
    for number in random.Random(0).sample(range(len(planned.pieces)), len(planned.pieces)):
        errors = []
        got = list(source.read([planned.pieces[number]], lambda place, error: errors.append(f"{place}: {error}")))  # noqa: B023
        places = [batch.place(row) for batch in got for row in range(len(batch))]
        found[number] = [record for batch in got for record in batch.records()], places, errors
    source.close()
    return tuple([item for number in sorted(found) for item in found[number][part]] for part in range(3))


def put(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def plain(value):
    """Arrays as lists, so that records can be compared with ==."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value
