"""Reading a window through the Format protocol alone."""

import numpy as np

from shardstream.columns.buffers import ByteSlices, CodedStrings
from shardstream.columns.values import to_values
from shardstream.formats import fetch_all


def values_of(columns, schema):
    """What a window gave, as Python values. Each column must have come as the buffer that its type calls for."""
    assert list(columns) == [column.name for column in schema]
    for column, values in zip(schema, columns.values(), strict=True):
        values = values.decoded() if isinstance(values, CodedStrings) else values
        if column.dense:
            assert values.dtype == column.numpy and values.shape[1:] == column.shape
            assert isinstance(values, np.ndarray) and values.flags.writeable and values.flags.c_contiguous
        else:
            assert isinstance(values, ByteSlices) if column.is_bytes else values.type == column.large_arrow, column
    return {column.name: to_values(columns[column.name], column) for column in schema}


def take(reader, blocks, order=None):
    order = np.arange(sum(block.stop - block.start for block in blocks)) if order is None else np.array(order, np.int64)
    window = reader.window(blocks, order)
    fetch_all(window)
    window.seal()
    return values_of(window.take(slice(len(order))), reader.schema)
