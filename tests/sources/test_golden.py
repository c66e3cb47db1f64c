"""A stored spec, its pieces and a converter's state stay readable."""

import datetime as dt
import json
from pathlib import Path

import pytest

from shardstream.building.inference import reconcile
from shardstream.building.sources.pieces import Piece
from shardstream.building.sources.planning import open_source
from shardstream.errors import DamagedError, DataError
from tests.sources.helpers import stop

GOLDEN = Path(__file__).parent.parent / "golden" / "sources"
STORED = json.loads((GOLDEN / "plan-v1.json").read_text())


def test_version_1_opens():
    source = open_source(STORED["spec"] | {"root": str(GOLDEN)}, None)
    batches = source.read([Piece(*row) for row in reversed(STORED["pieces"])], stop)
    assert [record for batch in batches for record in batch.records()] == [
        {"id": 2**53 + 1, "price": 2.0, "day": dt.date(2024, 2, 1)},
        {"id": -1, "price": 1234.5, "day": dt.date(2024, 1, 31)},
    ]
    assert [column.type_text for column in reconcile([STORED["state"]])] == ["int64", "float64", "date32[day]"]


def test_other_versions_are_refused():
    with pytest.raises(DataError, match="another version"):
        open_source(STORED["spec"] | {"version": 2}, None)
    with pytest.raises(DamagedError, match="version 2"):
        reconcile([STORED["state"] | {"version": 2}])
