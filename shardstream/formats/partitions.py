"""Hive partitions: folders named `key=value`, which give every record of the files under them a column."""

from __future__ import annotations

import datetime
import re
from collections.abc import Collection
from urllib.parse import unquote

import pyarrow as pa

from shardstream.columns.schema import Column

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_values(path: str) -> dict[str, str | None]:
    pairs = [folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:]]
    return {_unescaped(key): None if value == _NULL else _unescaped(value) for key, value in pairs if key}


def _unescaped(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text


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
