"""The names behind a dataset's class numbers. Two datasets can give one number to different classes."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence

from shardstream.columns.annotations import class_conflict
from shardstream.formats.catalog import Catalog
from shardstream.manifest import Manifest

LABEL = "label"  # the column whose classes a build records


def classes_of(manifest: Manifest) -> dict[str, tuple[str, ...]]:
    """For each column whose classes are known, their names from number 0 on. An append may have added some."""
    found = {column.name: column.metadata.classes for column in manifest.schema if column.metadata.classes}
    for entry in manifest.history:
        names, known = entry.get("classes") if isinstance(entry, dict) else None, found.get(LABEL, ())
        if isinstance(names, list) and len(names) > len(known) and not class_conflict(known, names):
            found[LABEL] = tuple(map(str, names))
    return found


def renumbering_advice(first: Sequence[str], second: Sequence[str]) -> str:
    names = list(dict.fromkeys([*first, *second]))
    return f"--classes {','.join(names[:12])}{',...' * (len(names) > 12)}"


def warn_of_class_conflicts(catalogs: Sequence[Catalog], columns: Collection[str]) -> None:
    """For sources that are read together, of which `columns` are read."""
    longest: dict[str, tuple[tuple[str, ...], str]] = {}
    for catalog in catalogs:
        for name, classes in classes_of(catalog.manifest).items():
            known, url = longest.setdefault(name, (classes, catalog.home.url))
            if name in columns and (conflict := class_conflict(known, classes)):
                warnings.warn(
                    f"{url} and {catalog.home.url} number the classes of {name!r} differently: {conflict}. Build "
                    f"from each with {renumbering_advice(known, classes)}, and mix those.",
                    stacklevel=2,
                )
                return
            longest[name] = max((known, url), (classes, catalog.home.url), key=lambda pair: len(pair[0]))
