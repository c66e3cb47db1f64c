import pytest

from tests.conftest import Place


@pytest.fixture(params=["local", "minio"])
def place(request, tmp_path) -> Place:
    """The stores that honour create-only writes."""
    return Place(str(tmp_path / "out"), {}) if request.param == "local" else request.getfixturevalue("minio")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
