"""Tar files whose members are not arranged as WebDataset groups them."""

import io
import tarfile

import pytest

from shardstream import DataError
from tests.pitfalls.helpers import build, built, put

IMAGES, TEXTS = ([f"{n:03d}.{suffix}" for n in range(20)] for suffix in ("jpg", "txt"))


def tar(path, names, size=4):
    with tarfile.open(put(path), "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = size
            archive.addfile(member, io.BytesIO(bytes(size)))
    return path


@pytest.mark.parametrize(("name", "size"), [("a.tar", 4), ("a.tgz", 4), ("a.tar", 200_000)])
def test_a_sample_whose_files_lie_apart_is_refused_with_the_cure(tmp_path, name, size):
    with pytest.raises(DataError, match=r"000.jpg and 000.txt are not neighbours.*tar --sort=name"):
        build(tar(tmp_path / name, IMAGES + TEXTS, size), tmp_path / "out", task_size="4KB")
    cured = built(tar(tmp_path / name, sorted(IMAGES + TEXTS), size), tmp_path / "out", task_size="4KB", restart=True)
    assert len(cured) == 20 and all(row["jpg"] and row["txt"] for row in cured)


@pytest.mark.parametrize(
    ("archives", "message"),
    [
        (
            [[f"images/{name}" for name in IMAGES] + [f"labels/{name}" for name in TEXTS]],
            "images/000.jpg and labels/000.txt",
        ),
        ([sorted(IMAGES + [name.replace(".jpg", "_mask.png") for name in IMAGES])], "000.jpg and 000_mask.png"),
        ([IMAGES, TEXTS], "000.jpg and 000.txt, and others"),
        (
            [["meta.json", "meta.yaml"] + [f"{folder}/{name}" for folder in ("images", "masks") for name in IMAGES]],
            "images/000.jpg and masks/000.jpg",
        ),
        ([["a.py", "b.py", "a.md"]], "a.py and a.md are not neighbours"),
        ([[f"img.{name}" for name in sorted(IMAGES + TEXTS)]], "img.000.jpg each become a column.*replace the dots"),
    ],
)
def test_a_grouping_that_was_hardly_meant_is_pointed_out(tmp_path, archives, message):
    for number, names in enumerate(archives):
        tar(tmp_path / "tars" / f"{number}.tar", names)
    with pytest.warns(UserWarning, match=message):
        build(tmp_path / "tars", tmp_path / "out")


@pytest.mark.parametrize(
    ("names", "records"),
    [
        (IMAGES + [f"x{n}.png" for n in range(6)], 26),
        ([f"cat/{name}" for name in IMAGES] + [f"dog/{name[:3]}.png" for name in IMAGES], 40),
        ([f"{letter}{n}.{suffix}" for letter, suffix in ("ac", "bh") for n in range(9)], 18),
        (sorted(IMAGES + TEXTS[:5]), 20),
        (sorted(IMAGES + TEXTS) * 2, 40),
        ([f"{n}.{view}.jpg" for n in range(5) for view in range(10)], 5),
    ],
)
def test_usual_layouts_earn_no_warning(tmp_path, names, records):
    assert build(tar(tmp_path / "a.tar", names), tmp_path / "out").records == records
