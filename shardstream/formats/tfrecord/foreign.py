"""The columns that only other writers' TFRecord has: whole records, feature lists, and features of mixed kinds.

All other columns are chosen and typed by the rules in `shardstream.columns`, as in every format.
"""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa

from shardstream.columns.choosing import Selection, choose, pick, retype
from shardstream.columns.schema import Column, Schema, parse_column
from shardstream.errors import DataError
from shardstream.formats.tfrecord import layout
from shardstream.native.codec import Section

_RECORD = layout.RECORD_COLUMN.name


def select(schema: Schema, columns: Selection) -> Schema:
    if _is_opaque(schema) and (columns is None or not {column.name for column in schema}.issuperset(columns)):
        raise DataError(
            "the records are not tf.train.Example or SequenceExample messages, so they have no columns. Pass "
            f"columns={{'{_RECORD}': 'byte'}} to read each record as bytes, or --column {_RECORD} to `bench`."
        )
    if columns is not None and all(column.name != _RECORD for column in schema) and _RECORD in columns:
        schema = (*schema, layout.RECORD_COLUMN)
    layout.refuse_mixed(schema if columns is None else pick(schema, columns))
    return choose(schema, columns, _retype)


def column_advice(schema: Schema) -> list[tuple[str, str]]:
    whole = (
        "The records are not tf.train.Example or SequenceExample messages, so they have no columns. Read them as "
        f"bytes with columns={{'{_RECORD}': 'byte'}}, and parse them in the transform."
    )
    mixed = [("mixed-kinds", f"The {layout.mixed_text(column)}") for column in schema if column.is_unreadable]
    return [("not-examples", whole)] * _is_opaque(schema) + mixed


def _is_opaque(schema: Schema) -> bool:
    return any(column.encoding == layout.RECORD for column in schema)


def _retype(column: Column, text: str) -> Column | None:
    section, shape = layout.section_of(column), parse_column(column.name, text).shape
    if section == Section.SEQUENCE and shape:  # steps of one value each, or of any number
        steps = replace(column, dtype=layout.element_of(column), shape=(None,) * len(shape))
        return retype(steps, text) if len(shape) <= 2 else None
    wanted = retype(column, text)
    if wanted is None or (section == Section.WHOLE_RECORD and not wanted.is_bytes):
        return None
    if section == Section.SEQUENCE and pa.types.is_list(column.dtype):  # its steps are uneven, so they stay lists
        return replace(wanted, dtype=wanted.arrow, shape=())
    return wanted
