"""A JSON object that wraps its records gives them, or a message: never one record by surprise."""

import json

import pytest

from shardstream.errors import DataError
from tests.sources.helpers import put, read

ROWS = [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(("whole", "path"), [({"data": ROWS, "count": 2}, "data"), ({"a": {"b": ROWS}}, "a.b")])
def test_the_message_names_the_flag_that_gives_the_rows(tmp_path, whole, path, indent):
    source = put(tmp_path, "a.json", json.dumps(whole, indent=indent))
    with pytest.raises(DataError, match=f"a.json holds one JSON object, .* --records-at {path} "):
        read(source)
    assert read(source, records_at=path) == ROWS
    assert read(source, records_at=".") == [whole]


def test_pages_are_wrappers_and_annotations_are_records(tmp_path):
    for name in "ab":
        put(tmp_path, f"pages/{name}.json", json.dumps({"results": ROWS, "next": None}))
        put(tmp_path, f"notes/{name}.json", json.dumps({"image": name, "boxes": ROWS}))
    with pytest.raises(DataError, match="--records-at results"):
        read(tmp_path / "pages")
    assert read(tmp_path / "pages", records_at="results") == ROWS * 2
    assert len(read(tmp_path / "notes")) == 2


@pytest.mark.parametrize(
    ("whole", "options", "message"),
    [
        ({"n": {"0": 1, "1": 2}}, {}, 'orient="records"'),
        ({"data": ROWS}, {"records_at": "rows"}, "line 1: there is no list under 'rows'"),
        ({"data": [{"n": 1}, 5]}, {"records_at": "data"}, r"line 1, data\[1\]: a record must be a JSON object"),
    ],
)
def test_other_shapes_are_named(tmp_path, whole, options, message):
    with pytest.raises(DataError, match=message):
        read(put(tmp_path, "a.json", json.dumps(whole)), **options)
