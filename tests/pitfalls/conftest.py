"""Inputs that once gave wrong data with no error, or a misleading one. These tests use only the public interface.

Any warning that a test does not expect fails it, since a clean input must earn none.
"""

import warnings

import pytest


@pytest.fixture(autouse=True)
def no_other_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module=r"shardstream|tests\.")
        yield
