"""A program written against a release keeps working: all that a release had is still there, unchanged."""

import copy
import json
from pathlib import Path

import pytest

from tests.structure.surface import surface

RELEASED = json.loads((Path(__file__).parents[1] / "golden" / "surface" / "surface-1.json").read_text())
NO_DEFAULT = "<class 'inspect._empty'>"


def breaks(released, now, path=""):
    """What is gone or changed, and each new parameter or flag that callers would have to give."""
    if not isinstance(released, dict) or not isinstance(now, dict):
        return [] if released == now else [f"{path} was {released} and is {now}"]
    found = [f"{path}/{name} is gone" for name in released if name not in now]
    found += [f"{path}/{name} is new and required" for name in now if name not in released and required(now[name])]
    return found + [line for n in released if n in now for line in breaks(released[n], now[n], f"{path}/{n}")]


def required(entry):
    return isinstance(entry, list) and entry[1] in (NO_DEFAULT, True) and not str(entry[0]).startswith("VAR_")


def test_the_released_surface_is_whole(tmp_path):
    assert breaks(RELEASED, surface(tmp_path)) == []


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        (lambda now: now["names"].pop("shardstream.Mix"), True),
        (lambda now: now["names"]["shardstream.build"]["seed"].__setitem__(1, "1"), True),
        (lambda now: now["names"]["shardstream.build"].update(new=["KEYWORD_ONLY", NO_DEFAULT]), True),
        (lambda now: now["names"]["shardstream.build"].update(new=["KEYWORD_ONLY", "None"]), False),
        (lambda now: now["flags"]["inspect"].pop("--no-even"), True),
        (lambda now: now["keys"]["inspect, dry run"]["dry_run"].pop("steps"), True),
        (lambda now: now["keys"]["verify"].update(new={}), False),
    ],
)
def test_a_loss_or_change_is_a_break_and_an_addition_is_not(change, broken):
    change(now := copy.deepcopy(RELEASED))
    assert bool(breaks(RELEASED, now)) == broken
