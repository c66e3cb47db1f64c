"""Notice a field that a transform makes a tensor in some batches, and a list or another tensor type in others."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

_MAX_FIELDS = 4096
_MAX_TUPLE = 8


class BatchTypes:
    """Remembers the type of each field, and warns once for each that changes."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Any, ...], Any] = {}
        self._warned: set[tuple[Any, ...]] = set()

    def watch(self, batch: Any) -> None:
        for path, kind in _fields(batch, ()):
            first = self._seen.setdefault(path, kind) if len(self._seen) < _MAX_FIELDS else self._seen.get(path, kind)
            if type(first) is type(kind) and first == kind:
                continue
            name = path[:-1] if len(path) > 1 and type(path[-1]) is int else path  # one warning for a list's items
            if name not in self._warned:
                self._warned.add(name)
                _warn(path, first, kind)


def _fields(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each field's keys, with its element type or the name of its container."""
    if isinstance(value, Mapping):
        yield path, "dict"
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    elif isinstance(value, (list, tuple)):
        yield path, "list"
        if not path or (len(value) <= _MAX_TUPLE and any(hasattr(item, "dtype") for item in value)):  # from tuples
            for number, item in enumerate(value):
                yield from _fields(item, (*path, number))
    elif hasattr(value, "dtype"):
        yield path, value.dtype


def _warn(path: tuple[Any, ...], *kinds: Any) -> None:
    first, second = (f"a {kind}" if isinstance(kind, str) else f"a tensor of {kind}" for kind in kinds)
    name = f"the field {'.'.join(map(str, path))!r}" if path else "what the transform returns"
    cure = "Make the transform give it one dtype."
    if any(isinstance(kind, str) for kind in kinds):
        cure = (
            "Values are stacked only where all in a batch are numbers of one shape. Make the transform give it one "
            "shape (for images, one size and mode), or name it in columns= with decode.Padded() or decode.Jagged(), "
            "or pass a collate_fn."
        )
    warnings.warn(f"{name} is {first} in some batches and {second} in others. {cure}", stacklevel=2)
