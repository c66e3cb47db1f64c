"""Signs that the members of tar files are not named as WebDataset groups them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

Samples = dict[str, set[str]]  # the suffixes under each key, in one tar file

_PICTURES = frozenset({"jpg", "jpeg", "png", "gif", "bmp", "webp", "tif", "tiff"})
_SOUNDS = frozenset({"wav", "flac", "mp3", "ogg", "opus", "m4a"})
_ANNOTATION = re.compile(r"mask|label|annot|seg|depth|target|(?<![a-z])gt(?![a-z])", re.IGNORECASE)
_ENDING = re.compile(r"(?<=\d)[_-][^\W\d]+$")
_COMPARED_PATTERNS = 64
_FEW = 4  # less is no pattern
_RULE = "A record is the neighbouring files of one tar whose paths agree up to the first dot of the name."


def grouping_notes(archives: Sequence[Samples]) -> list[str]:
    samples = [sample for archive in archives for sample in archive.items()]
    found = _dotted_names(samples) or _separated(samples)
    return [f"{found} {_RULE}"] if found else []


def _dotted_names(samples: Sequence[tuple[str, set[str]]]) -> str | None:
    """As in img.0001.jpg, where the part that tells samples apart comes after the first dot."""
    counts = Counter(suffix for _, suffixes in samples for suffix in suffixes)
    once = {suffix for suffix, count in counts.items() if "." in suffix and count == 1}
    if len(once) < 2 * _FEW or 2 * len(once) <= counts.total():
        return None
    key, suffix = min((key, suffix) for key, suffixes in samples for suffix in suffixes & once)
    return (
        f"Files such as {key}.{suffix} each become a column of their own, {suffix!r}, in the record {key!r}. If each "
        "is a sample, replace the dots inside their names."
    )


class _Pattern(NamedTuple):
    """How a group of records is named, such as all the masks."""

    folder: str
    ending: str
    suffixes: frozenset[str]

    @property
    def is_annotation(self) -> bool:
        return _ANNOTATION.search(self.folder + self.ending) is not None


def _separated(samples: Sequence[tuple[str, set[str]]]) -> str | None:
    """As in images/1.jpg and labels/1.txt, or 1.jpg and 1_mask.png: two groups of records that have the same names."""
    groups: dict[_Pattern, dict[str, str]] = {}
    for key, suffixes in samples:
        folder, _, name = key.rpartition("/")
        stem = _ENDING.sub("", name)
        groups.setdefault(_Pattern(folder, name[len(stem) :], frozenset(suffixes)), {})[stem] = f"{key}.{min(suffixes)}"
    largest = sorted(groups, key=lambda pattern: -len(groups[pattern]))[:_COMPARED_PATTERNS]
    for one, other in combinations(largest, 2):
        shared = groups[one].keys() & groups[other].keys()
        if len(shared) >= max(_FEW, 0.9 * len(groups[other])) and _belong_together(one, other):
            return (
                f"{groups[one][min(shared)]} and {groups[other][min(shared)]}, and others like them, become separate "
                "records. If they belong together, give them one folder and name and differing suffixes, and pack them "
                "with `tar --sort=name`."
            )
    return None


def _belong_together(one: _Pattern, other: _Pattern) -> bool:
    """Class folders have the same names too, as in cat/1.jpg and dog/1.png."""
    if any(medium >= one.suffixes | other.suffixes for medium in (_PICTURES, _SOUNDS)):
        return one.is_annotation != other.is_annotation
    return one.suffixes.isdisjoint(other.suffixes)
