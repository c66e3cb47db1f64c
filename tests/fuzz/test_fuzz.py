import json
import os
import subprocess
import sys

import pytest

from tests.fuzz.run import CASES, ROOT, sanitizer_libraries


def test_a_short_run_under_the_sanitizers():
    if sanitizer_libraries() is None and not os.environ.get("CI"):
        pytest.skip("the C compiler has no sanitizer libraries")
    done = subprocess.run([sys.executable, "-m", "tests.fuzz.run"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    outcomes = json.loads(done.stdout)
    for name, cases in CASES.items():  # mutations that all fail, or all pass, would test little
        assert sum(outcomes[name].values()) == cases
        assert min(outcomes[name]["read"], outcomes[name]["refused"]) > cases / 50
