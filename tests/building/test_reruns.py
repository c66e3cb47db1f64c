"""What a run does with what it finds in OUT."""

import functools
import json
import shutil

import pytest

from shardstream import BuildError, DamagedError, DataError, SchemaError, TransformError, UsageError, build
from shardstream.building.status import build_status, skipped_inputs
from shardstream.storage import Store
from tests.building.helpers import code, manifest_of, numbers, published, read, same, snapshot, strays

SMALL = {"workers": 1, "task_size": 100}
RAISES = "def f(r):\n    if r['n'] % 20 == 19:\n        raise ValueError('no good')\n    return r"


@pytest.fixture
def source(tmp_path):
    return numbers(tmp_path / "raw" / "in.jsonl", 60)


def test_a_rerun_does_only_the_missing_tasks_with_any_task_count(source, out):
    seen = []

    def watch(record):
        seen.append(record["n"])
        return record

    first = build(source, out, transform=watch, task_index=2, task_count=3, **SMALL)
    assert (first.state, first.version, first.tasks_done) == ("unfinished", None, first.tasks // 3)
    build(source, out, transform=watch, task_index=0, task_count=2, **SMALL)
    assert build(source, out, transform=watch, **SMALL).state == "published"
    before = snapshot(out)
    assert build(source, out, transform=watch, **SMALL).state == "unchanged"
    assert (sorted(seen), read(out)["n"], snapshot(out)) == (list(range(60)), list(range(60)), before)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": "parquet"}, 'format was "tfrecord" and is now "parquet"'),
        ({"shard_size": 4096}, "shard_size was 268435456 and is now 4096"),
        ({"shuffle": True}, "shuffle was not set and is now true"),
        ({"transform": same}, "transform was not set"),
    ],
)
def test_changed_settings_are_refused_with_what_changed(source, out, change, words):
    build(source, out, task_index=0, task_count=2, **SMALL)
    before = snapshot(out)
    with pytest.raises(BuildError, match=f"{words}.*--restart"):
        build(source, out, **change, **SMALL)
    assert snapshot(out) == before
    for index in (0, 1):  # each machine has the flag, and none discards what another has done
        build(source, out, restart=True, task_index=index, task_count=2, **change, **SMALL)
    assert sorted(read(out)["n"]) == list(range(60))
    assert not strays(out)
    with pytest.raises(BuildError, match=r"already holds a dataset.*other settings"):
        build(source, out, restart=True, **SMALL)


def test_a_changed_transform_file_or_a_module_beside_it_is_refused(tmp_path, source, out):
    text = "import beside_it\ndef f(r):\n    return {'n': r['n'] * beside_it.FACTOR}"
    (tmp_path / "beside_it.py").write_text("FACTOR = 1")
    transform = code(tmp_path / "t.py", text)
    build(source, out, transform=transform, task_index=0, task_count=2, **SMALL)
    for name, edited in (("beside_it.py", "FACTOR = 2"), ("t.py", text + " or None")):
        original = (tmp_path / name).read_text()
        (tmp_path / name).write_text(edited)
        with pytest.raises(BuildError, match=r"the transform, t\.py:f, has changed"):
            build(source, out, transform=transform, **SMALL)
        (tmp_path / name).write_text(original)
    assert build(source, out, transform=transform, **SMALL).records == 60


def scaled(record, factor):
    return {"n": record["n"] * factor}


def closure(factor):
    return lambda record: scaled(record, factor)


@pytest.mark.parametrize("make", [closure, lambda factor: functools.partial(scaled, factor=factor)])
def test_a_callable_with_other_constants_counts_as_changed(source, out, make):
    build(source, out, transform=make(2), **SMALL)
    assert build(source, out, transform=make(2), **SMALL).state == "unchanged"
    with pytest.raises(BuildError, match="has changed"):
        build(source, out, transform=make(3), **SMALL)


