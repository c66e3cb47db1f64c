"""Local folders, buckets and web servers behind one blocking interface, with their faults handled once.

This package is the only user of fsspec, and imports it only when a remote store is first used.
"""

from shardstream.storage.backend import CancelledError, Entry
from shardstream.storage.local import unfinished_name
from shardstream.storage.locations import folder_of, printable
from shardstream.storage.patterns import expand, expand_lazily, is_junk
from shardstream.storage.store import Store

__all__ = [
    "CancelledError",
    "Entry",
    "Store",
    "expand",
    "expand_lazily",
    "folder_of",
    "is_junk",
    "printable",
    "unfinished_name",
]
