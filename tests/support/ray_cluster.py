"""A real Ray cluster on loopback, whose nodes a test can add and kill. Import the `ray_cluster` fixture to use it."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

# A lost node is noticed in about two seconds instead of eighteen.
QUICK_FAILURE_DETECTION = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 5000,
    "health_check_failure_threshold": 3,
}


def loopback_environment(home: Path) -> dict[str, str]:
    """Keeps Ray from probing routes and cloud metadata, and from sending usage reports."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_GRAFANA_HOST": "DISABLED",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


class RayCluster:
    """A head node and the nodes in `nodes`. The test's process is not connected: pass `address` to what it tests."""

    def __init__(self, head_cpus: int = 1, *, dashboard_port: int | None = None):
        from ray.cluster_utils import Cluster

        self._cluster = Cluster()
        self.nodes = []
        dashboard = {"dashboard_host": "127.0.0.1", "dashboard_port": dashboard_port} if dashboard_port else {}
        self.head = self._start(
            head_cpus, include_dashboard=bool(dashboard), _system_config=dict(QUICK_FAILURE_DETECTION), **dashboard
        )
        self.address = self._cluster.address

    def _start(self, cpus, **options):
        options["dashboard_agent_listen_port"] = 0  # any free one: another test's cluster may hold the default
        return self._cluster.add_node(
            num_cpus=cpus, node_ip_address="127.0.0.1", object_store_memory=150 * 2**20, **options
        )

    def add_node(self, cpus: int = 1, **options):
        self.nodes.append(self._start(cpus, **options))
        return self.nodes[-1]

    def kill_node(self, node=None) -> None:
        """SIGKILL a node (the newest, by default) and its workers, as when a machine is pre-empted."""
        import psutil

        node = node or self.nodes[-1]
        self.nodes.remove(node)
        pids = [info.process.pid for infos in node.all_processes.values() for info in infos]
        for pid in list(pids):
            with suppress(psutil.NoSuchProcess):
                pids += [child.pid for child in psutil.Process(pid).children(recursive=True)]
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        import ray

        ray.shutdown()
        self._cluster.shutdown()


@contextmanager
def running_cluster(home: Path, **options):
    """Two nodes with a CPU each."""
    # Ray sends a submitted job to the newest cluster in its temporary folder, so each cluster has its own. That cannot
    # lie in `home`, as the paths of its sockets would be too long.
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        patch.setenv("RAY_TMPDIR", temporary)
        for name, value in loopback_environment(home).items():
            patch.setenv(name, value)
        pytest.importorskip("ray")
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        cluster = RayCluster(**options)
        try:
            cluster.add_node()
            yield cluster
        finally:
            cluster.close()


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    """Shared by a module's tests, so one that kills a node adds another."""
    with running_cluster(tmp_path_factory.mktemp("ray-home")) as cluster:
        yield cluster
