"""How a dataset's copies in DataLoader workers learn where a pass starts.

A stock DataLoader tells its dataset nothing when a pass begins, and persistent workers keep the copy they were born
with. So a rank's trainer and its own workers share a few hundred bytes in a file that has no name and vanishes with
them. The trainer posts the next position there. The first worker to begin a pass records what it began with, and
the others follow it, so one pass never mixes epochs.
"""

from __future__ import annotations

import fcntl
import json
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from shardstream.order.settings import Position

_SIZE_LIMIT = 2**20
_PASSES_KEPT = 4
_boards: weakref.WeakSet[SharedEpochState] = weakref.WeakSet()


class Pass(NamedTuple):
    start: Position
    workers: int  # as the DataLoader was given: 0 for none
    stock: bool  # or else StreamLoader's
    current: bool  # whether the trainer has posted nothing new since


class SharedEpochState:
    """Every post has a new revision. A post's stages serve one pass: after that, its epoch starts from the top."""

    def __init__(self, position: Position = Position(), revision: int = 1) -> None:  # noqa: B008
        self._start(position, revision)

    def _start(self, position: Position, revision: int) -> None:
        fd = os.memfd_create("shardstream") if hasattr(os, "memfd_create") else _unnamed_file()
        self._attach(fd, os.getpid(), position, revision)
        os.pwrite(fd, json.dumps({"posted": [position.to_json(), revision], "used": 0, "passes": []}).encode(), 0)

    def _attach(self, fd: int, owner: int, position: Position, revision: int) -> None:
        self._fd, self._owner, self._position, self.revision = fd, owner, position, revision
        self._passes_begun = 0
        self._lock = threading.RLock()  # a signal handler may save a checkpoint
        weakref.finalize(self, os.close, fd).atexit = False
        _boards.add(self)

    def __reduce__(self) -> tuple[Callable[..., SharedEpochState], tuple[Any, ...]]:
        """A process that is being started shares the board. Any other copy gets one of its own."""
        if get_spawning_popen() is None:
            return type(self), (self.peek(), self.revision)
        self._claim()
        return _shared, (type(self), reduction.DupFd(self._fd), self._owner, self._position, self.revision)

    def peek(self) -> Position:
        """Where the next pass would start."""
        with self._open() as state:
            return self._unless_used(state, self._position, self.revision)

    def post(self, position: Position, *, same_pass: bool = False) -> None:
        """With `same_pass` the last pass stays current: a wrapper may still be handing out its batches."""
        self._claim()
        with self._open() as state:
            for begun in state["passes"]:
                if same_pass and begun["revision"] == self.revision:
                    begun["revision"] += 1
            self._position, self.revision = position, self.revision + 1
            state["posted"] = [position.to_json(), self.revision]

    def once(self, name: str) -> bool:
        """True the first time that any process of this rank asks."""
        with self._open() as state:
            first, state[name] = name not in state, True
        return first

    def record(self, start: Position, workers: int, revision: int) -> None:
        """Note a pass that StreamLoader has begun from that post."""
        self._claim()
        with self._open() as state:
            _add_pass(state, [None, workers, -1], start, revision)

    def begin(self) -> Position:
        """Start a stock loader's pass, or join the one that another of its workers has started."""
        self._claim()
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 0)
        key = [worker.seed - worker.id if worker else None, workers, self._passes_begun]
        with self._open() as state:
            begun = next((p for p in state["passes"][::-1] if p["key"] == key and number not in p["joined"]), None)
            if begun is None:
                # A new worker holds the post from when iter() was called. Only a persistent one needs to look.
                position, revision = self._position, self.revision
                if worker and self._passes_begun:
                    position, revision = Position.from_json(state["posted"][0]), state["posted"][1]
                begun = _add_pass(state, key, self._unless_used(state, position, revision), revision)
            begun["joined"].append(number)
        self._passes_begun += worker is not None
        return Position.from_json(begun["start"])

    def last_pass(self) -> Pass | None:
        with self._open() as state:
            begun = state["passes"][-1] if state["passes"] else None
        if begun is None:
            return None
        _, workers, count = begun["key"]
        return Pass(Position.from_json(begun["start"]), workers, count >= 0, begun["revision"] == self.revision)

    @staticmethod
    def _unless_used(state: dict[str, Any], position: Position, revision: int) -> Position:
        return position if state["used"] < revision else Position(position.epoch)

    def _claim(self) -> None:
        """A process that inherited the board and is no DataLoader worker is another rank: it must not share."""
        if self._owner != os.getpid() and get_worker_info() is None:
            self._start(self.peek(), self.revision)

    @contextmanager
    def _open(self) -> Iterator[dict[str, Any]]:
        with self._lock:
            fcntl.lockf(self._fd, fcntl.LOCK_EX)  # held for microseconds, and released by the kernel if a holder dies
            try:
                before = os.pread(self._fd, min(os.fstat(self._fd).st_size, _SIZE_LIMIT), 0)
                state = json.loads(before)
                yield state
                if (after := json.dumps(state).encode().ljust(len(before))) != before:
                    os.pwrite(self._fd, after, 0)
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)


class AdvancingBoard(SharedEpochState):
    """Once a post has served its pass, each further pass reads the next epoch."""

    @staticmethod
    def _unless_used(state: dict[str, Any], position: Position, revision: int) -> Position:
        if state["used"] < revision:
            return position
        return Position(Position.from_json(state["passes"][-1]["start"]).epoch + 1)


def _add_pass(state: dict[str, Any], key: list[Any], start: Position, revision: int) -> dict[str, Any]:
    begun = {"key": key, "joined": [], "start": start.to_json(), "revision": revision}
    state["passes"] = [*state["passes"][1 - _PASSES_KEPT :], begun]
    state["used"] = max(state["used"], revision)
    return begun


def _unnamed_file() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _shared(kind: type[SharedEpochState], fd: Any, owner: int, position: Position, revision: int) -> SharedEpochState:
    board = kind.__new__(kind)
    board._attach(fd.detach(), owner, position, revision)
    return board


def _before_fork() -> None:
    for board in list(_boards):
        board._claim()


def _after_fork() -> None:
    for board in list(_boards):
        board._lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
