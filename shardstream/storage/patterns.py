"""Turn a source as users write it (a file, folder, glob, brace pattern or list) into a store and its files."""

from __future__ import annotations

import fnmatch
import heapq
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby, islice, takewhile
from typing import Any

from shardstream.errors import NotFoundError, UsageError
from shardstream.storage.backend import Entry
from shardstream.storage.locations import Location, parse, printable
from shardstream.storage.settings import with_url_secrets
from shardstream.storage.store import Store

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Options = Mapping[str, Any] | None

MAX_BRACE_NAMES = 2_000_000

_JUNK = re.compile(
    r"(?:^|/)(?:\.(?!\.?/)"
    r"|(?:_shardstream|_temporary|_delta_log|__MACOSX|__pycache__|\$RECYCLE\.BIN|@eaDir|lost\+found)/"
    r"|(?:(?i:thumbs\.db|ehthumbs\.db|desktop\.ini)|Icon\r|_SUCCESS|_(?:common_)?metadata"
    r"|_(?:started|committed)_\d+|~\$[^/]*|[^/]*_\$folder\$)\Z)"
)
_WILDCARD = re.compile(r"[*?]|\[[^/]+\]")
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")


def is_junk(path: str) -> bool:
    """Whether a relative path is hidden, or is something that a file manager or a data tool leaves beside data."""
    return _JUNK.search(path) is not None


def expand(source: Source, options: Options = None) -> tuple[Store, list[Entry]]:
    """The files of `source`, relative to the folder they share. They are sorted, except that a list keeps its order.

    A name that exists is never a pattern. Folders and globs skip junk. An empty local folder gives no files; anything
    else that matches nothing raises NotFoundError.
    """
    store, entries = expand_lazily(source, options)
    return store, list(entries)


def expand_lazily(source: Source, options: Options = None) -> tuple[Store, Iterator[Entry]]:
    """`expand`, for sources too large to hold an Entry for each file."""
    listed = isinstance(source, Sequence) and not isinstance(source, str | bytes)
    items = [parse(item) for item in source] if listed else [parse(source)]  # type: ignore[union-attr, arg-type]
    if not items:
        raise UsageError("the list of files is empty. Name at least one.")
    if other := next((item for item in items if item[:2] != items[0][:2]), None):
        raise UsageError(f"{items[0].url} and {other.url} are in different stores. List files from one of them.")
    top = Store(items[0]._replace(path="" if items[0].scheme else "/").url, _with_secrets(items, options, ""))
    found = [_resolve(top, items[0])] if len(items) == 1 else _find_each(top, partial(_resolve, top), items)
    root = _shared_folder([folder for folder, _ in found])
    store = Store(top.locate(root), _with_secrets(items, options, root))
    return store, chain.from_iterable(_rebased(entries, folder, root) for folder, entries in found)


def _with_secrets(items: Sequence[Location], options: Options, root: str) -> Options:
    """`options` with the login and query of the URLs. Each file of a list may carry a signature of its own."""
    query: str | dict[str, str] = items[0].query
    if any(item.query != query for item in items):
        query = {item.path.removeprefix(root).lstrip("/"): item.query for item in items}
    return with_url_secrets(options, items[0].host, items[0].login, query)


# A folder, relative to the top of its disk, bucket or server, and files relative to that folder.
_Found = tuple[str, Iterable[Entry]]


def _find_each(top: Store, find: Callable[[Any], _Found], items: Sequence[Any]) -> list[_Found]:
    """The files of each item, as a list. Only a remote store is asked in parallel: a disk answers at once."""

    def find_all(item: Any) -> _Found:
        folder, entries = find(item)
        return folder, list(entries)

    return list(map(find_all, items)) if top.is_local else top.map(find_all, items)


def _resolve(top: Store, item: Location) -> _Found:
    path = item.path.strip("/")
    has_braces, has_wildcards = _BRACES.search(path), _WILDCARD.search(path)
    if not (top.is_web and has_braces) and (found := _literal(top, path)):
        return found
    if has_braces:
        return _braced(top, path)
    if has_wildcards and not top.is_web and (found := _globbed(top, path)):
        return found
    raise _missing(top, path)


def _missing(top: Store, path: str) -> NotFoundError:
    place = top.locate(path)
    if top.is_web:
        return NotFoundError(
            f"{place} is not a file on that server, and a web server cannot be listed. Name the files, in a list or "
            "with braces as in part-{000..127}.parquet, or give the URL of a dataset that has a manifest."
        )
    if top.is_local and os.path.exists(place):
        return NotFoundError(f"{place} is not a regular file or a folder. Save its content to a file first.")
    if _WILDCARD.search(path):
        return NotFoundError(f"no file matches {place}. Check the pattern; only ** reaches into sub-folders.")
    return NotFoundError(f"{place} does not exist. Check the {'path' if top.is_local else 'URL'}.")


