"""One signed request serves many ranges. MinIO checks the signatures."""

import random

import pytest

from shardstream.errors import NotFoundError
from shardstream.storage import Store

s3_reads = pytest.importorskip("shardstream.storage.clients.s3_reads")
DATA = {name: random.Random(name).randbytes(5000) for name in ("a.bin", "é b+%.bin")}


@pytest.fixture
def signings(monkeypatch):
    from botocore.auth import S3SigV4Auth

    signed, sign = [], S3SigV4Auth.add_auth
    monkeypatch.setattr(S3SigV4Auth, "add_auth", lambda self, request: (signed.append(request), sign(self, request)))
    return signed


def test_each_object_is_signed_for_once_a_minute(minio, signings, monkeypatch):
    store = Store(*minio)
    for name, data in DATA.items():
        with store.write(name) as sink:
            sink.write(data)

    def count_signings():
        signings.clear()
        for start in range(0, 4000, 500):
            for name, data in DATA.items():
                assert store.read(name, start, start + 700) == data[start : start + 700]
        return len(signings)

    assert count_signings() == 2
    assert store.read("a.bin") == DATA["a.bin"]
    store.delete(["é b+%.bin"])
    with pytest.raises(NotFoundError):
        store.read("é b+%.bin", 0, 10)
    store.create("é b+%.bin", DATA["é b+%.bin"])
    monkeypatch.setattr(s3_reads, "REUSE_SECONDS", 0)
    assert count_signings() == 16


def test_a_signature_that_is_no_longer_accepted_is_made_afresh(serve, tmp_path, signings):
    (tmp_path / "a.bin").write_bytes(DATA["a.bin"])
    server = serve(tmp_path, "s3")
    store = Store(server.url, server.options)
    assert store.read("a.bin", 0, 10) == DATA["a.bin"][:10]
    server.inject(403)
    assert store.read("a.bin", 10, 20) == DATA["a.bin"][10:20]
    assert [request.status for request in server.log] == [206, 403, 206] and len(signings) == 2
