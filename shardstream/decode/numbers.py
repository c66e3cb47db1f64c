"""Decoders for columns of numbers that may hold nulls."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.arrays import dense_view, null_mask, number_slots, without_nulls
from shardstream.columns.casting import cast, cast_numbers, try_cast
from shardstream.columns.errors import ConversionError
from shardstream.columns.schema import Column, Schema, numpy_type
from shardstream.decode.base import ColumnDecoder, DecodeContext
from shardstream.errors import UsageError
from shardstream.native.kernels import stack_numbers


def check_number(name: str, value: Any) -> None:
    if not isinstance(value, (numbers.Real, np.bool_)) or np.array(value).dtype.kind not in "biuf":
        raise UsageError(f"{name} must be a number of at most 64 bits, not {value!r}.")


def as_filler(value: Any, dtype: Any, name: str) -> Any:
    """`value` as a NumPy scalar of the type of the column `name`."""
    try:
        return cast_numbers(np.array([value]), np.dtype(dtype), rounding=True)[0]
    except ConversionError:
        raise UsageError(
            f"column {name!r} is delivered as {np.dtype(dtype)}, which cannot hold {value!r}. Fill with a value that "
            "fits that type."
        ) from None


def _stacked(columns: Sequence[tuple[str, Any]], filler: np.generic, failures: dict[int, str]) -> np.ndarray:
    """Named columns of single numbers side by side, in the type of `filler`."""
    buffers, dtype = [], filler.dtype
    for name, column in columns:
        if isinstance(column, pa.Array) and pa.types.is_decimal(column.type):
            column = cast(column, pa.float64(), declared=True)
        if isinstance(column, pa.Array) and numpy_type(column.type) == dtype != np.bool_:
            buffers.append((*column.buffers()[::-1], column.offset))
            continue
        stored, valid = (column, None) if isinstance(column, np.ndarray) else number_slots(column)
        converted, wrong = try_cast(stored, dtype, rounding=True)
        if wrong is not None:
            for row in np.flatnonzero(wrong if valid is None else wrong & valid).tolist():
                failures.setdefault(row, f"column {name!r} holds {stored[row]}, which {dtype} cannot hold")
        buffers.append((converted, None if valid is None else np.packbits(valid, bitorder="little"), 0))
    out = np.empty((len(columns[0][1]), len(columns)), dtype)
    stack_numbers(tuple(buffers), np.array([filler]), out)
    return out


@dataclass(frozen=True)
class Fill(ColumnDecoder):
    """Numbers as one tensor of their own type, with `value` in place of each null. A NaN is not a null."""

    value: float

    takes = "numbers, or arrays of numbers that have one shape"

    def __post_init__(self) -> None:
        check_number("Fill's value", self.value)

    @classmethod
    def fits(cls, stored: Column) -> bool:
        return (stored.numpy is not None or pa.types.is_null(stored.dtype)) and None not in stored.shape

    def read_as(self, stored: Column) -> str | None:
        return f"{np.array(self.value).dtype}?" if stored.numpy is None else None

    def result(self, name: str, inputs: Schema) -> Column:
        as_filler(self.value, inputs[0].numpy, name)
        return Column(name, inputs[0].dtype, inputs[0].shape)

    def decode(self, values: Sequence[Any], result: Column, context: DecodeContext) -> np.ndarray:
        (stored,), filler = values, as_filler(self.value, result.numpy, result.name)
        if isinstance(stored, np.ndarray):
            return stored
        if not result.shape:
            return _stacked([(result.name, stored)], filler, context.failures)[:, 0]
        out, nulls = np.full((len(stored), *(size or 0 for size in result.shape)), filler), null_mask(stored)
        out[slice(None) if nulls is None else ~nulls] = dense_view(without_nulls(stored), result)
        return out


@dataclass(frozen=True, init=False)
class Stack(ColumnDecoder):
    """Several columns of numbers side by side, as a B × n tensor. Its key in `columns` names the result.

    `fill` stands for nulls, and is needed if a column has any. Numbers round to a float `dtype`, but never wrap,
    overflow or lose their fraction: such a record is an error.
    """

    names: tuple[str, ...]
    fill: float | None
    dtype: str

    takes = "columns of single numbers"

    def __init__(self, names: Iterable[str], fill: float | None = None, dtype: Any = "float32") -> None:
        if isinstance(names, (set, frozenset)):
            raise UsageError("Stack was given a set, whose order differs between processes. Give sorted(names).")
        listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else ()
        if not listed or not all(isinstance(name, str) for name in listed):
            raise UsageError(f"Stack takes a list of column names, as in Stack(['age', 'price']), not {names!r}.")
        if fill is not None:
            check_number("Stack's fill", fill)
        try:
            wanted = np.dtype(dtype if isinstance(dtype, type) else str(dtype).removeprefix("torch."))
        except TypeError:
            wanted = np.dtype(object)
        if wanted.kind not in "biuf" or wanted.itemsize > 8:
            raise UsageError(f"Stack's dtype is {dtype!r}. Name a type of number, such as 'float32' or 'int64'.")
        self.__dict__.update(names=listed, fill=fill, dtype=wanted.name)

    def sources(self, name: str) -> Sequence[str]:
        return self.names

    @classmethod
    def fits(cls, stored: Column) -> bool:
        return (Fill.fits(stored) or pa.types.is_decimal(stored.dtype)) and not stored.shape

    def read_as(self, stored: Column) -> str | None:
        return f"{self.dtype}?" if pa.types.is_null(stored.dtype) else None

    def result(self, name: str, inputs: Schema) -> Column:
        if np.dtype(self.dtype).kind != "f" and (decimals := [column for column in inputs if column.numpy is None]):
            raise UsageError(f"column {decimals[0].name!r} is {decimals[0].type_text}. Stack it with a float dtype.")
        if self.fill is not None:
            as_filler(self.fill, self.dtype, name)
        elif nullable := [column for column in inputs if column.nullable]:
            raise UsageError(
                f"column {nullable[0].name!r} is {nullable[0].type_text}, so it may hold nulls, and the Stack "
                f"{name!r} has nothing to put there. Give it fill=0, or fill=float('nan')."
            )
        return Column(name, pa.from_numpy_dtype(self.dtype), (len(self.names),))

    def decode(self, values: Sequence[Any], result: Column, context: DecodeContext) -> np.ndarray:
        filler = as_filler(self.fill or 0, self.dtype, result.name)
        return _stacked(list(zip(self.names, values, strict=True)), filler, context.failures)
