"""Google Cloud Storage's JSON API, with the credentials, endpoint and session of gcsfs."""

from __future__ import annotations

import base64
import io
import json
import os
import re
from time import monotonic
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import crc32c
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError
from yarl import URL

from shardstream.storage.background import in_thread
from shardstream.storage.clients import NO_CACHES, Client
from shardstream.storage.clients.web import NO_TIMEOUT, reply_of, session_settings
from shardstream.storage.faults import BadReply, ErrorReply
from shardstream.storage.listing import KeyRange, Page
from shardstream.storage.locations import Location
from shardstream.storage.policy import RequestProgress
from shardstream.storage.ranges import Reply, range_header

_TOKEN_SECONDS = 60  # gcsfs renews a token five minutes before it expires
_BINARY = {"Content-Type": "application/octet-stream"}


class GcsClient(Client):
    def __init__(self, where: Location, options: dict[str, Any]) -> None:
        self._filesystem = GCSFileSystem(**{**options, **NO_CACHES, "asynchronous": True})
        self._endpoint = self._filesystem.base.removesuffix("/storage/v1/").rstrip("/")
        payer = self._filesystem.requester_pays
        self._billing = {"userProject": payer if isinstance(payer, str) else self._filesystem.project} if payer else {}
        self._authorization: dict[str, str] = {}
        self._authorized_until = 0.0

    async def open(self) -> None:
        settings = self._filesystem.session_kwargs = session_settings(self._filesystem.session_kwargs)
        # gcsfs has no public way to open its session. Without the private one, we open a plain session of our own.
        set_session = getattr(self._filesystem, "_set_session", None)
        self._session = await set_session() if set_session else aiohttp.ClientSession(**settings)

    async def close(self) -> None:
        await self._session.close()

    def disown(self) -> None:
        self._inherited = self._session.connector
        self._session.detach()  # gcsfs closes its session at exit

    async def _authorize(self) -> dict[str, str]:
        if monotonic() >= self._authorized_until:
            headers: dict[str, str] = {}
            try:
                await in_thread(lambda: self._filesystem.credentials.apply(headers))
            except HttpError as error:
                transient = getattr(error.__cause__, "retryable", False)
                raise ErrorReply(503 if transient else 401, "", "the credentials could not be renewed") from None
            self._authorization, self._authorized_until = headers, monotonic() + _TOKEN_SECONDS
        return self._authorization

    def _url(self, api: str, where: Location, key: str, **query: Any) -> str:
        path = f"{self._endpoint}{api}/storage/v1/b/{quote(where.host, safe='')}/o"
        given = {name: value for name, value in {**query, **self._billing}.items() if value not in (None, "")}
        return f"{path}{'/' * bool(key)}{quote(key, safe='')}?{urlencode(given, quote_via=quote)}"

    async def send(self, method: str, url: str, headers: dict[str, str], **more: Any) -> aiohttp.ClientResponse:
        headers = {**headers, **await self._authorize()}
        response = await self._session.request(
            method, URL(url, encoded=True), headers=headers, timeout=NO_TIMEOUT, allow_redirects=method == "GET", **more
        )
        if response.status < 400:
            return response
        async with response:
            raise _error_reply(response.status, await response.content.read(2**14))

    async def _json(self, url: str) -> dict[str, Any]:
        async with await self.send("GET", url, {}) as response:
            try:
                return json.loads(await response.read())
            except ValueError:
                raise BadReply("the reply is not JSON") from None

    async def stat(self, where: Location, progress: RequestProgress) -> tuple[int, str]:
        found = await self._json(self._url("", where, where.path, fields="size,generation"))
        return int(found["size"]), str(found.get("generation", ""))

    async def get(self, where: Location, start: int, end: int | None) -> Reply:
        # Accepting gzip gets the stored bytes of an object with that Content-Encoding, whose size the listing gave.
        headers = {"Range": range_header(start, end), "Accept-Encoding": "gzip"}
        url = self._url("/download", where, where.path, alt="media")
        return reply_of(await self.send("GET", url, headers, auto_decompress=False))

    async def page(self, where: Location, prefix: str, shallow: bool, keys: KeyRange, token: str | None) -> Page:
        query = {"prefix": prefix, "delimiter": "/" * shallow, "pageToken": token, "maxResults": 1000}
        query |= {"startOffset": keys.after, "endOffset": keys.until and keys.until + "!"}  # the end is exclusive
        fields = "items(name,size,generation),prefixes,nextPageToken"
        try:
            found = await self._json(self._url("", where, "", fields=fields, **query))
        except ErrorReply as error:
            raise ErrorReply(404, "NoSuchBucket") if error.status == 404 else error from None
        rows = [(item["name"], int(item["size"]), str(item.get("generation", ""))) for item in found.get("items", ())]
        if folders := [(name, 0, "") for name in found.get("prefixes", ())]:
            rows = sorted(rows + folders)
        return Page(rows, found.get("nextPageToken"))

    async def _start(self, where: Location, headers: dict[str, str], data: bytes, **query: Any) -> str:
        url = self._url("/upload", where, "", name=where.path, **query)
        try:
            async with await self.send("POST", url, headers, data=io.BytesIO(data)) as response:
                await response.read()
                if response.status not in (200, 201):
                    raise ErrorReply(response.status)
                return response.headers.get("Location", "")
        except ErrorReply as error:
            raise ErrorReply(404, "NoSuchBucket") if error.status == 404 else error from None

    async def put(self, where: Location, data: bytes, only_new: bool) -> None:
        boundary = os.urandom(16).hex()
        facts = json.dumps({"name": where.path, "crc32c": _crc_text(crc32c.crc32c(data))})
        head = f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{facts}\r\n"
        head += f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        body = b"".join([head.encode(), data, f"\r\n--{boundary}--".encode()])
        headers = {"Content-Type": f'multipart/related; boundary="{boundary}"'}
        await self._start(where, headers, body, uploadType="multipart", ifGenerationMatch=0 if only_new else None)

    async def begin(self, where: Location) -> _ResumableUpload:
        body = json.dumps({"name": where.path}).encode()
        session = await self._start(where, {"Content-Type": "application/json"}, body, uploadType="resumable")
        if not session:
            raise BadReply("the reply names no upload session")
        return _ResumableUpload(self, session)

    async def delete(self, where: Location) -> None:
        async with await self.send("DELETE", self._url("", where, where.path), {}) as response:
            await response.read()


