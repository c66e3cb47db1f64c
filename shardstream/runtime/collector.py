"""Guards against the garbage collector, which runs finalisers in any thread or forked child, at any moment."""

from __future__ import annotations

import gc
import os
import threading
from functools import cache, partial

_forking = threading.RLock()
_was_enabled: list[bool] = []  # for the fork under way

_phases: dict[str, object] = {}  # "start" and "stop", the latest last, each with the report that came with it
_seen_here = threading.local()  # the same, of the collections that ran in this thread

# None of these is Python code, in which a Ctrl-C would be raised and then ignored.
gc.callbacks.extend([_phases.pop, _phases.__setitem__, partial(setattr, _seen_here)])


def is_running_here() -> bool:
    """If so, the code that it interrupted may hold any lock, and to wait for another thread is to risk a deadlock."""
    phases = _phases.copy()
    return [*phases][-1:] == ["start"] and getattr(_seen_here, "start", None) is phases["start"]


@cache
def shield_forks() -> None:
    """From now on, a forked child never collects the objects that it inherits.

    Their finalisers would write to the parent's connections. One dead Ray handle is enough to hang the parent's Ray.
    """
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_freeze)


def _pause() -> None:
    _forking.acquire()
    _was_enabled.append(gc.isenabled())
    gc.disable()


def _resume() -> None:
    if _was_enabled.pop():
        gc.enable()
    _forking.release()


def _freeze() -> None:
    gc.freeze()
    _resume()