def test_a_mended_transform_needs_no_flag_while_no_records_were_made(tmp_path, source, out):
    with pytest.raises(TransformError, match=r"in\.jsonl, line 1: .*KeyError.*t\.py, line 2"):
        build(source, out, transform=code(tmp_path / "t.py", "def f(r):\n    return {'n': r['m']}"), **SMALL)
    with pytest.raises(DataError, match="filtered out every input"):
        build(source, out, transform=code(tmp_path / "t.py", "def f(r):\n    return None"), **SMALL)
    assert build(source, out, transform=code(tmp_path / "t.py", "def f(r):\n    return r"), **SMALL).records == 60
    assert not strays(out)


def test_status_shows_tasks_done_failed_and_missing(tmp_path, source, out):
    with pytest.raises(TransformError):
        build(source, out, transform=code(tmp_path / "t.py", RAISES), **SMALL)
    (status,) = build_status(Store(out))
    (failure,) = status.failed
    assert "line 20" in failure.error and "no good" in failure.error
    assert [*status.done, int(failure.task), *status.missing] == list(range(status.tasks))
    assert json.loads(json.dumps(status.to_json()))["records"] == status.records > 0


def test_max_errors_is_a_total_over_all_machines_and_can_be_raised(tmp_path, source, out):
    settings = {"transform": code(tmp_path / "t.py", RAISES), **SMALL}
    with pytest.raises(BuildError, match="3 inputs or more are bad, and --max-errors is 2"):
        for index in range(6):
            build(source, out, max_errors=2, task_index=index, task_count=6, **settings)
    assert not published(out)
    assert build(source, out, max_errors=3, **settings).skipped == 3
    assert read(out)["n"] == [n for n in range(60) if n % 20 != 19]
    skipped = skipped_inputs(Store(out), manifest_of(out))
    assert [item.input.rpartition(" ")[2] for item in skipped] == ["20", "40", "60"]
    assert all("no good" in item.reason for item in skipped)
    assert build_status(Store(out)) == []


def test_the_listing_is_frozen_and_a_changed_input_is_refused(tmp_path, source, out):
    folder = tmp_path / "raw"
    for target in (out, tmp_path / "other"):
        build(folder, target, task_index=0, task_count=2, **SMALL)
    numbers(folder / "later.jsonl", 5, first=60)
    assert build(folder, out, **SMALL).records == 60
    with pytest.raises(BuildError, match="before the source last changed"):
        build(folder, out, **SMALL)
    numbers(source, 61)
    with pytest.raises(BuildError, match=r"source has changed \(in\.jsonl.*--restart"):
        build(folder, tmp_path / "other", **SMALL)
    assert build(folder, tmp_path / "other", restart=True, **SMALL).records == 66


def test_an_out_with_anything_else_in_it_is_refused_untouched(tmp_path, source, out):
    build(source, out, **SMALL)
    shutil.copytree(out, tmp_path / "copied", ignore=shutil.ignore_patterns("_shardstream"))
    numbers(tmp_path / "foreign" / "notes.txt", 1)
    other = numbers(tmp_path / "other.jsonl", 3)
    before = snapshot(tmp_path)
    cases = {
        "out": "already holds a dataset",
        "copied": "not empty",
        "foreign": "notes.txt",
        "other.jsonl": "is a file",
    }
    for name, words in cases.items():
        with pytest.raises(BuildError, match=words):
            build(source if name == "other.jsonl" else other, tmp_path / name, **SMALL)
    with pytest.raises(UsageError, match="within the source"):
        build(tmp_path / "raw", tmp_path / "raw" / "out")
    assert snapshot(tmp_path) == before


def test_a_dry_run_writes_nothing_and_shows_the_real_plan(source, out):
    dry = build(source, out, dry_run=True, **SMALL)
    assert not out.exists()
    assert dry.tasks == len(dry.plan["task_bytes"]) == build(source, out, **SMALL).tasks


