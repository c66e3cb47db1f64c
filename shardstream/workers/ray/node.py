"""Lend this machine to a Ray cluster.

`ray start` cannot keep a joining node on loopback: it refuses 127.0.0.1, and with any other address Ray listens on
every interface. So this starts the node as `ray start` and Ray's own test clusters do, through its Node class.
"""

from __future__ import annotations

import ipaddress
import logging
import os
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

from shardstream.errors import UsageError, WorkerError
from shardstream.workers.ray.cluster import check_reachable, import_ray, on_loopback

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
    from ray._common.network_utils import is_localhost

    with ExitStack() as stack:
        if is_localhost(node_ip or urlsplit(f"//{address}").hostname):
            stack.enter_context(on_loopback())
        node = _start_node(address, num_cpus, node_ip)
        stack.callback(node.kill_all_processes, check_alive=False, allow_graceful=True, wait=True)
        on_joined(node.node_ip_address)
        while not any(kind == "raylet" for kind, _ in node.dead_processes()):
            time.sleep(_WATCH_SECONDS)
        raise WorkerError(
            f"this machine has left the cluster at {address}: the head is gone, or Ray failed here. "
            f"Its log is {os.path.join(node.get_logs_dir_path(), 'raylet.out')}."
        )


def _start_node(address: str, num_cpus: int | None, node_ip: str | None) -> Any:
    from ray._common.network_utils import is_localhost
    from ray._private import services
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.authentication.authentication_utils import is_token_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    logging.getLogger("ray").setLevel(logging.ERROR)
    try:
        ensure_token_if_auth_enabled(create_token_if_missing=False)
        head = services.canonicalize_bootstrap_address(address)
        own = node_ip or services.get_node_ip_address(head)
        if not is_localhost(own) and not is_token_auth_enabled():
            warnings.warn(
                "Ray's token authentication is off, so whoever can reach this machine can run code on it. Set "
                "RAY_AUTH_MODE=token on every machine of the cluster.",
                stacklevel=3,
            )
        ports: dict[str, Any] = {"node_manager_port": 0, "dashboard_agent_listen_port": None}  # any that are free
        settings = RayParams(gcs_address=head, node_ip_address=own, num_cpus=num_cpus, **ports)
        # The reaper ends the node's processes even if this one is killed.
        return Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=True)
    except Exception as error:
        raise WorkerError(f"cannot join the Ray cluster at {address}: {error}") from error
