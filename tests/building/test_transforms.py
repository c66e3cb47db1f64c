import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shardstream import SchemaError, TransformError, UsageError, build
from tests.building.helpers import code, manifest_of, numbers, published, read, same

SMALL = {"workers": 1, "task_size": 100}


@pytest.fixture
def source(tmp_path):
    return numbers(tmp_path / "in.jsonl", 40)


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_a_transform_gives_none_one_or_many_and_may_reuse_its_buffers(source, out, format):
    record = {"n": 0, "row": np.zeros(2, np.int16)}

    def many(n):
        for copy in range(3):
            record["n"], record["row"][:] = n, copy
            yield record

    build(source, out, format, transform=lambda r: [None, {**r, "row": [9, 9]}, many(r["n"])][r["n"] % 3], **SMALL)
    expected = [(n, [k, k]) for n in range(40) for k in ([], [9], [0, 1, 2])[n % 3]]
    assert list(zip(*read(out).values(), strict=True)) == expected


def test_a_class_is_set_up_once_a_worker_and_flushed_after_each_task(tmp_path, source, out):
    text = """
import os
class Pairs:
    def __init__(self):
        with open(__file__ + ".log", "a") as log:
            print(os.getpid(), file=log)
        self.held = []
    def __call__(self, record):
        self.held.append(record["n"])
        return self.flush() if len(self.held) == 2 else None
    def flush(self):
        held, self.held = self.held, []
        return {"ns": held} if held else None
"""
    result = build(source, out, transform=code(tmp_path / "t.py", text, "Pairs"), workers=2)
    pids = (tmp_path / "t.py.log").read_text().split()
    assert len(pids) == len(set(pids)) == 2 < result.tasks
    assert [n for pair in read(out)["ns"] for n in pair] == list(range(40))


def test_a_script_needs_no_main_guard_and_its_lambdas_and_classes_travel(tmp_path, source):
    (tmp_path / "script.py").write_text(f"""
import os, shardstream
print("started")
class Tag:
    def __call__(self, record):
        return dict(record, pid=os.getpid())
tag, parent = Tag(), os.getpid()
shardstream.build({source!r}, "out", transform=lambda r: dict(tag(r), parent=parent), workers=2)
""")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "started\n", "")
    columns = read(tmp_path / "out")
    assert columns["n"] == list(range(40))
    assert columns["parent"][0] not in columns["pid"]


def test_a_transform_that_cannot_be_pickled_runs_here_unless_workers_were_asked_for(source, out):
    lock = threading.Lock()

    def locked(record):
        with lock:
            return record

    with pytest.raises(UsageError, match="workers=1"):
        build(source, out, transform=locked, workers=2)
    with pytest.warns(UserWarning, match="one process"):
        assert build(source, out, transform=locked).records == 40


