"""Rules of the layout that import-linter cannot see."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for folder in ("shardstream", "cli")
    for path in (ROOT / folder).rglob("*.py")
}
NODES = [(name, node) for name, text in SOURCES.items() for node in ast.walk(ast.parse(text))]


def files_with(pattern):
    return sorted(name for name, text in SOURCES.items() if re.search(pattern, text))


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for _, node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == [] and len(names) > 100


def test_only_the_formats_compare_a_formats_name():
    """`building/sources` is left out for "files", which there is a kind of input."""
    found = {
        name
        for name, node in NODES
        if isinstance(node, ast.Compare) and not name.startswith("shardstream/formats/")
        for part in ast.walk(node)
        if isinstance(part, ast.Constant)
        and (part.value in ("parquet", "tfrecord") or (part.value == "files" and "/sources/" not in name))
    }
    assert found == set()


def test_rays_private_modules_are_used_in_one_place():
    assert files_with(r"\bray\._") == ["shardstream/workers/ray/internals.py"]


def test_there_is_one_thread_pool_and_one_place_for_hooks():
    assert files_with(r"import .*Executor") == []
    assert files_with(r"register_at_fork\(") == ["shardstream/runtime/forks.py"]
    assert files_with(r"gc\.callbacks") == ["shardstream/runtime/collector.py"]
