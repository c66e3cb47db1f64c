import csv
import datetime as dt
import gzip
import io
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from shardstream.building.inference import parse_schema
from shardstream.building.sources.tables import rows
from shardstream.errors import DataError, UsageError
from tests.sources.helpers import plain, plan, put, read, read_apart

CLEAN = 'id,name,price,day,ok\n1,Café,1234.5,2024-01-31,true\n2,"b, c",2.25,2024-02-01,false\n3,d,3,2024-03-15,true\n'
RECORDS = [
    {"id": 1, "name": "Café", "price": 1234.5, "day": dt.date(2024, 1, 31), "ok": True},
    {"id": 2, "name": "b, c", "price": 2.25, "day": dt.date(2024, 2, 1), "ok": False},
    {"id": 3, "name": "d", "price": 3.0, "day": dt.date(2024, 3, 15), "ok": True},
]
ROWS = list(csv.reader(io.StringIO(CLEAN)))


def written(table, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(table)
    return out.getvalue()


def with_column(number, cells):
    return [ROWS[0], *([*row[:number], cell, *row[number + 1 :]] for row, cell in zip(ROWS[1:], cells, strict=True))]


def dated(spelling):
    return written(with_column(3, [record["day"].strftime(spelling) for record in RECORDS]))


def typed(records):
    return [[(name, type(value), value) for name, value in record.items()] for record in records]


UNTIDY = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "excel's unicode text": written(ROWS, delimiter="\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": written(with_column(2, ["1.234,5", "2,25", "3"]), delimiter=";"),
    "no-break spaces": written(with_column(2, ["1\u00a0234,5", "2,25", "3"]), delimiter=";"),
    "thousands": written(with_column(2, ["1,234.5", "2.25", "3"])),
    "exponents": written(with_column(2, ["1.2345E+03", " 225e-2 ", "+3"])),
    "pipes": written(ROWS, delimiter="|"),
    "sep line": "sep=;\n" + written(ROWS, delimiter=";"),
    "title": "Sales, by day\n\n" + CLEAN,
    "title with no gap": "Sales\n" + CLEAN,
    "padded title": "Sales,,,,\n,,,,\n" + CLEAN,
    "export details": "Exported:,2024-05-01\nBy:,me\n\n" + CLEAN,
    "comments": "# made by a tool, version 2\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n") + ",,,,\n,,\n",
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "trailing delimiter on the data": CLEAN.replace("e\n", "e,\n"),
    "all quoted": written(ROWS, quoting=csv.QUOTE_ALL),
    "spaced": CLEAN.replace(",", ", ").replace(",  ", ", "),
    "spaces in the header": CLEAN.replace("id,name,", " id ,name ,"),
    "upper-case bools": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "joined files": CLEAN.replace("3,d", "id,name,price,day,ok\n3,d"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    **{s: dated(s) for s in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y")},
}


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_table_gives_the_clean_records(tmp_path, name):
    path = put(tmp_path, "Sales (copy) [2].CSV", UNTIDY[name])
    assert typed(read(path)) == typed(RECORDS)
    assert typed(read_apart(plan(path, 1))[0]) == typed(RECORDS)


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("cp1252"), "line 2: .*Café.*--encoding windows-1252", {"encoding": "windows-1252"}),
        (written(with_column(2, ["1234,5", "2,25", "3"])), "line 2: '1234,5' .*--decimal ,", {"decimal": ","}),
        (dated("%m/%d/%y"), "two digits.*--date-format '%m/%d/%y'", {"date_format": "%m/%d/%y"}),
        ("Item,,Sale,,\n" + CLEAN, "--skip-rows 1", {"skip_rows": 1}),
        (CLEAN.replace("ok\n", "ok\n,,EUR,,\n"), "line 2: 'EUR'.*--header-rows 2", {"header_rows": 2}),
        (CLEAN + "Total,,1239.75,,\n\n", "line 5: .*--skip-footer 1", {"skip_footer": 1}),
        (CLEAN + "Source: the till\n", "line 5: .*--skip-footer 1", {"skip_footer": 1}),
    ],
)
def test_an_ambiguous_table_names_the_flag_that_settles_it(tmp_path, content, message, options):
    path = put(tmp_path, "a.csv", content)
    with pytest.raises(DataError, match=message):
        read(path)
    assert read(path, **options) == RECORDS


