"""Every use of Ray's private modules. pyproject.toml bounds Ray to the releases that have them.

`ray start` cannot keep a joining node on loopback: it refuses 127.0.0.1, and with any other address Ray listens on
every interface. So a node is started as `ray start` and Ray's own test clusters do it, through the Node class.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from shardstream.errors import WorkerError

_LOOPBACK_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray swaps 127.0.0.1 for a public address unless its multi-node mode is off, which it reads when imported."""
    with ExitStack() as stack:
        with suppress(ImportError, AttributeError):  # Ray's own processes still obey the variable
            from ray._private import ray_constants

            stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
            ray_constants.ENABLE_RAY_CLUSTER = False
        if (before := os.environ.get(_LOOPBACK_SWITCH)) is not None:
            stack.callback(os.environ.__setitem__, _LOOPBACK_SWITCH, before)
        stack.callback(os.environ.pop, _LOOPBACK_SWITCH)
        os.environ[_LOOPBACK_SWITCH] = "0"
        yield


class JoinedNode:
    """This machine as a node of the cluster at `address`, until `stack` closes."""

    def __init__(self, stack: ExitStack, address: str, num_cpus: int | None, node_ip: str | None) -> None:
        try:
            self._node = _start_node(stack, address, num_cpus, node_ip)
        except ImportError as error:
            raise WorkerError(
                f"this release of Ray lacks what `shardstream worker` uses ({error}). Join the machine with: "
                f"ray start --address {address}"
            ) from error
        except Exception as error:
            raise WorkerError(f"cannot join the Ray cluster at {address}: {error}") from error
        stack.callback(self._node.kill_all_processes, check_alive=False, allow_graceful=True, wait=True)
        self.ip: str = self._node.node_ip_address
        self.log = os.path.join(self._node.get_logs_dir_path(), "raylet.out")

    def is_alive(self) -> bool:
        return not any(kind == "raylet" for kind, _ in self._node.dead_processes())


def _start_node(stack: ExitStack, address: str, num_cpus: int | None, node_ip: str | None) -> Any:
    from ray._common.network_utils import is_localhost
    from ray._private import services
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.authentication.authentication_utils import is_token_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    if is_localhost(node_ip or urlsplit(f"//{address}").hostname):
        stack.enter_context(on_loopback())
    ensure_token_if_auth_enabled(create_token_if_missing=False)
    head = services.canonicalize_bootstrap_address(address)
    own = node_ip or services.get_node_ip_address(head)
    if not is_localhost(own) and not is_token_auth_enabled():
        warnings.warn(
            "Ray's token authentication is off, so whoever can reach this machine can run code on it. Set "
            "RAY_AUTH_MODE=token on every machine of the cluster.",
            stacklevel=4,
        )
    ports: dict[str, Any] = {"node_manager_port": 0, "dashboard_agent_listen_port": None}  # any that are free
    settings = RayParams(gcs_address=head, node_ip_address=own, num_cpus=num_cpus, **ports)
    # The reaper ends the node's processes even if this one is killed.
    return Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=True)
