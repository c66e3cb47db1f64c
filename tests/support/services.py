"""Start the real object stores that the tests use: MinIO and the GCS emulator."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.loopback import installer_environment

SERVICES = Path(__file__).parents[2] / ".services"
BUCKET = "bkt"
S3_KEYS = {"key": "testkey", "secret": "testsecret"}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_minio() -> str | None:
    """The MinIO server, installed from conda-forge if need be. None if there is no conda client to do that."""
    if found := shutil.which("minio"):
        return found
    program = SERVICES / "minio" / "bin" / "minio"
    client = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if client:
        SERVICES.mkdir(exist_ok=True)
        with open(SERVICES / "install.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not program.exists():
                shutil.rmtree(SERVICES / "minio", ignore_errors=True)
                command = [client, "create", "-y", "-q", "-p", str(SERVICES / "minio")]
                command += ["--override-channels", "-c", "conda-forge", "minio-server"]
                subprocess.run(command, check=True, timeout=600, env=installer_environment())
    return str(program) if program.exists() else None


@contextmanager
def _running(command: list[str], ready_url: str, folder: Path, settings: dict[str, str]) -> Iterator[None]:
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder, env=os.environ | settings)
    try:
        deadline = time.monotonic() + 90
        while not _answers(ready_url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()


def _answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


@contextmanager
def run_minio(program: str, folder: Path) -> Iterator[dict]:
    """Yields the storage options that reach it."""
    address = f"127.0.0.1:{free_port()}"
    (folder / "data" / BUCKET).mkdir(parents=True)
    settings = {"MINIO_ROOT_USER": S3_KEYS["key"], "MINIO_ROOT_PASSWORD": S3_KEYS["secret"]}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    command = [program, "server", str(folder / "data"), "--address", address]
    with _running(command, f"http://{address}/minio/health/cluster", folder, settings):
        yield {**S3_KEYS, "endpoint_url": f"http://{address}"}


@contextmanager
def run_gcs_emulator(folder: Path) -> Iterator[dict]:
    """Yields the storage options that reach it."""
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1", "--port", str(port)]
    command += ["--in-memory", "--default-bucket", BUCKET]
    with _running(command, f"http://127.0.0.1:{port}/", folder, {}):
        yield {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}"}
