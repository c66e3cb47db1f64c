"""What `build` reads: files, tables, JSON, text, shards, tar archives, and datasets written in Python.

`plan_source` lists a source once and cuts it into pieces. `open_source` reads any of them, in any order, on any
machine. Only `SourceOptions` loads with this package, so that the command line starts quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardstream.building.sources.options import SourceOptions

if TYPE_CHECKING:
    from shardstream.building.sources.base import OnError, Piece, Source, SourceBatch
    from shardstream.building.sources.planning import SourcePlan, open_source, plan_source

__all__ = ["OnError", "Piece", "Source", "SourceBatch", "SourceOptions", "SourcePlan", "open_source", "plan_source"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "planning" if name in ("SourcePlan", "open_source", "plan_source") else "base"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