class _ResumableUpload:
    """A resumable upload. A part that failed is sent again whole: the server ignores bytes that it already has."""

    def __init__(self, client: GcsClient, session: str) -> None:
        self._client = client
        self._session = session
        self._crc = 0

    async def send(self, number: int, offset: int, data: bytes) -> None:
        status, stored = await self._put(offset, data, "*", {})
        if status != 308 or stored != f"bytes=0-{offset + len(data) - 1}":
            raise BadReply("the server stored only some of a part")
        self._crc = crc32c.crc32c(data, self._crc)

    async def finish(self, number: int, offset: int, data: bytes) -> None:
        headers = {"X-Goog-Hash": "crc32c=" + _crc_text(crc32c.crc32c(data, self._crc))}
        status, _ = await self._put(offset, data, str(offset + len(data)), headers)
        if status not in (200, 201):
            raise BadReply("the server stored only some of the last part")

    async def _put(self, offset: int, data: bytes, total: str, headers: dict[str, str]) -> tuple[int, str]:
        headers = {**headers, **_BINARY, "Content-Range": f"bytes {offset}-{offset + len(data) - 1}/{total}"}
        async with await self._client.send("PUT", self._session, headers, data=io.BytesIO(data)) as response:
            await response.read()
            return response.status, response.headers.get("Range", "")

    async def abort(self) -> None:
        try:
            (await self._client.send("DELETE", self._session, {})).release()
        except ErrorReply as error:
            if error.status != 499:  # which is how success is spelt here
                raise


def _crc_text(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def _error_reply(status: int, body: bytes) -> ErrorReply:
    try:
        message = str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        message = body.decode(errors="replace")
    if status == 404 and message.startswith("The specified bucket does not exist"):
        return ErrorReply(status, "NoSuchBucket")
    garbled = status == 400 and re.search(r"doesn't match calculated", message)
    return ErrorReply(status, "BadDigest" if garbled else "", message)
