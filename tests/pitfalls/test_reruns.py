"""A rerun notices what the transform depends on, says what it cannot, and still knows the first release's builds."""

import argparse
import functools
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from shardstream import BuildError, TransformError
from tests.inspection.commands import text
from tests.pitfalls.helpers import build, column, put, rows, said, save

RECORDS = [{"n": n} for n in range(8)]
LAB = {"a": 0}


def labelled(row):
    return {"label": LAB["a"]}


def test_a_changed_label_map_is_named(tmp_path, monkeypatch):
    assert [build(RECORDS, tmp_path / "out", transform=labelled).state for _ in "12"] == ["published", "unchanged"]
    monkeypatch.setitem(LAB, "a", 7)
    for restart in (False, True):
        with pytest.raises(BuildError, match="LAB, which the transform uses, has changed"):
            build(RECORDS, tmp_path / "out", transform=labelled, restart=restart)


def transforms(value):
    """Ways in which a transform can come by a value. They have the same code for every value."""
    nested, array, pattern = {"a": [{1, value}]}, np.array([value]), re.compile(str(value))
    settings, look_up, ordered = (
        argparse.Namespace(scale=value),
        {"a": value}.get,
        dict.fromkeys("ab" if value == 2 else "ba"),
    )
    table = {"f": functools.lru_cache(lambda: nested["a"][0])}

    class WithClassAttribute:
        names = [value]  # noqa: RUF012

        def __call__(self, row):
            return {"n": self.names[0]}

    class Helper:
        def __init__(self):
            self.names = [value]

        def method(self, row):
            return {"n": self.names[0]}

    return {
        "closure": lambda row: {"n": max(nested["a"][0])},
        "default": lambda row, names=[value]: {"n": names[0]},
        "order": lambda row: {"n": 2 + list(ordered).index("a")},
        "built-in method": lambda row: {"n": look_up("a")},
        "array": lambda row: {"n": array[0]},
        "pattern": lambda row: {"n": int(pattern.pattern)},
        "settings": lambda row: {"n": settings.scale},
        "helper": lambda row: {"n": max(table["f"]())},
        "class": WithClassAttribute,
        "method": Helper().method,
        "partial": functools.partial(lambda given, row: {"n": given.scale}, settings),
    }


@pytest.mark.parametrize("way", transforms(2))
def test_values_count_however_the_transform_reaches_them(tmp_path, way):
    states = [build(RECORDS, tmp_path / "out", transform=transforms(2)[way]).state for _ in "12"]
    assert states == ["published", "unchanged"] and set(column(tmp_path / "out", "n")) == {2}
    with pytest.raises(BuildError, match="which the transform uses, has changed"):
        build(RECORDS, tmp_path / "out", transform=transforms(3)[way])


def test_a_dataset_object_and_an_unfinished_build_notice_too(tmp_path, monkeypatch):
    class Data:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"n": LAB["a"] + 1 // (index - 7)}

    with pytest.raises(Exception, match="ZeroDivisionError"):
        build(Data(), tmp_path / "out", task_size="0.01KB")
    monkeypatch.setitem(LAB, "a", 7)
    with pytest.raises(BuildError, match=r"unfinished build.*LAB, which the source uses, has changed"):
        build(Data(), tmp_path / "out", task_size="0.01KB", max_errors=1)


