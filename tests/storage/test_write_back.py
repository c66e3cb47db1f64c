"""A local file starts on its way to the disk while it is written, and is still synced before it appears."""

import os
import random

import pytest

from shardstream.storage import Store

MB = 2**20


@pytest.mark.parametrize("refused", [False, True])
def test_each_stretch_is_advised_once_and_the_file_is_synced(tmp_path, monkeypatch, refused):
    calls, data, sync = [], random.Random(0).randbytes(3 * MB), os.fsync

    def advise(descriptor, start, size, advice):
        calls.append((start, size))
        if refused:
            raise OSError("this file system takes no advice")

    monkeypatch.setattr(os, "posix_fadvise", advise, raising=False)
    monkeypatch.setattr(os, "POSIX_FADV_DONTNEED", 4, raising=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append((tmp_path / "a").exists()) or sync(descriptor))
    with Store(tmp_path).write("a") as sink:
        for _ in range(3):
            sink.write(data)
    assert calls == [(0, 4 * MB), (4 * MB, 4 * MB), False, True]
    assert (tmp_path / "a").read_bytes() == data * 3
