"""Timeouts, retries with backoff, and hedging (sending a slow read a second time) for every remote request."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Coroutine, Mapping
from time import monotonic
from typing import Any, TypeVar

from shardstream.errors import ShardstreamError
from shardstream.storage import faults
from shardstream.storage.backend import RequestTracker
from shardstream.storage.locations import Location, redact
from shardstream.storage.settings import RequestSettings

T = TypeVar("T")

STEP_BYTES = 2**18  # a reply that brings this much more is alive, and its deadline starts again
_UPLOAD_STEP_BYTES = 2**21  # sending shows no progress, so it gets one more timeout for each of these
_LONGEST_PAUSE = 10.0
_UNREACHABLE_ATTEMPTS = 3  # for a server that has never answered this store
_STRAGGLER_RATIO = 4  # to the usual time for a step
_FREE_HEDGES, _HEDGE_SHARE = 8, 0.1  # a store that is slow for everyone must not get twice the load

_jitter = random.SystemRandom()  # differs between forked workers, and leaves the user's seeded generator alone


class RequestProgress:
    """The bytes that one try has received, and when it last made progress."""

    __slots__ = ("_mark", "received", "since")

    def __init__(self) -> None:
        self.since = monotonic()
        self.received = self._mark = 0

    def advance(self, size: int) -> None:
        self.received += size
        if self.received - self._mark >= STEP_BYTES:
            self.since, self._mark = monotonic(), self.received


Request = Callable[[RequestProgress], Coroutine[Any, Any, T]]


class RequestPolicy:
    """Runs one store's requests within its `RequestSettings`. It belongs to one event loop."""

    def __init__(self, settings: RequestSettings, options: Mapping[str, Any], tracker: RequestTracker) -> None:
        self._settings = settings
        self._options = options
        self._tracker = tracker
        self._slots = asyncio.Semaphore(settings.max_requests)
        self._usual_seconds = 0.0
        self._answered = False
        self._hedges_left = float(_FREE_HEDGES)

    async def run(self, request: Request[T], where: Location, action: str, *, sending: int = 0) -> T:
        """The result of the first try that works. Failure is a ShardstreamError with no cause that could leak."""
        settings = self._settings
        timeout = settings.request_timeout * (1 + sending / _UPLOAD_STEP_BYTES)
        attempts = 0
        async with self._slots:
            give_up = monotonic() + settings.retry_deadline
            while True:
                attempts += 1
                try:
                    return await self._race(request, timeout, action == "read" and settings.hedge_after > 0)
                except ShardstreamError:
                    raise
                except Exception as error:
                    pause = min(settings.retry_backoff * 2 ** min(attempts - 1, 30), _LONGEST_PAUSE)
                    pause *= _jitter.uniform(0.5, 1)
                    if not self._may_retry(error, attempts) or monotonic() + pause > give_up:
                        failure = faults.explain(error, self.describe(error), where, action, attempts)
                        break
                self._tracker.count(retries=1)
                await asyncio.sleep(pause)
        raise failure  # out here, so that the library's error, which may quote a signed URL, is not its context

    def describe(self, error: BaseException) -> str:
        text = (
            str(error) if isinstance(error, faults.ErrorReply | faults.BadReply) else f"{type(error).__name__}: {error}"
        )
        text = " ".join(redact(text, self._options).split())
        return "".join(char if char.isprintable() else "?" for char in text[:300]).rstrip(".: ")

    def _may_retry(self, error: Exception, attempts: int) -> bool:
        if not self._answered and faults.is_unreachable(error) and attempts >= _UNREACHABLE_ATTEMPTS:
            return False
        return attempts < self._settings.max_attempts and faults.is_transient(error)

    async def _race(self, request: Request[T], timeout: float, may_hedge: bool) -> T:
        """One try, which fails if it stalls. With `may_hedge`, a slow one is sent again and the first reply wins."""
        tries: dict[asyncio.Task[T], RequestProgress] = {}

        def send() -> None:
            progress = RequestProgress()
            tries[asyncio.create_task(request(progress))] = progress

        send()
        running = set(tries)
        self._hedges_left = min(self._hedges_left + _HEDGE_SHARE, _FREE_HEDGES + self._settings.max_requests)
        try:
            while True:
                patience = max(self._settings.hedge_after, _STRAGGLER_RATIO * self._usual_seconds)
                quiet = monotonic() - max(tries[task].since for task in running)
                if quiet >= timeout:
                    raise faults.BadReply(f"the reply stalled for {timeout:.3g} s")
                if may_hedge and quiet >= patience:
                    may_hedge = False
                    if self._hedges_left >= 1:
                        self._hedges_left -= 1
                        self._tracker.count(retries=1)
                        send()
                        running = set(tries)
                    continue
                wait = (min(patience, timeout) if may_hedge else timeout) - quiet
                done, running = await asyncio.wait(running, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    if task.exception() is None:
                        self._answered = True
                        self._usual_seconds += (monotonic() - tries[task].since - self._usual_seconds) / 16
                        return task.result()
                if done:  # a straggler that has lost its second request is not worth waiting for
                    return done.pop().result()
        finally:
            for task in tries:
                task.cancel()
            self._tracker.count(requests=len(tries), received=sum(progress.received for progress in tries.values()))
