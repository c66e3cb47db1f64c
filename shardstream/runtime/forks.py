"""Fork guards: what must happen around a fork, for as long as there is something to protect.

Python cannot remove a fork hook. So one set is registered when it is first needed, and does nothing once the objects
that asked for it are gone.
"""

from __future__ import annotations

import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_before: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()
_in_child: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()
_conditions: set[Callable[[], bool]] = set()  # while one holds, children are frozen
_forking = threading.RLock()
_here = threading.local()  # `own`: this thread is starting our workers; `enabled`: set for a fork that freezes


def on_fork(owner: T, *, in_child: Callable[[T], object], before: Callable[[T], object] | None = None) -> None:
    """Call these with `owner` at each fork, for as long as it lives."""
    _register()
    _in_child[owner] = in_child
    if before is not None:
        _before[owner] = before


def freeze_children_while(condition: Callable[[], bool]) -> None:
    """Whenever `condition` holds, a forked child never collects the objects that it inherits.

    Their finalisers would write to the parent's connections. One dead Ray handle is enough to hang the parent's Ray.
    """
    _register()
    _conditions.add(condition)


@contextmanager
def starting_workers() -> Iterator[None]:
    """The same for the children that this thread forks inside the block, which are our own."""
    _register()
    _here.own = True
    try:
        yield
    finally:
        _here.own = False


@cache
def _register() -> None:
    os.register_at_fork(before=_before_fork, after_in_parent=_resume, after_in_child=_after_fork)


def _before_fork() -> None:
    for owner, call in list(_before.items()):
        call(owner)
    freezing = getattr(_here, "own", False) or any(condition() for condition in list(_conditions))
    if freezing and not hasattr(_here, "enabled"):
        _forking.acquire()
        _here.enabled = gc.isenabled()
        gc.disable()


def _resume() -> None:
    if hasattr(_here, "enabled"):
        if vars(_here).pop("enabled"):
            gc.enable()
        _forking.release()


def _after_fork() -> None:
    global _forking
    if hasattr(_here, "enabled"):
        gc.freeze()
        _resume()
    _forking, _here.own = threading.RLock(), False
    for owner, call in list(_in_child.items()):
        call(owner)
