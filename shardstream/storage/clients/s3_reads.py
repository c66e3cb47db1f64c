"""Range reads from S3 that reuse one signed request for each object.

botocore takes longer to build and sign a request than everything else takes to fetch half a megabyte. A signature
holds for minutes, and need not cover the Range header, as a presigned URL's never does. So Range is added after
signing, and a request that has worked is sent again for the object's other ranges.
"""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any

import aiohttp
from aiobotocore.httpsession import AIOHTTPSession

from shardstream.storage.clients.web import reply_of
from shardstream.storage.faults import ErrorReply
from shardstream.storage.locations import Location
from shardstream.storage.ranges import Reply, range_header

REUSE_SECONDS = 60.0  # S3 allows 15 minutes, less the error of this machine's clock
_KEPT = 1024


@dataclass
class _SignedGet:
    range: str
    began: float
    request: Any = None  # as botocore last sent it, after any redirect to the bucket's region


_running: ContextVar[_SignedGet] = ContextVar("get")


class SignedReads:
    """Reads ranges, and keeps the signed requests. `get_object` calls botocore's client `s3`, with no Range."""

    def __init__(self, s3: Any, get_object: Callable[[Location], Awaitable[dict[str, Any]]]) -> None:
        self._get_object = get_object
        # botocore has no public way to send a signed request again. Without this, each read is signed afresh.
        session = getattr(getattr(s3, "_endpoint", None), "http_session", None)
        self._session: Any = session if isinstance(session, AIOHTTPSession) else None
        self._signed: dict[tuple[str, str], _SignedGet] = {}  # oldest first
        s3.meta.events.register_first("before-send.s3.GetObject", _add_range)

    async def get(self, where: Location, start: int, end: int | None) -> Reply:
        key, wanted = (where.host, where.path), _SignedGet(range_header(start, end), monotonic())
        earlier = self._signed.get(key)
        if earlier and wanted.began - earlier.began < REUSE_SECONDS:
            response = await self._again(earlier.request, wanted.range)
            if response.status in (200, 206):
                return reply_of(response)
            response.release()
            self._signed.pop(key, None)
            if response.status == 429 or response.status >= 500:  # the policy will pause first
                raise ErrorReply(response.status, "", response.reason or "")
        _running.set(wanted)
        found = await self._get_object(where)
        head, body = found["ResponseMetadata"], found["Body"]
        if end is not None and self._session is not None:
            self._signed.pop(key, None)
            self._signed[key] = wanted
            if len(self._signed) > _KEPT:
                del self._signed[next(iter(self._signed))]
        return Reply(head["HTTPStatusCode"], head["HTTPHeaders"], lambda: body.read(2**20), body.close)

    async def _again(self, signed: Any, range: str) -> aiohttp.ClientResponse:
        request = copy.copy(signed)
        request.headers = {**signed.headers, "Range": range}
        return (await self._session.send(request)).raw


def _add_range(request: Any, **_: Any) -> None:
    get = _running.get()
    request.headers["Range"], get.request = get.range, request
