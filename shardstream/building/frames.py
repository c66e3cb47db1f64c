"""Arrow batches from the tables that users hand over: frames, Arrow streams, and dicts of columns."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping, Set
from typing import Any

import pyarrow as pa

from shardstream.building.inference.values import to_arrow
from shardstream.columns.annotations import range_indexes
from shardstream.columns.casting import cast
from shardstream.columns.errors import ConversionError, brief
from shardstream.columns.extensions import needs_resolving
from shardstream.columns.schema import Column, plain_type
from shardstream.columns.wide_integers import WIDE_ADVICE
from shardstream.errors import SchemaError

SINGLE_VALUES = (Mapping, str, bytes, pa.RecordBatch, pa.Table)  # iterable, but no list of values


def is_pandas(value: Any) -> bool:
    return hasattr(type(value), "iloc") and hasattr(type(value), "columns")


def is_frame(value: Any) -> bool:
    """Whether this is a table of another library, such as pandas, Polars or DuckDB, or a stream of Arrow batches."""
    one_column = hasattr(type(value), "dtype") or isinstance(value, pa.ChunkedArray)
    streams = hasattr(type(value), "__arrow_c_stream__") and not isinstance(value, pa.Table | pa.RecordBatch)
    return is_pandas(value) or (streams and not one_column)


def frame_table(frame: Any) -> pa.Table:
    """An index with a name, as `set_index` and `groupby` leave, is data. One without only numbers the rows."""
    if not is_pandas(frame):
        return without_views(_open_stream(frame).read_all())
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    try:
        return pa.Table.from_pandas(frame.reset_index(named) if named else frame, preserve_index=False)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise SchemaError(f"the frame has no Arrow form ({error}). Give each column one type.") from error


def _open_stream(frame: Any) -> pa.RecordBatchReader:
    schema = getattr(frame, "schema", None)
    for name, dtype in schema.items() if isinstance(schema, Mapping) else ():  # as Polars has it
        if re.search(r"(?<![\w'])U?Int128", str(dtype)):
            raise SchemaError(f"column {name!r} {WIDE_ADVICE}.")
        if str(dtype) == "Object":  # it would export their addresses
            raise SchemaError(f"column {name!r} holds Python objects, which have no Arrow form. Give it a type.")
    return pa.RecordBatchReader.from_stream(frame)


def without_views(table: Any) -> Any:
    """A slice of string views holds on to all of their bytes, and few of Arrow's functions take them."""
    large = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    for number, field in enumerate(table.schema):
        if "_view" in str(field.type) and not needs_resolving(field):
            dtype = large.get(field.type) or Column("", plain_type(field.type)).large_arrow
            column = table.column(number)
            pieces = [cast(piece, dtype) for piece in getattr(column, "chunks", [column])]
            whole = pa.chunked_array(pieces, dtype) if isinstance(table, pa.Table) else pieces[0]
            table = table.set_column(number, field.with_type(dtype), whole)
    return table


def warn_of_range_index(table: pa.Table | pa.RecordBatch) -> None:
    """In memory the range cannot be trusted: it stays as it is when the table is sorted."""
    if names := [name for name in range_indexes(table.schema.metadata, len(table)) if name not in table.schema.names]:
        warnings.warn(
            f"the pandas index {names[0]!r} is no column of this Arrow table, so it is left out. To keep it, pass the "
            "frame itself, or make the table with preserve_index=True.",
            stacklevel=2,
        )


def arrow_batches(value: Any) -> Iterable[pa.RecordBatch] | None:
    """The batches of an Arrow batch or table or of a frame, or None for anything else. A stream is not held whole."""
    if is_pandas(value):
        value = frame_table(value)
    if isinstance(value, pa.RecordBatch | pa.Table):
        warn_of_range_index(value)
        return value.to_batches() if isinstance(value, pa.Table) else [value]
    return map(without_views, _open_stream(value)) if is_frame(value) else None


def copy_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow wraps NumPy memory without copying it, so a batch can change after it is handed over."""
    return pa.RecordBatch.from_arrays([pa.concat_arrays([column]) for column in batch.columns], schema=batch.schema)


def columns_table(columns: Mapping[Any, Any]) -> pa.Table:
    """A dict of columns as a table. Raises ConversionError, whose text goes on from a verb such as "returned"."""
    arrays = {}
    for name, values in columns.items():
        if not isinstance(name, str):
            raise ConversionError(f"a column named {brief(name)}, which is not text")
        try:
            arrays[name] = _column(values)
        except ConversionError as error:
            raise ConversionError(f"a dict whose column {name!r} {str(error).removesuffix('.')}") from error
    if len(set(map(len, arrays.values()))) > 1:
        lengths = ", ".join(f"{name!r} has {len(array)}" for name, array in list(arrays.items())[:20])
        raise ConversionError(f"columns of different lengths ({lengths})")
    return pa.table(arrays)


def _column(values: Any) -> pa.Array | pa.ChunkedArray:
    """Values are read as those of records are, since pyarrow's own inference changes some."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, SINGLE_VALUES) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise ConversionError(
            f"is the one value {brief(values)}, where a list or array with a value for each row is expected. "
            "A dict is a set of columns here; for records, use --transform or ShardWriter.write."
        )
    if is_frame(values) or isinstance(values, Set):
        raise ConversionError(
            f"is a {type(values).__name__}, where a list or array with a value for each row is expected."
        )
    if hasattr(values, "isna"):  # a series, index or array of pandas, whose missing values are nulls
        try:
            return pa.array(values, from_pandas=True)
        except (pa.ArrowException, TypeError, ValueError, OverflowError):
            return to_arrow(list(values))  # which takes arrays as values, or else names the bad one
    if hasattr(values, "to_frame") and is_frame(frame := values.to_frame()):  # NumPy would make floats of its nulls
        return frame_table(frame).column(0)
    if not hasattr(values, "__array__"):
        return to_arrow(list(values))
    return to_arrow([values]).flatten()
