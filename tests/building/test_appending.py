"""An append repeats no input, and says what it changes."""

import pytest

from shardstream import BuildError, build
from tests.building.helpers import numbers, read


@pytest.mark.parametrize("again", ["raw", "raw/*.jsonl", "raw/old.jsonl"])
def test_files_that_the_first_build_took_are_not_appended(tmp_path, place, again):
    settings = {"storage_options": place.options, "task_size": "1MB"}
    numbers(tmp_path / "raw/old.jsonl", 5)
    build(tmp_path / "raw", place.url, **settings)
    new = numbers(tmp_path / "raw/new.jsonl", 3, first=5)
    with pytest.raises(BuildError, match=r"version 1 .* already added 1 of these inputs, such as old\.jsonl"):
        build(tmp_path / again, place.url, append=True, **settings)
    build(new, place.url, append=True, **settings)
    assert read(*place)["n"] == list(range(8))


def test_a_file_that_has_grown_earns_a_warning(tmp_path, out):
    build(numbers(tmp_path / "log.jsonl", 2), out)
    with pytest.warns(UserWarning, match="log.jsonl, which has changed"):
        build(numbers(tmp_path / "log.jsonl", 3), out, append=True)


def test_a_changed_type_earns_a_warning(out):
    build([{"x": [1, 2]}], out)
    with pytest.warns(UserWarning, match=r"x from int64\[2\] to int64\[2\]\?.*version=1"):
        build([{"path": "a"}], out, append=True)


@pytest.mark.parametrize(("name", "seed", "message"), [("a.parquet", 0, "--format parquet"), ("a", 1, "--shuffle")])
def test_settings_that_look_like_slips_earn_a_warning(tmp_path, name, seed, message):
    with pytest.warns(UserWarning, match=message):
        build([{"n": 1}], tmp_path / name, seed=seed, dry_run=True)
