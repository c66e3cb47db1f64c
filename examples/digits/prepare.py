"""The build's transform: decode each image once, so that training never has to."""

import io

import numpy as np
from PIL import Image


def decode(record):
    """`record` has a file's `path` and `data`, and the `label` of its folder."""
    image = np.asarray(Image.open(io.BytesIO(record["data"])).convert("L"))
    return {"image": image, "label": record["label"]}
