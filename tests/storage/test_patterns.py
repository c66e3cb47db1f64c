"""Sources as users write them."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shardstream.errors import NotFoundError, UsageError
from shardstream.storage import Store, expand

PARTS = [f"part-{number:03d}.bin" for number in range(12)]
OTHERS = ["café 1.txt", "run [a]/x.bin", "run [a]/y.txt", "sub/deep/z.bin", "sub/y.bin", "t[1].txt", "t1.txt"]
JUNK = [".DS_Store", "sub/Thumbs.db", "_SUCCESS", "_shardstream/manifest-000001.json", ".git/x.bin", "._part-000.bin"]


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.fixture(params=["local", "s3", "gs"])
def found(request, tmp_path, serve):
    """Expands patterns under one folder, to the root's place in it and the paths."""
    touch(tmp_path / "my data", PARTS + OTHERS + JUNK)
    server = None if request.param == "local" else serve(tmp_path, request.param)
    top = f"{server.url if server else tmp_path}/my data"

    def find(pattern):
        source = top + pattern if isinstance(pattern, str) else [top + item for item in pattern]
        store, entries = expand(source, server and server.options)
        assert entries[0] == store.stat(entries[0].path)
        return store.url.removeprefix(top), [entry.path for entry in entries]

    return find


def test_folders_globs_braces_and_lists(found):
    assert found("") == found("/") == found("/**") == ("", sorted(PARTS + OTHERS))
    assert found("/sub/y.bin") == ("/sub", ["y.bin"])
    assert found("/.DS_Store") == ("", [".DS_Store"])
    assert found("/*.bin") == ("", PARTS)
    assert found("/**/*.bin") == ("", [*PARTS, "run [a]/x.bin", "sub/deep/z.bin", "sub/y.bin"])
    assert found("/*/?.bin") == ("", ["run [a]/x.bin", "sub/y.bin"])
    assert found("/su*") == ("", ["sub/deep/z.bin", "sub/y.bin"])
    assert found("/part-00[1-3].bin") == found("/part-{001..003}.bin") == ("", PARTS[1:4])
    assert found("/part-0{11,0{2,1},11}.bin") == ("", [PARTS[1], PARTS[2], PARTS[11]])
    assert found("/sub/*.{bin,jpg}") == ("/sub", ["y.bin"])
    assert found("/t[1].txt") == ("", ["t[1].txt"])
    assert found("/run [a]/*.txt") == ("/run [a]", ["y.txt"])
    assert found(["/sub/y.bin", "/café 1.txt", "/sub/deep"]) == ("", ["sub/y.bin", "café 1.txt", "sub/deep/z.bin"])


def test_what_is_missing_is_named(found):
    cases = {"/nope": "nope does not", "/*.csv": r"no file matches .*\*\.csv", "/part-{010..012}.bin": "part-012.bin"}
    for pattern, message in cases.items():
        with pytest.raises(NotFoundError, match=message):
            found(pattern)
    with pytest.raises(NotFoundError, match="/part does not exist"):
        found(["/t1.txt", "/part"])


def test_a_web_server_takes_names_but_not_globs(serve, tmp_path):
    touch(tmp_path, PARTS + OTHERS)
    server = serve(tmp_path)
    assert [entry.path for entry in expand(server.url + "/part-{009..011}.bin")[1]] == PARTS[9:]
    store, entries = expand([f"{server.url}/caf%C3%A9%201.txt?sig=one", f"{server.url}/sub/y.bin?sig=two"])
    assert [store.read(entry.path).decode() for entry in entries] == ["café 1.txt", "sub/y.bin"]
    assert [request.call.query["sig"] for request in server.log[-2:]] == ["one", "two"]
    for pattern in ("/*.bin", "/sub", ""):
        with pytest.raises(NotFoundError, match="cannot be listed"):
            expand(server.url + pattern)


def test_a_plain_file_server_serves_files_and_its_index_pages_are_not_files(tmp_path):
    touch(tmp_path, ["v1.0/x"])
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        store = Store(f"http://127.0.0.1:{server.server_port}")
        found = store.stat("v1.0"), store.stat("v1.0/x").size, store.read("v1.0/x", 1, 3)
        server.shutdown()
    assert found == (None, 6, b"1.")


def test_a_web_url_keeps_its_escapes():
    url = "http://127.0.0.1:9/resolve/refs%2Fconvert/a%20b"
    assert Store(url).locate("k=a%2Fb/é") == url + "/k=a%252Fb/%C3%A9"


def test_local_spellings(tmp_path, monkeypatch):
    touch(tmp_path, ["é d/x"])
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (tmp_path / "é d", "é d", "./empty/../é d/", "~/é d", (tmp_path / "é d").as_uri()):
        store, entries = expand(source)
        assert (store.url, entries) == (str(tmp_path / "é d"), Store(tmp_path / "é d").list())
    assert expand("empty")[1] == []


def test_links_are_followed_without_looping_and_a_broken_one_is_named(tmp_path):
    touch(tmp_path, ["real/x", "data/y"])
    os.symlink(tmp_path / "real", tmp_path / "data/linked")
    os.symlink(tmp_path / "data", tmp_path / "data/loop")
    os.mkfifo(tmp_path / "data/pipe")
    assert [entry.path for entry in expand(tmp_path / "data")[1]] == ["linked/x", "y"]
    with pytest.raises(NotFoundError, match="not a regular file"):
        expand(tmp_path / "data/pipe")
    os.symlink(tmp_path / "gone", tmp_path / "data/broken")
    with pytest.raises(NotFoundError, match="broken is a link that leads nowhere"):
        expand(tmp_path / "data")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "not a path or URL"),
        (7, "not a path or URL"),
        ([], "empty"),
        (["a", "gs://bkt/b"], "different stores"),
        ("gs://", "names no bucket"),
        ("gs:/bkt/x", "a Path drops a slash"),
        ("s3://id:sec/ret@bkt/x", "takes no credentials"),
        ("nosuchprotocol://x/y", "cannot be used"),
        ("x{0..999999999999}", "spells more than"),
        ("x" + "{0..99}" * 5, "spells more than"),
    ],
)
def test_bad_sources_are_refused(source, message):
    with pytest.raises(UsageError, match=message):
        expand(source)
