"""Connect to a Ray cluster, or start a private one that listens on loopback only."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from shardstream.errors import UsageError, WorkerError
from shardstream.runtime import forks
from shardstream.workers.ray.internals import on_loopback

CONNECT_SECONDS = 10

_started = ExitStack()  # ends the connection that `connect` made
_users = 0


def import_ray() -> ModuleType:
    try:
        import ray
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise UsageError("this needs Ray. Install it with: pip install 'shardstream[ray]'") from error
    return ray


@contextmanager
def connect(address: str | None = None, *, num_cpus: int | None = None) -> Iterator[Any]:
    """Yield the `ray` module, connected.

    A connection that the caller made is used and left open. Otherwise this joins `address` or RAY_ADDRESS (which
    `ray job submit` sets), or else starts Ray on this machine with `num_cpus`. The last user to leave disconnects.
    """
    global _users
    ray = import_ray()
    forks.freeze_children_while(ray.is_initialized)  # our dead handles may linger for as long as the connection
    if not ray.is_initialized():
        _start(ray, address or os.environ.get("RAY_ADDRESS") or "local", num_cpus)
    _users += 1
    try:
        yield ray
    finally:
        _users -= 1
        if not _users:
            _started.close()


def _start(ray: ModuleType, address: str, num_cpus: int | None) -> None:
    with ExitStack() as stack:
        options: dict[str, Any] = {}
        if address == "local":
            stack.enter_context(on_loopback())
            options = {"num_cpus": num_cpus, "include_dashboard": False}
        elif address != "auto":
            check_reachable(address)
            if address.startswith(("127.0.0.1:", "localhost:", "[::1]:")):  # the head may listen nowhere else
                stack.enter_context(on_loopback())
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
        except BaseException as error:
            ray.shutdown()
            if isinstance(error, OSError | ValueError | RuntimeError):
                raise WorkerError(f"cannot connect to Ray at {address}: {error}") from error
            raise
        stack.callback(_end, ray, current_session())
        _started.push(stack.pop_all())


def _end(ray: ModuleType, session: str | None) -> None:
    if current_session() == session:  # or else the user has ended it, and may have connected again
        ray.shutdown()


def current_session() -> str | None:
    """A name for this process's connection to Ray, which no later connection shares."""
    ray = import_ray()
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return f"{context.get_node_id()} {context.get_job_id()}"


def check_reachable(address: str) -> None:
    """Ray itself tries a wrong address for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or address.startswith("http"):
        raise UsageError(
            f"{address!r} is not a Ray address. Write HOST:PORT (often port 6379), ray://HOST:PORT or auto."
        )
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise WorkerError(
            f"nothing answers at {address} ({error}). Check the address, and that `ray start --head` runs there."
        ) from error
