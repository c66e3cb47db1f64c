"""Delta, Iceberg and Hudi tables keep deleted rows in their folders, however a source reaches those."""

import re

import pyarrow as pa
import pytest

from shardstream import DataError, ShardedIterableDataset
from tests.inspection.commands import option_flags
from tests.pitfalls.helpers import build, column, index, put, save

TABLE = pa.table({"n": range(4000), "day": [1, 2] * 2000})
HUDI_FILE = "5c0a3f1e-0_0-12-345_20240102030405678.parquet"


def refused(source, kind, out, **options):
    message = f"the {kind} table .*deleted and rewritten"
    with pytest.raises(DataError, match=message):
        ShardedIterableDataset(source, **options)
    with pytest.raises(DataError, match=message):
        build(source, out, **options)
    assert re.search(message, index(source, out, *option_flags(options.get("storage_options", {})), code=1))


@pytest.fixture(scope="module")
def delta(tmp_path_factory):
    from deltalake import DeltaTable, write_deltalake

    root = tmp_path_factory.mktemp("warehouse") / "table"
    write_deltalake(root, TABLE, partition_by=["day"])
    DeltaTable(root).delete("n < 383")
    return root


@pytest.mark.parametrize("part", ["", "/day=2", "/day=2/*.parquet", "/day=*/*", "/day={1,2}", "/..", "/../*/day=2/*"])
def test_a_delta_table_is_refused_from_anywhere(delta, part, tmp_path):
    refused(f"{delta}{part}", "Delta", tmp_path / "out")


def test_a_list_of_partitions_or_a_link_to_one_is_refused_too(delta, tmp_path):
    refused([delta / "day=1", delta / "day=2"], "Delta", tmp_path / "out")
    (tmp_path / "link").symlink_to(delta / "day=2")
    refused(tmp_path / "link", "Delta", tmp_path / "out")
    refused(tmp_path, "Delta", delta.parent.parent / "out")


def test_the_current_files_give_what_deltalake_reads(delta):
    from deltalake import DeltaTable, QueryBuilder

    table = DeltaTable(delta)
    files = [path for path in table.file_uris() if "day=2" in path]
    expected = pa.table(
        QueryBuilder().register("t", table).execute("select n from t where day = 2 order by n").read_all()
    )
    assert len(expected) == 1809
    assert list(zip(column(files, "n"), column(files, "day"), strict=True)) == [
        (n, 2) for n in expected["n"].to_pylist()
    ]


def test_a_partition_with_one_file_may_be_wholly_deleted(tmp_path):
    from deltalake import DeltaTable, write_deltalake

    write_deltalake(tmp_path / "t", TABLE, partition_by=["day"])
    DeltaTable(tmp_path / "t").delete("day = 2")
    refused(tmp_path / "t" / "day=2", "Delta", tmp_path / "out")
    write_deltalake(tmp_path / "fresh", TABLE)
    assert len(ShardedIterableDataset(tmp_path / "fresh")) == 4000


@pytest.mark.slow
def test_an_iceberg_table_is_refused_from_anywhere(tmp_path):
    from pyiceberg.catalog.sql import SqlCatalog

    catalog = SqlCatalog("test", uri="sqlite:///:memory:", warehouse=f"file://{tmp_path}")
    catalog.create_namespace("db")
    table = catalog.create_table("db.t", TABLE.schema)
    table.append(TABLE)
    table.delete("n < 383")
    for part in ("", "/data", "/data/*.parquet"):
        refused(table.location() + part, "Iceberg", tmp_path / "out")
    files = [task.file.file_path for task in table.scan().plan_files()]
    assert column(files, "n") == table.scan().to_arrow()["n"].to_pylist()


@pytest.mark.parametrize(
    ("kind", "marker", "file"),
    [
        ("Hudi", ".hoodie/hoodie.properties", "day=2/a.parquet"),
        ("Hudi", ".hoodie/hoodie.properties", "2024/01/02/a.parquet"),
        ("Hudi", ".hoodie/hoodie.properties", f"americas/brazil/{HUDI_FILE}"),
        ("Iceberg", "metadata/v2.metadata.json", "data/day=2/hour=3/a.parquet"),
        ("Iceberg", "metadata/v2.metadata.json", "files/00000-0-5c0a3f1e-0000-4000-8000-0123456789ab.parquet"),
        ("Delta", "_delta_log/00000000000000000001.json", "Xy/a.parquet"),
    ],
)
def test_tables_are_found_above_a_source_in_a_bucket(tmp_path, serve, kind, marker, file):
    put(tmp_path / "store" / "table" / marker, "{}")
    save(tmp_path / "store" / "table" / file, [1])
    server = serve(tmp_path / "store", "s3")
    refused(f"{server.url}/table/{file.rpartition('/')[0]}", kind, tmp_path / "out", storage_options=server.options)


def test_plain_files_near_a_table_are_read(tmp_path):
    put(tmp_path / "_delta_log" / "00000000000000000000.json", "{}")
    save(tmp_path / "export" / "day=1" / "a.parquet", [1, 2])
    assert column(tmp_path / "export" / "day=1", "n") == [1, 2]
