"""S3 and its look-alikes, through the client that s3fs sets up."""

from __future__ import annotations

import io
import re
from functools import cache, partial
from typing import Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from s3fs import S3FileSystem  # isort: skip (first, so that it is the one named when the extra is missing)
from botocore.exceptions import ClientError

from shardstream.storage.clients import NO_CACHES, Client
from shardstream.storage.clients.s3_reads import SignedReads
from shardstream.storage.faults import BadReply, ErrorReply
from shardstream.storage.listing import KeyRange, Page, Row
from shardstream.storage.locations import Location
from shardstream.storage.policy import RequestProgress
from shardstream.storage.ranges import Reply, size_and_stamp

# The policy keeps the deadlines, bounds the requests and retries them.
_DEFAULTS = {"max_pool_connections": 1024, "connect_timeout": 3600, "read_timeout": 3600}
_NO_RETRIES = {"retries": {"total_max_attempts": 1, "mode": "standard"}}
_ESCAPED = re.compile(r"[%+&]")
_QUOTE = re.compile(r'&quot;|&#34;|"')


class S3Client(Client):
    def __init__(self, where: Location, options: dict[str, Any]) -> None:
        config = {**_DEFAULTS, **(options.get("config_kwargs") or {}), **_NO_RETRIES}
        fixed = {**NO_CACHES, "asynchronous": True, "cache_regions": False, "config_kwargs": config}
        self._filesystem = S3FileSystem(**{**options, **fixed})

    async def open(self) -> None:
        self._s3 = await self._filesystem.set_session()
        # The wildcard puts this ahead of a handler of botocore's that parses the page too.
        self._s3.meta.events.register_first("before-parse.*.ListObjectsV2", _keep_listing_unparsed)
        _cache_user_agent(self._s3)
        self._reads = SignedReads(self._s3, partial(self.call, "get_object"))

    async def close(self) -> None:
        await self._s3.close()

    async def call(self, name: str, where: Location, **arguments: Any) -> dict[str, Any]:
        """Call botocore's method `name`, adding the user's settings (encryption, requester pays) that it takes."""
        meta = self._s3.meta
        accepted = meta.service_model.operation_model(meta.method_to_api_mapping[name]).input_shape.members
        settings = {**self._filesystem.s3_additional_kwargs, **self._filesystem.req_kw}
        if settings.get("RequestPayer") is None:  # s3fs takes None for "off", and botocore refuses it
            settings.pop("RequestPayer", None)
        offered = {**settings, "Bucket": where.host, "Key": where.path, **arguments}
        try:
            return await getattr(self._s3, name)(**{key: value for key, value in offered.items() if key in accepted})
        except ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            code, message = (error.response.get("Error", {}).get(field) or "" for field in ("Code", "Message"))
            raise ErrorReply(status, "" if code.isdigit() else code, message) from None

    async def get(self, where: Location, start: int, end: int | None) -> Reply:
        return await self._reads.get(where, start, end)

    async def stat(self, where: Location, progress: RequestProgress) -> tuple[int, str]:
        """By GET, as the reply to HEAD cannot tell a missing bucket from a missing key, or say why it refuses."""
        try:
            reply = await self.get(where, 0, 1)
        except ErrorReply as error:
            if error.status != 416:
                raise
            found = await self.call("head_object", where)
            return found["ContentLength"], found.get("ETag", "").strip('"')
        return await size_and_stamp(reply, progress)

    async def page(self, where: Location, prefix: str, shallow: bool, keys: KeyRange, token: str | None) -> Page:
        query = {"Prefix": prefix, "Delimiter": "/" * shallow, "StartAfter": keys.after, "ContinuationToken": token}
        given = {name: value for name, value in query.items() if value}
        found = await self.call("list_objects_v2", where, EncodingType="url", **given)
        try:
            return _parse_listing(found["Unparsed"])
        except ValueError:
            raise BadReply("the reply is not a listing") from None

    async def put(self, where: Location, data: bytes, only_new: bool) -> None:
        await self.call("put_object", where, Body=io.BytesIO(data), **({"IfNoneMatch": "*"} if only_new else {}))

    async def begin(self, where: Location) -> _MultipartUpload:
        return _MultipartUpload(self, where, (await self.call("create_multipart_upload", where))["UploadId"])

    async def delete(self, where: Location) -> None:
        await self.call("delete_object", where)


class _MultipartUpload:
    def __init__(self, client: S3Client, where: Location, upload: str) -> None:
        self._client = client
        self._where = where
        self._call = partial(client.call, where=where, UploadId=upload)
        self._tags: dict[int, str] = {}
        self._completing = False

    async def send(self, number: int, offset: int, data: bytes) -> None:
        self._tags[number] = (await self._call("upload_part", PartNumber=number, Body=io.BytesIO(data)))["ETag"]

    async def finish(self, number: int, offset: int, data: bytes) -> None:
        if number not in self._tags:
            await self.send(number, offset, data)
        parts = [{"PartNumber": part, "ETag": tag} for part, tag in sorted(self._tags.items())]
        repeated, self._completing = self._completing, True
        try:
            found = await self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except ErrorReply as error:
            # An earlier try may have worked, and only its reply been lost.
            if not (repeated and error.code == "NoSuchUpload"):
                raise
            if (await self._client.stat(self._where, RequestProgress()))[0] != offset + len(data):
                raise
        else:
            if "ETag" not in found:  # this operation sends its status first, and can still fail
                raise BadReply("the reply does not confirm the upload")

    async def abort(self) -> None:
        await self._call("abort_multipart_upload")


def _cache_user_agent(s3: Any) -> None:
    """botocore builds this header twice a request. The builder is private; without it, only the saving is lost."""
    agent: Any = getattr(s3, "_user_agent_creator", None)
    if hasattr(agent, "to_string"):
        agent.to_string = cache(agent.to_string)


def _keep_listing_unparsed(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any) -> None:
    """botocore takes longer to parse a page than a store takes to send it, which would undo listing in parallel."""
    if response_dict["status_code"] == 200:
        customized_response_dict["Unparsed"] = response_dict["body"]
        response_dict["body"] = b"<ListBucketResult/>"


def _parse_listing(body: bytes) -> Page:
    """The fields are flat and never hold a "<", so a search finds them, several times faster than an XML parser."""
    text = body.decode()

    def values(tag: str, before: str = "") -> list[str]:
        return re.findall(f"{before}<{tag}>([^<]*)<", text)

    keys, sizes, tags = values("Key"), values("Size"), values("ETag")
    folders, tokens = values("Prefix", r"<CommonPrefixes>\s*"), values("NextContinuationToken")
    token = _unescape(tokens[0]) if tokens and tokens[0] else None
    whole = text.rstrip().endswith("</ListBucketResult>") and len(keys) == len(sizes) == text.count("<Contents>")
    if not whole or (values("IsTruncated") == ["true"] and not token):
        raise ValueError("it is incomplete")
    names = keys + folders
    if _ESCAPED.search("".join(names)):
        decode = unquote_plus if values("EncodingType") == ["url"] else str
        names = [decode(_unescape(name)) for name in names]
    stamps = _QUOTE.sub("", "<".join(tags)).split("<") if len(tags) == len(keys) else [""] * len(keys)
    rows: list[Row] = list(zip(names, map(int, sizes), stamps, strict=False))
    return Page(sorted(rows + [(name, 0, "") for name in names[len(keys) :]]) if folders else rows, token)


def _unescape(text: str) -> str:
    try:
        return ElementTree.fromstring(f"<a>{text}</a>").text or "" if "&" in text else text
    except ElementTree.ParseError as error:
        raise ValueError("it is not XML") from error
