"""The examples run as a user would run them, and their models learn."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.conftest import ROOT
from tests.decoding.pictures import saved

pytestmark = pytest.mark.slow

WITHOUT_TORCH = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def run(*words, cwd):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}  # or JAX would look for a TPU's metadata server
    done = subprocess.run([sys.executable, *words], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_image_classifier_learns_past_a_corrupt_file(tmp_path):
    random = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (folder := tmp_path / "pictures" / name).mkdir(parents=True)
        for number in range(30):
            pixels = random.integers(0, 160, (random.integers(40, 90), 70, 3), np.uint8)
            pixels[:, :, channel] += 60
            (folder / f"{number}.jpg").write_bytes(saved(Image.fromarray(pixels), "JPEG" if number else "PNG"))
    (folder / "7.jpg").write_bytes((folder / "7.jpg").read_bytes()[:900])
    done = run(ROOT / "examples/image_classifier.py", "pictures", "shards", "--epochs", "6", cwd=tmp_path)
    assert done.stdout.strip() == "89 of 89 pictures right; 6 replaced in training"
    assert done.stderr.count("it is truncated") == 7


def test_the_click_model_learns_from_partitioned_parquet(tmp_path):
    done = run(ROOT / "examples/click_model.py", "clicks", cwd=tmp_path)
    assert float(re.findall(r"accuracy (.*)", done.stdout)[-1]) > 0.93 and (tmp_path / "clicks/day=mon").is_dir()


def test_jax_trains_without_torch(tmp_path):
    done = run("-c", WITHOUT_TORCH, ROOT / "examples/jax_train.py", "prices", cwd=tmp_path)
    assert done.stdout.strip() == "weights: 3.00 -2.00"