def test_an_append_is_a_new_version_and_a_rerun_adds_nothing(tmp_path, source, bucket):
    settings = {"storage_options": bucket.options, "task_size": 300}
    build(source, bucket.url, **settings)
    more = numbers(tmp_path / "more.jsonl", 10, first=60)
    results = [build(more, bucket.url, append=True, **settings) for _ in range(2)]
    assert [(r.state, r.version, r.records, r.added) for r in results] == [
        ("published", 2, 70, 10),
        ("unchanged", 2, 70, 10),
    ]
    assert read(bucket.url, bucket.options, version=1)["n"] == list(range(60))
    assert read(bucket.url, bucket.options)["n"] == list(range(70))
    assert build(source, bucket.url, **settings).state == "unchanged"
    stored = b"".join(Store(bucket.url, bucket.options).read(entry.path) for entry in Store(*bucket).list())
    assert bucket.options.get("secret", "testsecret").encode() not in stored
    assert [entry["kind"] for entry in manifest_of(*bucket).history] == ["build", "append"]


def test_an_append_takes_new_content_under_an_old_name_but_no_input_twice(tmp_path, out):
    drop = tmp_path / "drop"
    build(numbers(drop / "today.jsonl", 5) and drop, out, append=True)
    build(numbers(drop / "today.jsonl", 7, first=5) and drop, out, append=True)
    numbers(drop / "extra.jsonl", 1, first=12)
    with pytest.raises(BuildError, match=r"already added 1 of these inputs, such as today\.jsonl"):
        build(drop, out, append=True)
    assert read(out)["n"] == list(range(12))


def test_appends_of_objects_are_told_apart_by_content(out):
    class Counting:
        def __init__(self, first):
            self.first = first

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"n": self.first + index}

    for source in (Counting(0), Counting(3), Counting(3), [{"n": 6}], [{"n": 7}], [{"n": 7}]):
        build(source, out, append=True, workers=1)
    assert read(out)["n"] == list(range(8))


def test_an_append_widens_the_schema_or_is_refused(source, out):
    build(source, out, "parquet", **SMALL)
    with pytest.raises(BuildError, match="--format parquet"):
        build([{"n": 1}], out, "tfrecord", append=True)
    with pytest.raises(SchemaError, match=r"nothing was published.*'n'"):
        build([{"n": "text"}], out, "parquet", append=True)
    build([{"n": 60, "note": "new"}], out, "parquet", append=True)
    assert read(out) == {"n": list(range(61)), "note": [None] * 60 + ["new"]}


def test_an_append_that_would_renumber_the_classes_is_refused(tmp_path, out):
    for name in ("a/cat/1.bin", "a/dog/1.bin", "b/dog/2.bin"):
        numbers(tmp_path / name, 1)
    settings = {"label_from_folder": True, "input_format": "files"}
    build(tmp_path / "a", out, **settings)
    with pytest.raises(BuildError, match="--classes"):
        build(tmp_path / "b", out, append=True, **settings)
    build(tmp_path / "b", out, append=True, classes="cat,dog", **settings)
    assert read(out)["label"] == [0, 1, 1]


@pytest.mark.parametrize("pattern", ["plans/*", "work/*/pieces/*", "work/*/receipts/*", "work/*/spills/*"])
def test_damage_to_a_builds_own_files_is_named(source, out, pattern):
    build(source, out, task_index=0, task_count=2, **SMALL)
    path = next((out / "_shardstream").glob(pattern))
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamagedError, match=path.name):
        build(source, out, **SMALL)
    assert not published(out)


def test_a_failed_second_append_of_a_source_does_not_hide_the_first(source, out):
    build(source, out, append=True, **SMALL)
    with pytest.raises(TransformError):
        build(source, out, append=True, allow_repeats=True, transform=lambda record: 1 / 0, **SMALL)
    assert build(source, out, append=True, **SMALL).state == "unchanged"
    with pytest.raises(BuildError, match="--allow-repeats"):
        build(source, out, append=True, restart=True, transform=same, **SMALL)
    assert build(source, out, append=True, restart=True, allow_repeats=True, transform=same, **SMALL).records == 120
