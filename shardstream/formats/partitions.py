"""Hive partitions: folders named `key=value`, which give every record of the files under them a column."""

from __future__ import annotations

import datetime
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from shardstream.columns.buffers import Values, from_arrow
from shardstream.columns.converting import convert
from shardstream.columns.schema import Column, ColumnMetadata, Schema
from shardstream.storage.locations import parse

_NULL = "__HIVE_DEFAULT_PARTITION__"
_MAX_KEYS = 64  # more than these are names that happen to hold an equals sign
_PARTITION = re.compile("[^=\\ud800-\\udfff]+=(?!=*$)[^\\ud800-\\udfff]+")  # unlike the padding of base64


def partition_values(path: str) -> dict[str, str | None]:
    pairs = [folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:]]
    return {_unescaped(key): None if value == _NULL else _unescaped(value) for key, value in pairs if key}


def _unescaped(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text


def is_partition(folder: str) -> bool:
    return _PARTITION.fullmatch(folder) is not None


def with_partitions(schema: Schema, root: str, paths: Iterable[str]) -> Schema:
    """`schema`, and a column for each other partition key in `paths`, or in the folders that `root` ends in."""
    known = {column.name for column in schema}
    above = "/".join(reversed([*takewhile(is_partition, reversed(parse(root).path.split("/")))]))
    shared = partition_values(f"{above}/")
    folders = {path.rpartition("/")[0] if "=" in path else "" for path in paths}
    found = [partition_values("/".join([*filter(is_partition, folder.split("/")), ""])) for folder in sorted(folders)]
    keys = [key for key in dict.fromkeys([*shared, *(key for each in found for key in each)]) if key not in known]
    return schema + tuple(
        replace(
            partition_column(key, {each.get(key, shared.get(key)) for each in found}),
            metadata=ColumnMetadata(implied=True, folder=shared.get(key)),
        )
        for key in (keys if len(keys) <= _MAX_KEYS else ())
    )


def partition_array(column: Column, paths: Sequence[str]) -> pa.Array:
    """The column's value for the records of each of these files, in the dataset's type. It is null with no folder."""
    texts = [partition_values(path).get(column.name, column.metadata.folder) for path in paths]
    if all(text is None for text in texts):
        return pa.nulls(len(texts), column.arrow)
    stored = column.dtype if column.stored_dtype is None else column.stored_dtype
    return convert(pa.array(texts, pa.string()), Column(column.name, stored, nullable=True))


def partition_buffer(column: Column, paths: Sequence[str], owners: np.ndarray) -> Values:
    """The column for records that lie in the files `paths[owners]`."""
    return from_arrow(convert(partition_array(column, paths).take(owners), column, large=True), column)


def partition_column(name: str, values: Collection[str | None]) -> Column:
    """Integers or dates only if every value reads back as it is spelt, so that `007` stays text."""
    texts = [value for value in values if value is not None]
    dtype = pa.string()
    if texts and all(re.fullmatch(r"0|-?[1-9][0-9]{0,18}", text) and abs(int(text)) < 2**63 for text in texts):
        dtype = pa.int64()
    elif texts and all(map(_is_date, texts)):
        dtype = pa.date32()
    return Column(name, dtype, (), nullable=len(texts) < len(values))


def _is_date(text: str) -> bool:
    try:
        return datetime.date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False
