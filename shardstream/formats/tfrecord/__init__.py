"""TFRecord shards: the `Format` protocol, and what it takes to recognise and read files that anything wrote.

Names are imported when they are first used, so that `codec_name` costs neither NumPy nor Arrow.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardstream.formats.tfrecord.codec import codec_name

if TYPE_CHECKING:
    from shardstream.formats.tfrecord.describing import describe
    from shardstream.formats.tfrecord.findings import merge
    from shardstream.formats.tfrecord.reading import reader
    from shardstream.formats.tfrecord.selecting import select
    from shardstream.formats.tfrecord.streams import iter_payloads, sniff
    from shardstream.formats.tfrecord.text_index import has_text_index
    from shardstream.formats.tfrecord.verifying import verify
    from shardstream.formats.tfrecord.writing import check_options, writer

__all__ = [
    "check_options",
    "codec_name",
    "describe",
    "has_text_index",
    "iter_payloads",
    "merge",
    "reader",
    "select",
    "sniff",
    "verify",
    "writer",
]

_MODULES = {
    "check_options": "writing",
    "describe": "describing",
    "has_text_index": "text_index",
    "iter_payloads": "streams",
    "merge": "findings",
    "reader": "reading",
    "select": "selecting",
    "sniff": "streams",
    "verify": "verifying",
    "writer": "writing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
