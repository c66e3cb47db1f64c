"""Let one machine of an array job list the source while the others wait for its plan.

This only saves work: the plan is create-only, so two planners do no harm. The holder keeps creating numbered files,
and a waiter that sees the number stand still creates the next one itself. No two clocks are compared.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardstream.building.plan import WORK, BuildId, plan_path
from shardstream.errors import BuildError, ShardstreamError
from shardstream.storage import Store

BEAT_SECONDS = 3.0
LEASE_SECONDS = 20.0
MAX_WAIT_SECONDS = 24 * 3600


@contextmanager
def planning_turn(store: Store, key: str, generation: int, on_wait: Callable[[], None]) -> Iterator[bool]:
    """Yield True when it is this machine's turn to plan, or False once another's plan is there."""
    folder = f"{WORK}/{BuildId(key, generation, '0' * 8)}/lease"
    beat = _wait(store, folder, plan_path(key, generation), on_wait)
    if beat is None:
        yield False
        return
    stop = threading.Event()

    def renew() -> None:
        number = beat
        while not stop.wait(BEAT_SECONDS):
            with suppress(ShardstreamError):
                store.create(f"{folder}/{number + 1}", b"")
                store.delete([f"{folder}/{number}"])
            number += 1

    thread = threading.Thread(target=renew, name="shardstream-lease", daemon=True)
    thread.start()
    try:
        yield store.stat(plan_path(key, generation)) is None
    finally:
        stop.set()
        thread.join(LEASE_SECONDS)
        with suppress(ShardstreamError):
            store.delete(f"{folder}/{number}" for number in _heartbeats(store, folder))


def _heartbeats(store: Store, folder: str) -> list[int]:
    names = (entry.path.rpartition("/")[2] for entry in store.list(folder))
    return [int(name) for name in names if name.isdecimal()]


def _wait(store: Store, folder: str, plan: str, on_wait: Callable[[], None]) -> int | None:
    """Wait to take the lease, and return the number of its first heartbeat file, or None if `plan` appears first."""
    started = changed = time.monotonic()
    seen = 0
    while store.stat(plan) is None:
        newest, now = max(_heartbeats(store, folder), default=0), time.monotonic()
        if newest != seen:
            seen, changed = newest, now
        if (not newest or now - changed > LEASE_SECONDS) and store.create(f"{folder}/{newest + 1}", b""):
            return newest + 1
        if now - started > MAX_WAIT_SECONDS:
            raise BuildError(f"{store.url}: another machine has been planning for a day. Stop it, and run again.")
        on_wait()
        time.sleep(min(BEAT_SECONDS, 0.05 + (now - started) / 4))
    return None
