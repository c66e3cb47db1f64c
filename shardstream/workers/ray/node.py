"""Lend this machine to a Ray cluster, which is what `shardstream worker` does."""

from __future__ import annotations

import ipaddress
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack

from shardstream.errors import UsageError, WorkerError
from shardstream.workers.ray.cluster import check_reachable, import_ray
from shardstream.workers.ray.internals import JoinedNode

_WATCH_SECONDS = 1.0


def lend_machine(
    address: str, on_joined: Callable[[str], object], *, num_cpus: int | None = None, node_ip: str | None = None
) -> None:
    """Be a node of the cluster until interrupted, then stop all that was started. `on_joined` gets the node's IP.

    Raises WorkerError if the cluster is lost.
    """
    if "://" in address or address in ("auto", "local"):
        raise UsageError(f"a machine joins by the HOST:PORT of the cluster's head (often port 6379), not {address!r}.")
    if node_ip is not None:
        try:
            ipaddress.ip_address(node_ip)
        except ValueError:
            raise UsageError(f"{node_ip!r} is not an IP address. Give the one that the head can reach.") from None
    import_ray()
    check_reachable(address)
    logging.getLogger("ray").setLevel(logging.ERROR)
    with ExitStack() as stack:
        node = JoinedNode(stack, address, num_cpus, node_ip)
        on_joined(node.ip)
        while node.is_alive():
            time.sleep(_WATCH_SECONDS)
        raise WorkerError(
            f"this machine has left the cluster at {address}: the head is gone, or Ray failed here. "
            f"Its log is {node.log}."
        )
