"""The envelope of what a build stores for itself: JSON that opens with a checksum and carries a version."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from shardstream.errors import DamagedError, DataError
from shardstream.manifest import digest
from shardstream.storage import Store

BUILD_FORMAT_VERSION = 1
MAX_DOCUMENT_BYTES = 2**28

_HEAD_BYTES = len(b'{"checksum":"0123456789abcdef",')
T = TypeVar("T")
R = TypeVar("R")


def encode_document(content: Mapping[str, Any]) -> bytes:
    text = json.dumps({"format_version": BUILD_FORMAT_VERSION, **content}, separators=(",", ":"))
    return _sealed(text[1:].encode() + b"\n")


def _sealed(body: bytes) -> bytes:
    return b'{"checksum":"%s",' % digest(body).encode() + body


def read_document(store: Store, path: str, parse: Callable[[dict[str, Any]], T], advice: str) -> T:
    """Read, check and `parse` a document. `advice` says what to do if it is damaged."""

    def checked(data: bytes) -> T:
        try:
            stored = json.loads(bytes(data))
            version = stored.pop("format_version")
            if version <= BUILD_FORMAT_VERSION:
                if _sealed(bytes(data[_HEAD_BYTES:])) != data:
                    raise ValueError("its checksum does not match")
                del stored["checksum"]
                return parse(stored)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise DamagedError(f"{store.locate(path)} is damaged ({error}). {advice}") from error
        raise DataError(
            f"{store.locate(path)}: format_version is {version}, and this shardstream reads up to "
            f"{BUILD_FORMAT_VERSION}. Upgrade shardstream."
        )

    return store.read_checked(path, 0, None, checked, limit=MAX_DOCUMENT_BYTES)


def at_once(store: Store, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Make one request of `store` for each item, as many at a time as the store likes."""
    pool = ThreadPoolExecutor(store.concurrency)
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)
