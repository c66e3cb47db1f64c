"""One try of each remote operation, for each kind of store. Deadlines, retries and wording are not their business.

The fsspec filesystems supply credentials, endpoints and sessions. Their file methods are not used for http, GCS and
S3: those hide the status and headers that a reply is checked by, retry on their own, and send extra requests.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any, Protocol

from shardstream.errors import UsageError
from shardstream.storage.background import in_thread
from shardstream.storage.listing import KeyRange, Page
from shardstream.storage.locations import Location
from shardstream.storage.policy import RequestProgress
from shardstream.storage.ranges import Reply

FRESH = {"skip_instance_cache": True, "use_listings_cache": False}

_MODULES = {"http": "web", "https": "web", "gs": "gcs", "s3": "s3"}


class Parts(Protocol):
    """An upload in several requests. Each method can be repeated after a failure."""

    async def send(self, number: int, offset: int, data: bytes) -> None: ...

    async def finish(self, number: int, offset: int, data: bytes) -> None:
        """Send the last part, which is not empty, and publish the object."""

    async def abort(self) -> None: ...


class Client(Protocol):
    """Error replies are raised as `Refusal`."""

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked child: see to it that no finaliser touches the parent's connections."""

    async def stat(self, where: Location, progress: RequestProgress) -> tuple[int, str]:
        """The object's size and stamp."""

    async def get(self, where: Location, start: int, end: int | None) -> Reply: ...

    async def page(self, where: Location, prefix: str, shallow: bool, span: KeyRange, token: str | None) -> Page:
        """Keys of `where`'s bucket that start with `prefix`. With `shallow`, sub-folders may be left closed."""

    async def put(self, where: Location, data: bytes, only_new: bool) -> None:
        """With `only_new`, an object that exists is a Refusal with status 412."""

    async def begin(self, where: Location) -> Parts: ...

    async def delete(self, where: Location) -> None: ...


async def connect(where: Location, options: Mapping[str, Any]) -> Client:
    def make() -> Client:  # importing a client and finding credentials both block
        try:
            module = importlib.import_module(f"{__name__}.{_MODULES.get(where.scheme, 'other')}")
        except ModuleNotFoundError as error:
            extra = "shardstream[s3]" if where.scheme == "s3" else error.name
            raise UsageError(f"{where.scheme}:// needs {error.name}. Install it: pip install '{extra}'") from None
        return module.make_client(where, dict(options))

    client = await in_thread(make)
    await client.open()
    return client