def _literal(top: Store, path: str) -> _Found | None:
    """The file or folder of exactly this name, if there is one."""
    if path and (entry := top.stat(path)):
        folder, _, name = path.rpartition("/")
        return folder, [entry._replace(path=name)]
    if top.is_web:
        return None
    entries = _below(top, path, "", None)
    first = list(islice(entries, 1))
    if first or not path or (top.is_local and os.path.isdir(top.locate(path))):
        return path, (entry for entry in chain(first, entries) if not _JUNK.search(entry.path))
    return None


def _below(top: Store, folder: str, stem: str, depth: int | None) -> Iterator[Entry]:
    return Store(top.locate(folder), top.options).walk(stem=stem, depth=depth)


def _globbed(top: Store, pattern: str) -> _Found | None:
    parts = pattern.split("/")
    fixed = next(at for at, part in enumerate(parts) if _WILDCARD.search(part))
    while fixed < len(parts) - 1 and _is_bracketed_folder(top, parts[: fixed + 1]):
        fixed = next((at for at in range(fixed + 1, len(parts)) if _WILDCARD.search(parts[at])), len(parts) - 1)
    folder, rest = "/".join(parts[:fixed]), parts[fixed:]
    stem = _WILDCARD.split(rest[0])[0]
    matchers = [None if part == "**" else re.compile(fnmatch.translate(part)).match for part in rest]
    wants_hidden = any(part.startswith((".", "_shardstream")) for part in rest)

    def wanted(entry: Entry) -> bool:
        return (wants_hidden or not _JUNK.search(entry.path)) and _matches(rest, matchers, entry.path.split("/"))

    entries = filter(wanted, _below(top, folder, stem, None if "**" in rest else len(rest)))
    first = list(islice(entries, 1))
    if not first and rest[-1] != "**":  # the pattern may name folders, as in data/2024-*
        return _globbed(top, pattern + "/*/**")
    return (folder, chain(first, entries)) if first else None


def _is_bracketed_folder(top: Store, parts: Sequence[str]) -> bool:
    if "*" in parts[-1]:
        return False
    folder = "/".join(parts)
    return os.path.isdir(top.locate(folder)) if top.is_local else any(_below(top, folder, "", None))


def _matches(parts: Sequence[str], matchers: Sequence[Any], names: Sequence[str]) -> bool:
    reached = {0}  # how many of `names` the parts so far can have used up
    for part, match in zip(parts, matchers, strict=True):
        if match is None:
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and (match(names[at]) or part == names[at])}
        if not reached:
            return False
    return len(names) in reached


def _braced(top: Store, pattern: str) -> _Found:
    """The files of a brace pattern. Every name in it must exist: a missing shard is not something to pass over."""

    def resolve(path: str) -> _Found:
        if found := _literal(top, path):
            return found
        if _WILDCARD.search(path) and not top.is_web:
            return _globbed(top, path) or ("", [])  # it may match nothing, as in *.{jpg,png}
        raise _missing(top, path)

    found = [(folder, entries) for folder, entries in _find_each(top, resolve, _expand_braces(pattern)) if entries]
    if not found:
        raise _missing(top, pattern)
    root = _shared_folder([folder for folder, _ in found])
    merged = heapq.merge(*(_rebased(entries, folder, root) for folder, entries in found))
    return root, (next(same) for _, same in groupby(merged, lambda entry: entry.path))


def _expand_braces(pattern: str) -> list[str]:
    """The names that a brace pattern stands for. Inner braces open first, so nesting works."""
    names, spelled = [pattern], set()
    at_least = math.prod(len(_choices(found)) for found in _BRACES.finditer(pattern) if not found[3])
    while names:
        name = names.pop()
        if not (found := _BRACES.search(name)):
            spelled.add(name)
            continue
        choices = _choices(found)
        if max(at_least, len(choices) + len(names) + len(spelled)) > MAX_BRACE_NAMES:
            raise UsageError(f"{printable(pattern)} spells more than {MAX_BRACE_NAMES} names. Use a folder or a glob.")
        padded = not found[3] and any(len(bound) > 1 and bound[0] == "0" for bound in found.group(1, 2))
        width = max(len(found[1]), len(found[2])) if padded else 0
        names += [name[: found.start()] + str(choice).zfill(width) + name[found.end() :] for choice in choices]
    return sorted(spelled)


def _choices(braces: re.Match[str]) -> Sequence[int | str]:
    if braces[3]:
        return braces[3].split(",")
    first, last = sorted(map(int, braces.group(1, 2)))
    return range(first, last + 1)


def _shared_folder(folders: Sequence[str]) -> str:
    levels = zip(*(folder.split("/") for folder in set(folders)), strict=False)
    return "/".join(same[0] for same in takewhile(lambda names: len(set(names)) == 1, levels))


def _rebased(entries: Iterable[Entry], folder: str, root: str) -> Iterable[Entry]:
    """`entries`, which are relative to `folder`, made relative to `root` above it."""
    lead = folder.removeprefix(root).strip("/")
    return (Entry(f"{lead}/{path}", size, stamp) for path, size, stamp in entries) if lead else entries
