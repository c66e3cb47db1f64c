"""The settings that shape a build's output. The plan freezes them, and a rerun must bring the same."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from shardstream.building.inference import parse_schema
from shardstream.errors import UsageError
from shardstream.formats import WriteOptions, get_format
from shardstream.formats.traits import SHARD_FORMATS
from shardstream.runtime.arguments import parse_size

DEFAULT_SHARD_SIZE = "256MB"


class OutputSettings:
    """How records become shards: the arguments that `build` and ShardWriter share, checked."""

    def __init__(
        self,
        format: str,
        shard_size: int | str,
        compression: str | None,
        schema: Any,
        raw_arrays: bool,
        text_index: bool,
    ) -> None:
        if format not in SHARD_FORMATS:
            raise UsageError(f"{format!r} is not a format. Choose {' or '.join(SHARD_FORMATS)}.")
        self.format, self.compression = format, compression
        self.schema = None if schema is None else parse_schema(schema)
        self.shard_bytes = parse_size(shard_size, "the shard size")
        self.raw_arrays, self.text_index = bool(raw_arrays), bool(text_index)
        get_format(format).check_options(self.write_options(None))

    def write_options(self, expected_bytes: int | None) -> WriteOptions:
        return WriteOptions(self.compression, expected_bytes, self.text_index)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "shard_size": self.shard_bytes,
            "compression": self.compression,
            "schema": self.schema and {column.name: column.type_text for column in self.schema},
            "raw_arrays": self.raw_arrays,
            "text_index": self.text_index,
        }


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """What changed between two builds' settings, in words. Empty if nothing did."""
    now = json.loads(json.dumps(now))
    changes = []
    for name in {**before, **now}:
        old, new = before.get(name), now.get(name)
        if old == new or (name == "seed" and None in (old, new)):  # that only follows `shuffle`
            continue
        if name == "depends_on":
            edited = _changed(old, new)
            listed = f"--depends-on named {', '.join(old or ['nothing'])} and now names {', '.join(new or ['nothing'])}"
            changes.append(f"{edited}, which the build depends on, has changed" if edited else listed)
        elif name.endswith("_inputs"):  # the first release's plans have none, and a change of the code says more
            owner = name.removesuffix("_inputs")
            if (edited := _changed(old, new)) and before.get(f"{owner}_code") == now.get(f"{owner}_code"):
                changes.append(
                    f"{edited}, which the {owner} uses, has changed (if that does not shape the records, pass "
                    f"ignore_values=[{edited!r}])"
                )
        elif not name.endswith("_code"):
            changes.append(f"{name} was {_shown(old)} and is now {_shown(new)}")
        elif before.get(owner := name.removesuffix("_code")) == now.get(owner):
            changes.append(f"the {owner}, {now.get(owner)}, has changed")
    return "; ".join(changes)


def _changed(old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> str | None:
    """A name that both have a digest for, and a different one."""
    return next((name for name, found in (new or {}).items() if (old or {}).get(name, found) != found), None)


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
