"""The HTML page, as a real browser builds it."""

import html
import io
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from shardstream_cli.views import page

from shardstream.tools.inspection.images import thumbnail
from tests.inspection.commands import ESCAPES, MARKUP, as_json, run, write

# The page allows no script, so a second page holds it in frames of two widths and reports on them.
PROBE = """<body><script>
const results = [];
for (const width of [1280, 360]) {
  const frame = Object.assign(document.createElement("iframe"), {width, srcdoc: PAGE});
  frame.onload = () => {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    results.push({
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      images: all("img").map(image => [image.alt, image.naturalWidth, image.naturalHeight]),
      bars: all(".chart i").filter(bar => bar.offsetWidth && bar.offsetHeight).length,
      tags: [...new Set(all("*").map(element => element.localName))],
      attributes: [...new Set(all("*").flatMap(element => element.getAttributeNames()))],
      sources: [...new Set(all("[src]").map(element => element.src.slice(0, 11)))],
      text: page.body.innerText,
    });
    document.title = JSON.stringify(results);
  };
  document.body.append(frame);
}
</script>"""


@pytest.fixture
def browse(tmp_path):
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")

    def browse(path):
        probe = tmp_path / "probe.html"
        probe.write_text(PROBE.replace("PAGE", json.dumps(path.read_text()).replace("<", "\\u003c")))
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.getuid() == 0)
        command = [program, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", probe.as_uri()]
        dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
        return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))

    return browse


def encoded(format, width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def test_the_page_in_chromium(tmp_path, browse):
    hostile, count = MARKUP + ESCAPES, 6
    pixels = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((count, 3, 10, 12), np.uint8))
    columns = {
        hostile: [encoded("png", 20, 10)] * count,
        "photo": [{"bytes": encoded("jpeg", 600, 300), "path": hostile}] * count,
        "pixels": pixels,
        "vector": [b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(3)"/>'] * count,
        "text": [hostile + "w" * 500] * count,
        "score": np.linspace(0, 1, count),
    }
    (folder := tmp_path / f"<b onclick=x>{ESCAPES}").mkdir()
    for name in ("<u>a", '"b'):
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    run("inspect", folder, "--html", tmp_path / "page.html", "--batch-size", 4)

    wide, narrow = browse(tmp_path / "page.html")
    for seen in (wide, narrow):
        assert seen["overflow"] == 0 and seen["bars"] >= count
        assert [image[1:] for image in seen["images"]] == [[20, 10], [256, 128], [12, 10]] * 2 * count
        assert seen["images"][0][0].startswith(MARKUP) and seen["sources"] == ["data:image/"]
        assert not {"script", "svg", "u", "a", "link"} & set(seen["tags"])
        assert not [name for name in seen["attributes"] if name.startswith("on") or name == "href"]
        assert MARKUP + "\\x1b[2J" in seen["text"] and "<b onclick=x>" in seen["text"] and "\x1b" not in seen["text"]
        assert "3 a rank" in seen["text"]


@pytest.mark.parametrize("shape", [(7, 9), (7, 9, 1), (7, 9, 3), (7, 9, 4)])
def test_pixels_become_a_faithful_png(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert np.array_equal(Image.open(io.BytesIO(thumbnail(pixels).data)), pixels.squeeze())
    assert thumbnail(pixels.astype(np.int32)) is thumbnail(pixels.ravel()) is None


def test_without_pillow_images_go_in_whole_up_to_a_budget(tmp_path, monkeypatch):
    photo = encoded("jpeg", 600, 300)
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.setattr(page, "MAX_IMAGE_BYTES", 3 * len(photo))
    run("inspect", write(tmp_path / "data", [{"photo": photo}] * 5, "tfrecord"), "--html", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert text.count('src="data:image/jpeg') == 3 and "2 images are left out" in text


def test_the_page_of_a_step_shows_its_records(tmp_path):
    data = write(tmp_path / "data", ({"n": n} for n in range(500)))
    words = "--world-size=2", "--batch-size=5", "--shuffle", "--step=9", "--html", tmp_path / "page.html"
    step = as_json("inspect", data, *words)["step"]
    shown = re.findall(r"id (\d+)<small> rank (\d)</small></h3><dl><dt>n</dt><dd[^>]*>(\d+)", words[-1].read_text())
    drawn = [(str(draw["id"]), str(batch["rank"])) for batch in step["batches"] for draw in batch["records"]]
    assert shown == [(id, rank, id) for id, rank in drawn]
