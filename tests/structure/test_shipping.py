"""User code reaches a worker that has none of its files, in the same way for builds and for loaders."""

import pickle
import shutil
import subprocess
import sys

import cloudpickle
import pytest

from shardstream.building.code import Code
from shardstream.workers.shipping import ship

WORKER = "import pickle, sys; code = pickle.load(sys.stdin.buffer).open()[0]; print(code.load()(20))"


@pytest.mark.parametrize("spec", ["prepare_it.py:f", "prepare_it:f"])
def test_a_transform_travels_with_the_modules_beside_it(tmp_path, monkeypatch, spec):
    files = {
        "prepare_it.py": "from bare.inner import double\ndef f(n):\n    import full\n    return double(n) + full.TWO",
        "bare/inner.py": "def double(n):\n    return 2 * n",
        "full/__init__.py": "from .constants import TWO",
        "full/constants.py": "TWO = 2",
    }
    for name, text in files.items():
        (path := tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path / "code")
    code = Code.of(spec)
    sent = pickle.dumps(ship(code, cloudpickle.CloudPickler, code.sources()))
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "code")
    done = subprocess.run([sys.executable, "-c", WORKER], input=sent, capture_output=True)
    assert done.stdout == b"42\n", done.stderr.decode()