@pytest.mark.parametrize(
    ("content", "message", "options", "first"),
    [
        ("a;b\n1.234;x\n", "'1.234'.*--decimal", {"decimal": ","}, {"a": 1234, "b": "x"}),
        ('a,b\n"1,234",x\n', "'1,234'.*--decimal", {"decimal": ","}, {"a": 1.234, "b": "x"}),
        ('a,b\n"1,2",x\n', "is a list.*a:string", {"column_types": "a:string"}, {"a": "1,2", "b": "x"}),
        ("a\n01/02/2024\n", "day or the month", {"date_format": "%d/%m/%Y"}, {"a": dt.date(2024, 2, 1)}),
        ("0,0\n2,3\n", "looks like data", {"header_rows": 0}, {"column_1": 0, "column_2": 0}),
        ("a b\n1 x\n", "--delimiter space", {"delimiter": "space"}, {"a": 1, "b": "x"}),
        ("1,x\n2,y\n", "--header-rows 0", {"header_rows": 0}, {"column_1": 1, "column_2": "x"}),
        ("a\n9007199254740993\n1.5\n", "too long for a float", {"column_types": "a:string"}, {"a": "9007199254740993"}),
        ("a,b\n1,#DIV/0!\n2,5\n", "--null-values '#DIV/0!'", {"null_values": "#DIV/0!"}, {"a": 1, "b": None}),
        ('a\tb\n"Hi," he said\t1\n', "line 2: .*--quote none", {"quote": "none"}, {"a": '"Hi," he said', "b": 1}),
        ("text\nhi, you\nho, me\n", "--delimiter", {"delimiter": "tab"}, {"text": "hi, you"}),
        (
            "a,a\nx,y\n",
            "two columns are named 'a'",
            {"skip_rows": 1, "header_rows": 0},
            {"column_1": "x", "column_2": "y"},
        ),
    ],
)
def test_other_ambiguities(tmp_path, content, message, options, first):
    path = put(tmp_path, "a.csv", content)
    with pytest.raises(DataError, match=message):
        read(path)
    assert typed(read(path, **options)[:1]) == typed([first])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04\x14\0\0\0[Content_Types].xml", "Excel"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "Excel"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        ("<!DOCTYPE html>\n<p>Sign in</p>", "HTML"),
        ("```csv\n" + CLEAN + "```\n", "code fence"),
        ('{"a": 1, "b": 2}\n', "--input-format json"),
        ("", "no records"),
        ("a,b\n", "no records"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
        (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-5], "cut short"),
    ],
)
def test_what_is_no_table_is_named(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(put(tmp_path, "a.csv", content))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "12"], ["007", "12"]),
        (["+15551234567", "+15551234568"], ["+15551234567", "+15551234568"]),
        (["+1", "-1"], [1, -1]),
        (["9007199254740993", ""], [2**53 + 1, None]),
        ([str(2**64 - 1), "1"], [np.uint64(2**64 - 1), np.uint64(1)]),
        ([str(2**64), "1"], [str(2**64), "1"]),
        ([str(2**63), "-1"], [str(2**63), "-1"]),
        (["1", "n/a", "NA"], [1, None, None]),
        (["US", "NA", "", " null "], ["US", "NA", "", " null "]),
        (["1.234", "-inf"], [1.234, float("-inf")]),
        (["0x1F", "1"], ["0x1F", "1"]),
        (["1e999", "1"], ["1e999", "1"]),
        (["1,234,567", "12"], [1234567, 12]),
        (["2024-02-30", "2024-02-01"], ["2024-02-30", "2024-02-01"]),
        (["2024-01-31 10:00", "2024-02-01"], [dt.datetime(2024, 1, 31, 10), dt.datetime(2024, 2, 1)]),
        (["2024-01-31T10:00:00+02:00"], [dt.datetime(2024, 1, 31, 8, tzinfo=dt.timezone.utc)]),
        (["1/31/2024 1:05 PM"], [dt.datetime(2024, 1, 31, 13, 5)]),
        (["1.2.3", "10.0.0.1"], ["1.2.3", "10.0.0.1"]),
    ],
)
def test_cells_keep_their_meaning(tmp_path, cells, values):
    path = put(tmp_path, "a.csv", written([["n", "x"], *enumerate(cells)]))
    assert [(type(record["x"]), record["x"]) for record in read(path)] == [(type(value), value) for value in values]


def test_a_late_change_types_every_piece_and_file_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BATCH_BYTES", 4096)
    put(tmp_path, "a.csv", "n,x,y\n" + "".join(f"{n},{n},{n}\n" for n in range(3000)) + "3000,0.5,3000\n")
    put(tmp_path, "b.tsv", "y\tn\tz\n1\t3001\tq\n2\t3002\tq\nlate\t3003\tq\n")
    planned = plan(tmp_path, 5000)
    records = read_apart(planned)[0]
    assert len(planned.pieces) > 5 and [record["n"] for record in records] == list(range(3004))
    assert typed(records[:1]) == typed([{"n": 0, "x": 0.0, "y": "0", "z": None}])
    assert records[-1] == {"n": 3003, "x": None, "y": "late", "z": "q"}
    assert any("'y'" in note and "b.tsv, line 4 holds 'late'" in note for note in planned.notes)


