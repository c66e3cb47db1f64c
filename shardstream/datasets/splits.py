"""Tell which split a file belongs to, as TFDS, Hugging Face and TensorFlow's ImageNet name them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from shardstream.storage import Store

_SPELLINGS = {
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "dev": "validation",
    "testing": "test",
    "evaluation": "eval",
}
_USUAL = ("train", "validation", "test", "eval")
_WORDS = "|".join(sorted([*_SPELLINGS, *_USUAL], key=len, reverse=True))
_ZEROS = str.maketrans("123456789", "0" * 9)
_ANYWHERE = re.compile("train|val|dev|test", re.IGNORECASE)
_FOLDER = re.compile(rf"(?:^|/)(?:\w+=|partial-)?({_WORDS})(?:[_-]?(?:\d+|set|data|images))?(?=/)", re.IGNORECASE)
_FILE = re.compile(rf"(?<![^\W\d_])({_WORDS})(?![^\W\d_])[^/]?(?=[^/]*$)", re.IGNORECASE)
_COUNTED = re.compile(r"(\w+)(?:\.[a-z_]+)?-(?=\d+-of-\d+[^/]*$)")  # a split of any name, beside a usual one


class SplitName(NamedTuple):
    split: str
    spelled: str
    pattern: str  # takes in this file, and others that are named the same up to here


def split_of(path: str) -> SplitName | None:
    """A file's name counts before its folders', and the last word before earlier ones."""
    for words, rest in ((_FILE, "*"), (_FOLDER, ""), (_COUNTED, "*")):
        if found := [*words.finditer(path)]:
            word = found[-1][1]
            return SplitName(_SPELLINGS.get(word.lower(), word.lower()), word, path[: found[-1].end()] + rest)
    return None


def splits_advice(store: Store, paths: Collection[str], named: str = "") -> str | None:
    """What to tell someone whose source merges splits, unless the text `named` spells out each of them."""
    unnumbered = set("\0".join(paths).translate(_ZEROS).split("\0"))  # far fewer, as a rule
    if not any(map(_ANYWHERE.search, unnumbered)) or len({n.split for n in map(split_of, unnumbered) if n}) < 2:
        return None
    splits: dict[str, set[SplitName]] = {}
    for name in filter(None, map(split_of, paths)):
        splits.setdefault(name.split, set()).add(name)
    # Loose files are told apart by folders alone, and a folder of source code may well have a test and a dev.
    telling = ("train",) if all(path.endswith("/") or not path for path in paths) else _USUAL
    if (
        len(splits) < 2
        or splits.keys().isdisjoint(telling)
        or all(_is_spelled(names, named) for names in splits.values())
    ):
        return None
    names = splits.get("train") or splits[min(splits.keys() & _USUAL)]
    example = min(names)
    anywhere = (
        f"**/*{example.spelled}*" if example.pattern.endswith("*") else f"**/{example.pattern.rpartition('/')[2]}/**"
    )
    shown = sorted({min(names).spelled for names in splits.values()})
    return (
        f"{store.url} holds the splits {', '.join(shown[:10])}{', ...' * (len(shown) > 10)}, which are read as one. "
        f"Pick one, as in {store.locate(example.pattern if len(names) == 1 else anywhere)!r}. To merge them on "
        "purpose, name each in a list."
    )


def _is_spelled(names: Iterable[SplitName], text: str) -> bool:
    return all(name.spelled in text for name in names)
