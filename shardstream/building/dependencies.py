"""What the user's code depends on besides its text: the values that it refers to, and the files that the user names.

Each has a name and a digest in the plan's settings, so that a rerun can say which has changed.
"""

from __future__ import annotations

import array
import datetime
import dis
import enum
import functools
import hashlib
import json
import numbers
import os
import re
import sys
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from shardstream.errors import UsageError
from shardstream.storage import Entry, Store, expand, printable
from shardstream.storage.documents import digest
from shardstream.workers.modules import is_installed

MAX_NAMES = 256  # any more share one digest

_OWN_FOLDER = Path(__file__).parents[1]
_MAX_DEPTH = 32
_MAX_REMEMBERED = 4096
_SIMPLE = frozenset({str, bytes, int, float, bool, type(None)})
_SPELLED = (
    str,
    bytes,
    bytearray,
    numbers.Number,
    range,
    os.PathLike,
    enum.Enum,
    np.dtype,
    datetime.date,
    datetime.time,
    datetime.timedelta,
)

# A build may change a value itself, as when the transform fills a cache. By the value's name and the digest that a
# build left it with, this holds the digest that it had before.
_before_build: OrderedDict[tuple[str, str], str] = OrderedDict()


@contextmanager
def values_used(target: Any, ignored: Collection[str]) -> Iterator[dict[str, str]]:
    """Yields a digest for each value that a callable or a class refers to, but for the `ignored` names.

    What the block does to those values is their state, and will not be taken for a change by the user.
    """
    before = _ValueHasher.of(target, ignored)
    settled = {name: _before_build.get((name, found), found) for name, found in sorted(before.items())}
    values = list(settled.items())
    rest = {"another value": digest(repr(values[MAX_NAMES:]).encode())} if len(values) > MAX_NAMES else {}
    try:
        yield dict(values[:MAX_NAMES]) | rest
    finally:
        for name, left in _ValueHasher.of(target, ignored).items():
            if before.get(name, left) != left:
                _before_build[name, left] = settled[name]
        while len(_before_build) > _MAX_REMEMBERED:
            _before_build.popitem(last=False)


@functools.lru_cache(1024)
def _is_users(path: str | None) -> bool:
    return path is not None and not (
        path.startswith("<frozen") or is_installed(Path(path)) or Path(path).is_relative_to(_OWN_FOLDER)
    )


def _is_users_class(kind: type) -> bool:
    """One from a notebook has no module file, so its functions count too."""
    files = [item.__code__.co_filename for item in [*vars(kind).values()] if isinstance(item, FunctionType)]
    return any(map(_is_users, [*files, getattr(sys.modules.get(kind.__module__), "__file__", None)]))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _data_form(value: Any) -> str | None:
    """The digest of an array, or of containers of plain values, without a Python call for each. Else None."""
    if isinstance(value, np.memmap):
        return f"a file of {value.dtype} {value.shape}"
    if isinstance(value, np.ndarray | np.generic | array.array) and not (values := np.asarray(value)).dtype.hasobject:
        return f"{values.dtype} {values.shape} {digest(values.ravel().view(np.uint8).data)}"
    if type(value) in (dict, list, tuple):
        with suppress(TypeError, ValueError, RecursionError):
            return digest(json.dumps(value).encode())
    return None


