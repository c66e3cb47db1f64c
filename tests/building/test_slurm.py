"""The example's array job on a real one-node Slurm, in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.building.helpers import ROOT, code, numbers, read, strays

pytestmark = pytest.mark.slurm

TRANSFORM = "import os\ndef f(r):\n    return {**r, 'machine': int(os.environ['SLURM_ARRAY_TASK_ID'])}"


def test_the_example_array_job_builds_a_dataset(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    programs = ("unshare", "ip", "munged", "slurmctld", "slurmd", "sbatch")
    missing = [name for name in programs if not shutil.which(name, path=path)]
    assert not missing, "install them with: apt-get install iproute2 munge slurmctld slurmd slurm-client"
    assert os.geteuid() == 0, "slurmd and a private network namespace need root"
    job = [ROOT / "examples" / "fleet" / "slurm.sbatch", numbers(tmp_path / "in.jsonl", 400), tmp_path / "out"]
    job += ["--transform", code(tmp_path / "t.py", TRANSFORM)]
    command = ["unshare", "--net", "bash", Path(__file__).with_name("slurm_node.sh"), tmp_path, *job]
    done = subprocess.run(command, env={**os.environ, "PATH": path}, capture_output=True, text=True, timeout=280)
    logs = "".join(log.read_text()[-1500:] for log in [*tmp_path.glob("*.log"), *tmp_path.glob("*.out")])
    assert done.returncode == 0, done.stderr + logs
    columns = read(tmp_path / "out")
    assert columns["n"] == list(range(400))
    assert set(columns["machine"]) == set(range(8))
    assert not strays(tmp_path / "out")
