"""JSON whose records lie inside one object, as in {"data": [...]}. That object could also be a record itself."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from shardstream.building.inference import Place
from shardstream.building.sources.base import OnError
from shardstream.building.sources.jsonvalues import iter_values
from shardstream.building.sources.pieces import TO_END, Planning
from shardstream.building.sources.streams import InputStream
from shardstream.errors import DataError

_USUAL_KEYS = ("data", "rows", "records", "items", "results", "value", "examples")
_ITEM_BITS = 32  # a record's number holds its wrapper's above these, and its place in the list in them


def refuse_wrapper(planning: Planning) -> None:
    """Raise if the first file is one object that wraps a table. Among many files, an object is usually a record."""
    entry, alone = planning.entries[0], len(planning.entries) == 1
    try:
        stream = InputStream(planning.store, entry, text=True, encoding=planning.options.encoding)
        if not stream.head.lstrip().startswith(b"{"):
            return
        values = [value for _, value, _ in islice(iter_values(stream, 0, TO_END), 2)]
    except DataError:
        return  # reading reports it, where it can be skipped
    if len(values) != 1:
        return
    (whole,) = values
    lists = {path: size for path, size in _lists(whole, 3) if alone or len(whole) == 1 or path in _USUAL_KEYS}
    if lists:
        path = max(lists, key=lists.__getitem__)
        found = f"with a list of {lists[path]:,} objects under {path!r}. Pass --records-at {path} to read those"
    elif alone and whole and all(isinstance(value, (list, dict)) for value in whole.values()):
        found = 'which looks like a table. Save it as a list of objects (in pandas, with orient="records")'
    else:
        return
    raise DataError(
        f"{stream.name} holds one JSON object, {found}, or pass `--records-at .` to keep it whole as one record."
    )


def _lists(value: dict[str, Any], depth: int) -> Iterator[tuple[str, int]]:
    """The path and length of each list of objects."""
    for key, item in value.items():
        if isinstance(item, list) and item and isinstance(item[0], dict):
            yield key, len(item)
        elif isinstance(item, dict) and depth > 1:
            yield from ((f"{key}.{path}", size) for path, size in _lists(item, depth - 1))


def _find(value: Any, path: str) -> Any:
    while isinstance(value, dict) and path not in value and "." in path:
        key, _, path = path.partition(".")
        value = value.get(key)
    return value.get(path) if isinstance(value, dict) else None


def unwrapped(
    found: Iterator[tuple[int, Any, int]], path: str, place: Place, on_error: OnError
) -> tuple[Iterator[tuple[int, Any, int]], Place]:
    """The items of the list at `path` in each value, each with a number and a size, and the places of those numbers."""

    def items() -> Iterator[tuple[int, Any, int]]:
        for number, value, size in found:
            records = _find(value, path)
            if not isinstance(records, list):
                on_error(place(number), DataError(f"there is no list under {path!r}. Check --records-at."))
                continue
            for at, record in enumerate(records):
                yield number << _ITEM_BITS | at, record, max(1, size // len(records))

    return items(), lambda number: f"{place(number >> _ITEM_BITS)}, {path}[{number % 2**_ITEM_BITS}]"
