"""Tell whether the garbage collector is running in this thread. It runs finalisers anywhere, at any moment."""

from __future__ import annotations

import gc
import os
import threading
from functools import partial
from typing import Any

_phases: dict[str, object] = {}  # "start" and "stop", the latest last, each with its report
_seen_here = threading.local()  # the same, of the collections that ran in this thread
# None of these is Python code, in which a Ctrl-C would be raised and then ignored.
_CALLBACKS: list[Any] = [_phases.pop, _phases.__setitem__, partial(setattr, _seen_here)]

_watchers: set[int] = set()
_locks: dict[int, threading.RLock] = {}  # by process id: one that was held at a fork is never released in the child


def watch(owner: object) -> None:
    """Follow the collector until `unwatch`. Whatever a finaliser may have to shut down does this while it is open."""
    with _locks.setdefault(os.getpid(), threading.RLock()):
        _watchers.add(id(owner))
        gc.callbacks.extend([callback for callback in _CALLBACKS if callback not in gc.callbacks])


def unwatch(owner: object) -> None:
    with _locks.setdefault(os.getpid(), threading.RLock()):
        _watchers.discard(id(owner))
        if not _watchers:
            for callback in filter(gc.callbacks.__contains__, _CALLBACKS):
                gc.callbacks.remove(callback)
            _phases.clear()


def is_running_here() -> bool:
    """If so, the code that it interrupted may hold any lock, and to wait for another thread risks a deadlock."""
    phases = _phases.copy()
    return [*phases][-1:] == ["start"] and getattr(_seen_here, "start", None) is phases["start"]