def test_declared_types_settle_columns_and_bad_rows_can_be_skipped(tmp_path):
    head = "zip,n,price,ok,v\n"
    path = put(tmp_path, "a.csv", head + '1,007,1.50,yes,"[1,2]"\n2,x,1,no,[]\n3,4\n"4\n4",12.0,,0,[3]\n5,1.5,1,1,[]\n')
    declared = parse_schema("zip:string,n:int8,price:decimal(5,2)?,ok:bool,v:int8[?]")
    for piece_bytes in (1, 1000):
        records, places, errors = read_apart(plan(path, piece_bytes, declared=declared))
        assert plain(records) == [
            {"zip": "1", "n": 7, "price": Decimal("1.50"), "ok": True, "v": [1, 2]},
            {"zip": "4\n4", "n": 12, "price": None, "ok": False, "v": [3]},
        ]
        assert places == [f"{path}, line 2", f"{path}, line 5"]
        assert [error.split(": ")[0][-6:] for error in sorted(errors)] == ["line 3", "line 4", "line 7"]
        assert "'n' is int8, but holds 'x'" in min(errors) and "2 field(s)" in sorted(errors)[1]


def test_bad_cells_are_found_in_a_long_chunk(tmp_path):
    path = put(tmp_path, "a.csv", "n\n" + "".join("x\n" if n % 9000 == 5 else f"{n}\n" for n in range(20_000)))
    records, places, errors = read_apart(plan(path, column_types="n:int32"))
    assert [record["n"] for record in records] == [n for n in range(20_000) if n % 9000 != 5]
    assert places[-1].endswith("line 20001") and "line 18007: " in errors[2]


def test_numbers_with_units_stay_text_with_a_note(tmp_path):
    path = put(tmp_path, "a.csv", "price,mass\n$5.50,3 kg\n$7,4\n")
    assert read(path)[0] == {"price": "$5.50", "mass": "3 kg"}
    assert ["carry a unit" in note for note in plan(path).notes] == [True, True]


def test_pandas_index_and_trim(tmp_path):
    path = put(tmp_path, "a.csv", ",word\n0, the\n1,cat \n")
    assert read(path) == [{"column_1": 0, "word": " the"}, {"column_1": 1, "word": "cat "}]
    assert "line 2 holds ' the'" in plan(path).notes[0] and not plan(path, trim=True).notes
    assert [record["word"] for record in read(path, trim=True)] == ["the", "cat"]


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "ab"},
        {"encoding": "hex"},
        {"skip_rows": -1},
        {"decimal": ";"},
        {"date_format": "dd/mm"},
        {"input_format": "xls"},
        {"column_types": "nope:int8"},
        {"records_at": "data"},
    ],
)
def test_bad_options(tmp_path, options):
    with pytest.raises(UsageError, match="--" + next(iter(options)).replace("_", "-")):
        read(put(tmp_path, "a.csv", CLEAN), **options)


@pytest.mark.parametrize("seed", range(12))
def test_any_cut_gives_what_the_csv_module_wrote(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(rows, "BATCH_BYTES", chance.choice([7, 64, 4096]))
    table = [
        [str(n), *("x" + "".join(chance.choices('a ,"\n\ré', k=chance.randrange(6))) for _ in "ab")] for n in range(30)
    ]
    text = written([["n", "a", "b"], *table], lineterminator="\r\n", quoting=chance.choice([0, 1]))
    if seed % 2:  # a quote inside a bare field, which defeats counting quotes
        text += '30,5" disk,x\r\n31,"x\n",x\r\n'
        table += [["30", '5" disk', "x"], ["31", "x\n", "x"]]
    path = put(tmp_path, "a.csv", gzip.compress(text.encode()) if seed % 3 == 0 else text)
    records, places, errors = read_apart(plan(path, chance.choice([1, 50, 300])))
    assert ([[str(record["n"]), record["a"], record["b"]] for record in records], errors) == (table, [])
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, place in enumerate(places):
        assert lines[int(place.rpartition(" ")[2]) - 1].lstrip('"').startswith(str(number))


@pytest.mark.parametrize("piece_bytes", [2, 2**30])
@pytest.mark.parametrize(
    ("content", "options", "values"),
    [
        ("x\n1\n\n3\n\n", {}, [1, None, 3, None]),  # DuckDB's nulls
        ('x\r\n1\r\n""\r\n3\r\n', {}, [1, None, 3]),  # pandas'
        ("\n1\n\n3", {"header_rows": 0}, [None, 1, None, 3]),
        ('x,y\n1,a"b\n,\n\n3,c\n', {}, [1, None, None, 3]),
    ],
)
def test_blank_rows_are_left_out_with_a_note_or_kept_as_nulls(tmp_path, content, options, values, piece_bytes):
    path = put(tmp_path, "t.csv", content)
    for keep, expected in [(False, [1, 3]), (True, values)]:
        planned = plan(path, piece_bytes, keep_blank_lines=keep, **options)
        assert [next(iter(record.values())) for record in read_apart(planned)[0]] == expected
        assert any("blank row(s) in t.csv" in note and "--keep-blank-lines" in note for note in planned.notes) != keep