def test_what_the_build_itself_changes_or_the_code_ignores_is_no_change(tmp_path):
    seen, cache, settings = [], {}, argparse.Namespace(scale=2, workers=1)

    def transform(row):
        seen.append(row["n"])
        return {"n": cache.setdefault(row["n"], row["n"] * settings.scale) // (len(seen) != 5)}

    with pytest.raises(TransformError):
        build(RECORDS, tmp_path / "out", transform=transform, task_size="0.01KB")
    settings.workers = 4
    for state in ("published", "unchanged"):
        assert build(RECORDS, tmp_path / "out", transform=transform, task_size="0.01KB").state == state
    assert len(seen) == 9 and column(tmp_path / "out", "n") == list(range(0, 16, 2))


def test_builds_may_share_a_cache_and_a_value_can_be_ignored(tmp_path):
    def script(started, **options):
        cache, statistics = {}, {"started": started}
        train = lambda row: {"n": cache.setdefault(row["n"], 1), "timed": "started" in statistics}  # noqa: E731
        valid = lambda row: {"n": cache.setdefault(-row["n"], 2)}  # noqa: E731
        return [
            build(RECORDS, tmp_path / name, transform=f, **options).state for name, f in [("a", train), ("b", valid)]
        ]

    assert script(1) == ["published"] * 2 and script(1) == ["unchanged"] * 2
    with pytest.raises(BuildError, match=r"ignore_values=\['statistics'\]"):
        script(2)
    assert script(2, ignore_values=["statistics"]) == ["unchanged"] * 2


BLOCKING = """
import os
class Keep:
    def __init__(self):
        self.blocked = open(os.path.dirname(__file__) + "/blocked.txt").read().split() + [os.environ["ALSO"]]
    def __call__(self, row):
        return None if str(row["n"]) in self.blocked else row
"""


def test_files_and_variables_count_when_named_and_are_said_not_to_otherwise(tmp_path, monkeypatch):
    blocked, source = put(tmp_path / "blocked.txt", "1"), save(tmp_path / "in.jsonl", range(5))
    command = ["build", source, "--workers", 1, "--transform", f"{put(tmp_path / 'keep.py', BLOCKING)}:Keep"]
    named = [*command, tmp_path / "named", "--depends-on", blocked, "--depends-on", "env:ALSO"]
    monkeypatch.setenv("ALSO", "4")
    assert "Published" in text(*command, tmp_path / "unnamed") and "Published" in text(*named)
    assert "depends on blocked.txt env:ALSO" in text("inspect", tmp_path / "named")
    put(blocked, "1")
    assert "Nothing to do" in text(*named)
    put(blocked, "2")
    assert "blocked.txt, which the build depends on, has changed" in text(*named, code=1)
    assert re.search(
        "Nothing to do.*Not compared:.*files or environment.*--depends-on", text(*command, tmp_path / "unnamed")
    )
    with pytest.warns(UserWarning, match="--restart does not rebuild a finished dataset"):
        text(*command, tmp_path / "unnamed", "--restart")
    put(blocked, "1")
    monkeypatch.setenv("ALSO", "3")
    assert "env:ALSO, which the build depends on" in text(*named, code=1)


GOLDEN = Path(__file__).parents[1] / "golden" / "building" / "reruns-v1"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Builds that the first release made with `builds.py`, whose callable is identified by Python 3.11's bytecode."""
    folder = shutil.copytree(GOLDEN, tmp_path / "released")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "builds", raising=False)
    return __import__("builds")


@pytest.mark.parametrize("name", ["file", "callable", "partitions"])
@pytest.mark.parametrize("finished", [True, False])
def test_builds_of_the_first_release_are_recognised(released, name, finished):
    if name == "callable" and sys.version_info[:2] != (3, 11):
        pytest.skip("a callable's identity holds within one version of Python")
    out = f"{name}-{'finished' if finished else 'unfinished'}"
    receipts = {path: path.read_bytes() for path in Path(out).glob("_shardstream/work/*/receipts/0*")}
    with said() as warnings:
        result = released.run(name, out)
    assert result.state == ("unchanged" if finished else "published")
    assert receipts and all(path.read_bytes() == content for path, content in receipts.items())
    assert rows(out) == json.loads(Path("expected.json").read_text())[name]
    assert ["planned without the column 'day'" in warning for warning in warnings] == [True] * (name == "partitions")
    assert ("an earlier release" in (result.not_compared or "")) == (finished and name == "callable")
