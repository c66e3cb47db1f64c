"""Image files, and what Pillow alone makes of them."""

import io
from functools import cache

import numpy as np
from PIL import Image, ImageOps


@cache
def photograph(width=160, height=120):
    """Smooth colours, edges and grain, with no symmetry."""
    random = np.random.default_rng(0)
    smooth = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    pixels = np.asarray(smooth) + random.normal(0, 6, (height, width, 3))
    pixels[height // 5 : height // 3, width // 2 :] = 250, 10, 10
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def saved(image, format="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def upright(data, mode="RGB"):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) // 256).astype(np.uint8))
    return image.convert("RGBA").convert(mode)


def planes(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).astype(int)


def reference(data, decoder, draw):
    image = upright(data, decoder.mode)
    box, mirrored = decoder.choose(*image.size, draw)
    resized = image.resize(decoder.shape[::-1], Image.BILINEAR, box)
    return planes(ImageOps.mirror(resized) if mirrored else resized)


@cache
def every_kind():
    photo = photograph()
    clear = Image.merge("RGBA", (*photo.split(), Image.linear_gradient("L").resize(photo.size)))
    deep = Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257)
    jpeg = saved(photo)
    tables = jpeg.index(b"\xff\xdb")
    return {
        **{f"JPEG, subsampling {n}": saved(photo, subsampling=n) for n in range(3)},
        **{f"JPEG, orientation {n}": saved(photo, orientation=n) for n in range(1, 10)},
        "progressive JPEG": saved(photo, progressive=True),
        "JPEG with restart markers": saved(photo, restart_marker_rows=1),
        "JPEG of odd size": saved(photograph(37, 91)),
        "JPEG of one pixel": saved(photo.resize((1, 1))),
        "grey JPEG": saved(photo.convert("L")),
        "CMYK JPEG": saved(photo.convert("CMYK"), orientation=6),
        "JPEG with stray bytes": jpeg[:tables] + b"\0\0\0" + jpeg[tables:] + b"a trailer",
        "JPEG with two pictures": saved(photo, "MPO", save_all=True, append_images=[photo.rotate(90)]),
        "PNG": saved(photo, "PNG", orientation=8),
        "PNG with alpha": saved(clear, "PNG"),
        "grey PNG with alpha": saved(clear.convert("LA"), "PNG"),
        "palette PNG": saved(clear.quantize(64), "PNG"),
        "1-bit PNG": saved(photo.convert("1"), "PNG"),
        "16-bit PNG": saved(deep, "PNG"),
        "WebP": saved(photo, "WEBP", orientation=5),
        "WebP with alpha": saved(clear, "WEBP", lossless=True),
        "animated GIF": saved(photo, "GIF", save_all=True, append_images=[photo.rotate(90)]),
        "BMP": saved(photo, "BMP"),
    }
