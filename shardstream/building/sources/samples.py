"""Signs that the members of tar files are not named as WebDataset groups them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

Samples = dict[str, set[str]]  # the suffixes under each key, in one tar file

_PICTURES = frozenset({"jpg", "jpeg", "png", "gif", "bmp", "webp", "tif", "tiff"})
_SOUNDS = frozenset({"wav", "flac", "mp3", "ogg", "opus", "m4a"})
_FEW = 4  # less is no pattern
_RULE = "A record is the neighbouring files of one tar whose paths agree up to the first dot of the name."


def grouping_notes(archives: Sequence[Samples]) -> list[str]:
    samples = [sample for archive in archives for sample in archive.items()]
    found = _dotted_names(samples) or _lone_files(samples)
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


def _lone_files(samples: Sequence[tuple[str, set[str]]]) -> str | None:
    """As in images/1.jpg and labels/1.txt, or 1.jpg and 1_mask.png: files of several kinds, none of which pair up."""
    if any(len(suffixes) > 1 for _, suffixes in samples):
        return None
    keys: dict[str, list[str]] = {}
    for key, (suffix,) in samples:
        keys.setdefault(suffix, []).append(key)
    kinds = sorted((suffix for suffix in keys if len(keys[suffix]) >= _FEW), key=lambda suffix: -len(keys[suffix]))[:2]
    if len(kinds) < 2:
        return None
    one_medium = any(medium.issuperset(kinds) for medium in (_PICTURES, _SOUNDS))
    if one_medium and len(keys[kinds[0]]) != len(keys[kinds[1]]):  # the same thing, in several formats
        return None
    first, second = (f"{min(keys[suffix])}.{suffix}" for suffix in kinds)
    return (
        f"No two files make a record together, so {first} and {second}, for instance, each give one that is half null. "
        "If they belong together, give them one folder and name, and pack them with `tar --sort=name`."
    )
