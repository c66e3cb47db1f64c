"""Binds the decoders in `columns=` to a dataset's columns, and is the stage that runs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardstream import decode
from shardstream.columns.choosing import Selection
from shardstream.columns.schema import Column, Schema
from shardstream.decode.base import ColumnDecoder, DecodeContext
from shardstream.decode.ragged import RaggedDecoder
from shardstream.errors import UsageError
from shardstream.reading.chunks import Chunk
from shardstream.runtime.threads import Map

Requested = Sequence[str] | Mapping[str, str | ColumnDecoder | None] | None  # the `columns=` argument
Select = Callable[[Selection], Schema]  # a format's `select`, for one dataset


class ColumnRequest:
    """The `columns=` argument, split into what the formats read and what is made of that.

    With `transformed`, Jagged and Padded may be meant for what the transform returns, so they need not fit a stored
    column, or name one.
    """

    def __init__(self, columns: Requested, *, transformed: bool) -> None:
        if isinstance(columns, (str, bytes)):
            raise UsageError(f"columns takes a list of names. Write columns=[{columns!r}].")
        if isinstance(columns, ColumnDecoder):
            raise UsageError(f"columns takes a dict from names to decoders. Write columns={{name: {columns!r}}}.")
        named = columns if columns is None or isinstance(columns, Mapping) else dict.fromkeys(columns)
        self._named: Mapping[str, Any] | None = named
        self._decoders = {name: how for name, how in (named or {}).items() if isinstance(how, ColumnDecoder)}
        self._transformed = transformed
        for name, how in (named or {}).items():
            if isinstance(how, type) and issubclass(how, ColumnDecoder):
                raise UsageError(
                    f"column {name!r} is given the class {how.__name__}. Write decode.{how.__name__}(...)."
                )

    def select(self, select: Select, stored: Schema, also: str | None) -> Schema:
        """What to read from a dataset whose columns are `stored`. The column `also` is read in any case."""
        if self._named is None:
            return select(None)
        given = {name: how for name, how in self._named.items() if name not in self._decoders}
        types, present = dict(given), {column.name for column in stored}
        for name, decoder in self._decoders.items():
            lenient = self._transformed and isinstance(decoder, RaggedDecoder)
            sources = {source: given.get(source) for source in decoder.sources(name)}
            for column in select(sources) if name in present or not lenient else ():
                if not (fits := decoder.fits(column)) and not lenient:
                    raise _misfit(decoder, column)
                types[column.name] = types.get(column.name) or (decoder.read_as(column) if fits else None)
        return select(types if also is None else types | {also: types.get(also)})

    def bind(self, read: Schema) -> Decoding:
        """How to make the caller's columns from those that `select` chose."""
        by_name = {column.name: column for column in read}
        outputs, ragged = [], {}
        for name in by_name if self._named is None else self._named:
            decoder, result = self._decoders.get(name), by_name.get(name)
            if isinstance(decoder, RaggedDecoder) and not (result and decoder.fits(result)):
                ragged[name], decoder = RaggedColumn(decoder, None), None
            if decoder is not None:
                inputs = tuple(by_name[source] for source in decoder.sources(name))
                result = decoder.result(name, inputs)
                if isinstance(decoder, RaggedDecoder) and not self._transformed:
                    decoder.check(result)
                if not result.dense:
                    ragged[name] = RaggedColumn(
                        decoder if isinstance(decoder, RaggedDecoder) else decode.Jagged(), result
                    )
            if result is not None:
                outputs.append(_Output(result, decoder))
        return Decoding(tuple(outputs), ragged)


def _misfit(decoder: ColumnDecoder, column: Column) -> UsageError:
    fitting = [f"decode.{name}" for name in decode.__all__ if getattr(decode, name).fits(column)]
    advice = f"These fit it: {', '.join(fitting)}." if fitting else "No decoder fits it: convert it in a transform."
    return UsageError(
        f"column {column.name!r} is {column.type_text}, and decode.{type(decoder).__name__} takes {decoder.takes}. "
        + advice
    )


class RaggedColumn(NamedTuple):
    """A column that is joined or padded when the batch is made."""

    decoder: RaggedDecoder
    column: Column | None  # None if only a transform makes it


class _Output(NamedTuple):
    result: Column
    decoder: ColumnDecoder | None


@dataclass(frozen=True, eq=False)
class Decoding:
    """The stage that makes the caller's columns from those that were read. It notes the records that fail."""

    outputs: tuple[_Output, ...]
    ragged: Mapping[str, RaggedColumn]

    @property
    def schema(self) -> Schema:
        return tuple(output.result for output in self.outputs)

    @property
    def is_random(self) -> bool:
        return any(decoder.is_random for _, decoder in self.outputs if decoder)

    @property
    def record_bytes(self) -> int:
        return sum(decoder.record_bytes(result) for result, decoder in self.outputs if decoder)

    def __call__(self, chunk: Chunk, map: Map) -> Chunk:
        context, read = DecodeContext(chunk.ids if chunk.draws is None else chunk.draws, map, {}), chunk.columns
        columns = {
            result.name: decoder.decode([read[name] for name in decoder.sources(result.name)], result, context)
            if decoder
            else read[result.name]
            for result, decoder in self.outputs
        }
        return Chunk(columns, chunk.ids, chunk.pads, context.failures)
