"""Read-only http and https."""

from __future__ import annotations

import base64
from typing import Any
from urllib.parse import quote, unquote

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from shardstream.storage.clients import NO_CACHES
from shardstream.storage.faults import ErrorReply
from shardstream.storage.locations import Location
from shardstream.storage.policy import RequestProgress
from shardstream.storage.ranges import Reply, range_header, size_and_stamp

NO_TIMEOUT = aiohttp.ClientTimeout()  # the policy keeps the deadlines


def session_settings(given: dict[str, Any] | None) -> dict[str, Any]:
    """Call on the loop. The policy bounds the requests, so none waits for a connection while its deadline runs."""
    settings = {"read_bufsize": 2**20, **(given or {})}
    return settings if "connector" in settings else {**settings, "connector": aiohttp.TCPConnector(limit=0)}


def reply_of(response: aiohttp.ClientResponse) -> Reply:
    async def read() -> bytes:
        # Unlike readany, this hands over each piece as it came from the socket, without joining them first.
        while True:
            piece, more = await response.content.readchunk()
            if piece or not more or response.content.at_eof():
                return piece

    return Reply(response.status, response.headers, read, response.release)


class WebClient:
    def __init__(self, where: Location, options: dict[str, Any]) -> None:
        self._filesystem = HTTPFileSystem(**{**options, **NO_CACHES, "asynchronous": True})
        self._request = {**self._filesystem.kwargs, "timeout": NO_TIMEOUT, "auto_decompress": False}
        self._headers = {**self._request.pop("headers", {}), "Accept-Encoding": "identity"}

    async def open(self) -> None:
        self._filesystem.client_kwargs = session_settings(self._filesystem.client_kwargs)
        self._session = await self._filesystem.set_session()

    async def close(self) -> None:
        await self._session.close()

    def disown(self) -> None:
        pass

    async def get(self, where: Location, start: int, end: int | None) -> Reply:
        return await self._get(where, {"Range": range_header(start, end)})

    async def _get(self, where: Location, headers: dict[str, str]) -> Reply:
        headers |= self._headers
        if where.login:
            login = unquote(where.login if ":" in where.login else where.login + ":")
            headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        # A signature covers the query as it was written, so it is sent as it was written.
        query = "?" + quote(where.query, safe="%/:=&?~+!$,;'@()*[]") if where.query else ""
        response = await self._session.get(URL(where.url + query, encoded=True), headers=headers, **self._request)
        if response.status not in (200, 203, 206):
            response.release()
            raise ErrorReply(response.status, "", response.reason or "")
        if response.history and response.url.path == f"/{where.path}/":  # redirected to a folder's index page
            response.release()
            raise ErrorReply(404)
        return reply_of(response)

    async def stat(self, where: Location, progress: RequestProgress) -> tuple[int, str]:
        """By GET, as a signed URL is not valid for HEAD."""
        try:
            reply = await self.get(where, 0, 1)
        except ErrorReply as error:
            if error.status != 416:
                raise
            reply = await self._get(where, {})
        if reply.status == 206 and reply.headers.get("content-range", "").endswith("*"):
            reply.close()
            reply = await self._get(where, {})
        return await size_and_stamp(reply, progress)
