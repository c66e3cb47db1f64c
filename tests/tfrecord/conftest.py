import pytest

from shardstream.native import codec as codecs


@pytest.fixture
def native():
    if codecs.codec_name() != "c":
        pytest.skip("the C codec is not built")
    return codecs.get_codec()


@pytest.fixture(params=["c", "portable"])
def codec(request, monkeypatch):
    """Runs a test with each codec in use."""
    if request.param == "c":
        yield request.getfixturevalue("native")
        return
    monkeypatch.setattr(codecs, "_compiled", lambda: None)
    codecs.get_codec.cache_clear()
    with pytest.warns(RuntimeWarning, match="portable codec"):
        portable = codecs.get_codec()
    yield portable
    codecs.get_codec.cache_clear()
