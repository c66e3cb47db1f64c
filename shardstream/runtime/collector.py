"""Tell whether the garbage collector is running in this thread. It runs finalisers anywhere, at any moment."""

from __future__ import annotations

import gc
import threading
from contextlib import suppress
from functools import partial
from typing import Any


class CollectorWatch:
    """Follows the collector from now until `close`. Whatever a finaliser may have to shut down keeps one open."""

    def __init__(self) -> None:
        self._phases: dict[str, object] = {}  # "start" and "stop", the latest last, each with its report
        self._seen_here = threading.local()  # the same, of the collections that ran in this thread
        # None of these is Python code, in which a Ctrl-C would be raised and then ignored.
        self._callbacks: list[Any] = [self._phases.pop, self._phases.__setitem__, partial(setattr, self._seen_here)]
        gc.callbacks.extend(self._callbacks)

    def is_running_here(self) -> bool:
        """If so, the code that it interrupted may hold any lock, and to wait for another thread risks a deadlock."""
        phases = self._phases.copy()
        return [*phases][-1:] == ["start"] and getattr(self._seen_here, "start", None) is phases["start"]

    def close(self) -> None:
        for callback in self._callbacks:
            with suppress(ValueError):
                gc.callbacks.remove(callback)
        self._phases.clear()
