"""Guards against the garbage collector, which runs finalisers in any thread or forked child, at any moment."""

from __future__ import annotations

import gc
import os
import threading
from functools import cache

_was_enabled: list[bool] = []  # an entry for each fork under way
_collecting: int | None = None  # the thread that it is running in


@cache
def shield_forks() -> None:
    """From now on, a forked child never collects the objects that it inherits.

    Their finalisers would write to the parent's connections. One dead Ray handle is enough to hang the parent's Ray.
    """
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_freeze)


def _pause() -> None:
    _was_enabled.append(gc.isenabled())
    gc.disable()


def _resume() -> None:
    if _was_enabled and _was_enabled.pop():
        gc.enable()


def _freeze() -> None:
    global _collecting
    gc.freeze()
    _collecting = None
    while _was_enabled:
        _resume()


@cache
def watch() -> None:
    """Call this before `is_running_here`."""
    gc.callbacks.append(_note)


def _note(phase: str, _: object) -> None:
    global _collecting
    _collecting = threading.get_ident() if phase == "start" else None


def is_running_here() -> bool:
    """If so, the code that it interrupted may hold any lock, and to wait for another thread is to risk a deadlock."""
    return _collecting == threading.get_ident()