def test_a_module_and_a_dataset_made_by_code(tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    code("made_here.py", "def data():\n    return [{'n': n} for n in range(30)]\ndef f(r):\n    return {'n': -r['n']}")
    build("made_here.py:data", out, transform="made_here:f", workers=2)
    assert read(out)["n"] == [-n for n in range(30)]


def test_a_batch_transform_takes_and_returns_arrow(source, out):
    def odd_halves(batch):
        assert isinstance(batch, pa.RecordBatch)
        odd = batch.filter(pc.equal(pc.bit_wise_and(batch["n"], 1), 1))
        return pa.table({"half": pc.divide(odd["n"].cast("float32"), pa.scalar(2, "float32"))})

    build(source, out, batch_transform=odd_halves, **SMALL)
    assert read(out) == {"half": [n / 2 for n in range(1, 40, 2)]}
    assert manifest_of(out).schema[0].type_text == "float32"


def test_a_failing_batch_transform_names_its_inputs_and_skips_only_the_bad_rows(source, out):
    def picky(batch):
        assert not {7, 31} & set(batch["n"].to_pylist())
        return batch

    with pytest.raises(TransformError, match=r"line 1 to .*line \d+: the transform raised AssertionError"):
        build(source, out, batch_transform=picky, **SMALL)
    assert build(source, out, batch_transform=picky, max_errors=2, **SMALL).skipped == 2
    assert read(out)["n"] == [n for n in range(40) if n not in (7, 31)]


def test_a_skipped_input_leaves_none_of_its_records(source, out):
    def half_way(record):
        yield record
        if record["n"] == 5:
            sys.exit(3)
        yield record

    build(source, out, transform=half_way, max_errors=1, **SMALL)
    assert read(out)["n"] == [n for n in range(40) if n != 5 for _ in range(2)]


def test_records_that_break_the_schema_and_unreadable_lines_are_named_or_skipped(tmp_path, out):
    source = tmp_path / "in.jsonl"
    source.write_text('{"n": 1}\n{"n": 300}\n{"n": 2}\n{"n": \n{"n": 3}\n')
    with pytest.raises(SchemaError, match="line 2: column 'n'"):
        build(source, out, transform=same, schema="n:int8", workers=1)
    assert build(source, out, transform=same, schema="n:int8", workers=1, max_errors=2).skipped == 2
    assert read(out)["n"] == [1, 2, 3]


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
@pytest.mark.parametrize("shard_size", [200, "1MB"], ids=["direct", "packed"])
def test_tasks_that_infer_different_schemas_are_reconciled(source, out, format, shard_size):
    def drifting(record):
        n = record["n"]
        return {"x": n if n < 20 else n + 0.5, "row": [n] * (1 + n // 30), **({"late": "yes"} if n > 33 else {})}

    build(source, out, format, transform=drifting, shard_size=shard_size, **SMALL)
    assert [column.type_text for column in manifest_of(out).schema] == ["float64", "int64[?]", "string?"]
    expected = [drifting({"n": n}) for n in range(40)]
    assert read(out) == {name: [record.get(name) for record in expected] for name in ("x", "row", "late")}


def test_schemas_that_cannot_be_joined_are_refused_before_anything_is_published(tmp_path, out):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "a.jsonl").write_text(f'{{"n": {2**60 + 1}}}\n')
    (tmp_path / "raw" / "b.jsonl").write_text('{"n": 0.5000000000000001}\n')
    with pytest.raises(SchemaError, match=r"nothing was published.*'n'"):
        build(tmp_path / "raw", out, task_size=25)
    assert not published(out)


@pytest.mark.parametrize(
    ("text", "name", "error", "words"),
    [
        ("def f(r): return r", "g", UsageError, "has no 'g'. It defines: f"),
        ("def f(r) return r", "f", TransformError, "SyntaxError"),
        ("import not_installed_here\ndef f(r): return r", "f", TransformError, "not_installed_here"),
        ("def f(r): return 3", "f", TransformError, "returned int"),
        ("def f(r): return (r['n'], 1)", "f", TransformError, "returned tuple of int"),
        ("class f:\n    def __init__(self, size): pass", "f", TransformError, "cannot be set up"),
    ],
)
def test_a_transform_that_cannot_work_says_why(tmp_path, source, out, text, name, error, words):
    with pytest.raises(error, match=words):
        build(source, out, transform=code(tmp_path / "t.py", text, name), **SMALL)
    assert not published(out)


def test_records_that_an_object_held_when_its_task_failed_do_not_come_out_twice(tmp_path, source, out):
    class Holding:
        def __init__(self):
            self._held = []

        def __call__(self, record):
            self._held.append(record)
            if record["n"] == 25 and not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise OSError("a passing fault")

        def flush(self):
            held, self._held = self._held, []
            return held

    transform = Holding()
    with pytest.raises(TransformError):
        build(source, out, transform=transform, **SMALL)
    build(source, out, transform=transform, **SMALL)
    assert read(out)["n"] == list(range(40))


def test_a_batch_transform_can_return_numpy_columns_and_skip_a_record_with_no_arrow_form(tmp_path, out):
    def grids(batch):
        return {"grid": np.ones((len(batch), 2, 3), np.uint8) * batch["n"].to_numpy().astype(np.uint8)[:, None, None]}

    build([{"n": 1}, {"n": "two"}, {"n": 3}], out, batch_transform=grids, max_errors=1, workers=1, task_size="1MB")
    assert manifest_of(out).schema[0].type_text == "uint8[2,3]"
    assert read(out)["grid"] == [[[n] * 3] * 2 for n in (1, 3)]