class _ValueHasher:
    """Follows the user's own functions to all that they name.

    Of a module, or an object that cannot be called, only the attributes that some function mentions count. Parsed
    arguments, say, also hold the number of workers, which a rerun may change.
    """

    def __init__(self, mentioned: frozenset[str], ignored: Collection[str], data: dict[int, tuple[Any, str]]) -> None:
        self._mentioned, self._mentions, self._ignored = mentioned, set(mentioned), ignored
        self._forms: dict[str, list[str]] = {}
        self._data = data  # like `_done`, for plain data, whose form is the same whatever is mentioned
        self._done: dict[int, tuple[Any, str]] = {}  # by id; each value is kept, so that no other can take its id

    @classmethod
    def of(cls, target: Any, ignored: Collection[str]) -> dict[str, str]:
        walk = cls(frozenset(), ignored, {})
        while True:
            walk._form(target, 0, "self")
            if walk._mentions == walk._mentioned:
                return {name: digest(repr(sorted(forms)).encode()) for name, forms in walk._forms.items()}
            walk = cls(frozenset(walk._mentions), ignored, walk._data)

    def _note(self, name: str, value: Any, depth: int) -> None:
        if name not in self._ignored:
            form = self._form(value, depth + 1)
            self._forms.setdefault(name, []).append(form)

    def _form(self, value: Any, depth: int, name: str = "") -> str:
        """Text that changes with the value. The parts of one that has a `name` are noted one by one instead."""
        if type(value) in _SIMPLE or isinstance(value, _SPELLED):
            return hex(value) if type(value) is int else ascii(value)
        if id(value) not in self._done and depth < _MAX_DEPTH:
            if id(value) not in self._data and (form := _data_form(value)):
                self._data[id(value)] = value, form
            self._done[id(value)] = self._data.get(id(value), (value, "itself"))
            if id(value) not in self._data:
                self._done[id(value)] = value, digest(ascii(self._parts(value, depth + 1, name)).encode())
        return self._done.get(id(value), (None, "deep"))[1]

    def _parts(self, value: Any, depth: int, name: str) -> Any:
        if isinstance(value, dict | MappingProxyType | UserDict | ChainMap):
            items = [(self._form(key, depth), self._form(item, depth)) for key, item in [*value.items()]]
            return items, self._form(value.default_factory, depth) if isinstance(value, defaultdict) else None
        if isinstance(value, list | tuple | deque | UserList | set | frozenset):
            forms = [self._form(item, depth) for item in [*value]]
            return sorted(forms) if isinstance(value, set | frozenset) else forms
        if isinstance(value, np.ndarray):  # of objects
            return value.shape, self._form(value.tolist(), depth)
        if isinstance(value, BuiltinMethodType | MethodWrapperType):
            return value.__name__, self._form(value.__self__, depth)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, functools.partial):
            named = {**{f"argument {at + 1}": item for at, item in enumerate(value.args)}, **value.keywords}
            return self._form(value.func, depth, name), self._members(named, depth, "" if name else None)
        if isinstance(value, MethodType):
            return self._form(value.__func__, depth), self._form(value.__self__, depth, name)
        if isinstance(value, staticmethod | classmethod | property | functools.cached_property):
            inner = next(getattr(value, key) for key in ("__func__", "fget", "func") if hasattr(value, key))
            return self._form(inner, depth)
        if isinstance(value, FunctionType):
            return self._function(value, depth)
        if isinstance(value, type):
            return self._class(value, depth)
        if isinstance(value, ModuleType):
            members = dict(vars(value)) if _is_users(vars(value).get("__file__")) else {}
            return self._members({key: item for key, item in members.items() if key in self._mentioned}, depth, None)
        return self._object(value, depth, name)

    def _members(self, members: Mapping[str, Any], depth: int, lead: str | None) -> Any:
        """Their joint form. With a `lead` there is none, and each is noted under its own name after that text."""
        if lead is None:
            return sorted((key, self._form(item, depth)) for key, item in members.items())
        for key, item in members.items():
            self._note(lead + key, item, depth)
        return None

    def _function(self, function: FunctionType, depth: int) -> Any:
        wrapped = self._form(vars(function).get("__wrapped__"), depth)
        if not _is_users(function.__code__.co_filename):
            return function.__qualname__, wrapped
        codes = list(_codes(function.__code__))
        self._mentions.update(name for code in codes for name in code.co_names)
        steps = (step for code in codes for step in dis.get_instructions(code))
        loaded = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        named = {name: function.__globals__[name] for name in loaded if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a cell that is still empty
                named[name] = cell.cell_contents
        if function.__defaults__ or function.__kwdefaults__:
            named[f"a default of {function.__name__}"] = function.__defaults__, function.__kwdefaults__
        self._members(named, 0, "")
        constants = [
            [self._form(item, depth) for item in code.co_consts if type(item) is not CodeType] for code in codes
        ]
        return [(code.co_code, code.co_names) for code in codes], constants, wrapped

    def _class(self, kind: type, depth: int) -> str:
        methods = (FunctionType, staticmethod, classmethod)
        for base in filter(_is_users_class, kind.__mro__):
            kept = {key: item for key, item in [*vars(base).items()] if key[0] != "_" or isinstance(item, methods)}
            self._members(kept, depth, f"{base.__name__}.")
        return kind.__qualname__

    def _object(self, value: Any, depth: int, name: str) -> Any:
        members = dict(getattr(value, "__dict__", ()))
        classes = [base for base in type(value).__mro__ if "__slots__" in vars(base)]
        slots = [key for base in classes for key, item in vars(base).items() if isinstance(item, MemberDescriptorType)]
        members |= {key: getattr(value, key, None) for key in slots}
        public = {key: item for key, item in members.items() if isinstance(key, str) and key[:1] != "_"}
        kept = {key: item for key, item in public.items() if callable(value) or key in self._mentioned}
        wrapped = self._form(members.get("__wrapped__"), depth)
        return self._form(type(value), depth), self._members(kept, depth, f"{name}." if name else None), wrapped


def file_digests(depends_on: Any, storage_options: Mapping[str, Any] | None) -> dict[str, str] | None:
    """A digest for each item of --depends-on. A file goes by its last name, which is the same on every machine."""
    items = [depends_on] if isinstance(depends_on, str | os.PathLike) else depends_on or ()
    if not isinstance(items, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in items):
        raise UsageError(f"depends_on takes a list of paths, URLs or env:NAME, not {depends_on!r}.")
    found: dict[str, list[str]] = {}
    for item in map(os.fspath, items):
        if item.startswith("env:"):
            found[item] = [ascii(os.environ.get(item.removeprefix("env:")))]
        else:
            store, entries = expand(item, storage_options)
            stamps = store.map(functools.partial(_content_digest, store), entries)
            found.setdefault(printable(item).rstrip("/").rpartition("/")[2], []).extend(stamps)
    return {name: digest(ascii(stamps).encode()) for name, stamps in found.items()} or None


def _content_digest(store: Store, entry: Entry) -> str:
    running = hashlib.sha256(os.fsencode(entry.path))
    with store.open(entry.path, entry.size) as file:
        while data := file.read(2**22):
            running.update(data)
    return running.hexdigest()
