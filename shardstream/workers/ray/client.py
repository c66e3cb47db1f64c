"""A loader's use of the actor pool: it ships the work, and keeps a bounded number of requests in flight."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Any

from ray.cloudpickle import CloudPickler

from shardstream.errors import ShardstreamError, UsageError
from shardstream.workers.messages import Message, WorkerFailure, pack
from shardstream.workers.ray.host import Work
from shardstream.workers.ray.pool import ActorPool
from shardstream.workers.ray.scheduler import RemoteSettings, Request, Scheduler
from shardstream.workers.shipping import ship


class PoolClient:
    """Workers that hold one dataset. They are let go by `close`, by the garbage collector, or at exit."""

    def __init__(self, work: Work, settings: RemoteSettings, ranks: int) -> None:
        try:
            shipment = ship(work, CloudPickler, {}, bare=True)
        except ShardstreamError:
            raise
        except Exception as error:
            raise UsageError(
                f"the dataset or one of its functions cannot be sent to the workers ({type(error).__name__}: {error}). "
                "Open files, locks and connections on first use, or leave them out in __getstate__."
            ) from error
        self._scheduler = Scheduler(shipment, settings, ranks)
        self._pool = ActorPool.join(self._scheduler)
        self.close = weakref.finalize(self, self._pool.leave, self._scheduler)
        try:
            self._pool.wait_connected()
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return self.close.alive and not self._pool.ended.done()

    def fetch(
        self, requests: Iterable[tuple[int, Any, int | None]], depth: int, finish: Callable[[Any], Any] | None = None
    ) -> Iterator[Any]:
        """The replies to (step, request, lane), in order, with `depth` ahead for each worker or lane.

        `requests` is only ever advanced by the caller's thread, beginning now. `finish` runs in the background.
        """
        pool, scheduler, source = self._pool, self._scheduler, iter(requests)
        ahead: deque[Future[Any]] = deque()

        def top_up() -> None:
            for step, request, lane in islice(
                source, max(0, depth * (scheduler.settings.lanes or scheduler.width) - len(ahead))
            ):
                pending = Request(step, pack(request, CloudPickler), lane, partial(_opened, finish))
                ahead.append(pending.future)
                pool.post(partial(scheduler.add, pending))

        def replies() -> Iterator[Any]:
            while ahead:
                reply = pool.result(ahead.popleft())
                if isinstance(reply, WorkerFailure):
                    reply.reraise()
                top_up()
                yield reply

        top_up()
        return replies()

    def end_pass(self) -> None:
        self._pool.post(self._scheduler.end_pass)


def _opened(finish: Callable[[Any], Any] | None, message: Message) -> Any:
    reply = message.open()
    return reply if finish is None or isinstance(reply, WorkerFailure) else finish(reply)
