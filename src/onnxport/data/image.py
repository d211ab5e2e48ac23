"""Image files, as a viewer would show them."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from onnxport.core.errors import OnnxportError
from onnxport.formats.files import head, require_content
from onnxport.processing import Array

_START_A_PROGRAM = ("EPS", "IPTC")
"""Pillow hands PostScript to Ghostscript, and an IPTC file can hold a picture of any format."""
_WITHOUT_DECODER = ("BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_POSTSCRIPT = (b"%!PS", b"\xc5\xd0\xd3\xc6")
_DARK = 64
"""Of 255: the brightest that a picture gets whose 16 bits hold 14 or fewer."""
_CONVERT = "Convert it to PNG."


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in (*_START_A_PROGRAM, *_WITHOUT_DECODER)]


def image_suffixes() -> tuple[str, ...]:
    """The usual ones first. A .pcd is a point cloud far more often than a Photo CD."""
    formats = set(_formats()) - {"PCD"}
    others = (suffix for suffix, name in Image.registered_extensions().items() if name in formats)
    return tuple(dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", *others)))


def read_image(path: Path, warn: Callable[[str], None] = lambda warning: None) -> Array:
    """Upright RGB pixels, uint8 [H, W, 3]."""
    require_content(path, "an image")
    if head(path).startswith(_POSTSCRIPT):
        raise OnnxportError(
            f"{path} is an EPS file, and reading it would start another program, Ghostscript.", _CONVERT
        )
    try:
        with Image.open(path, formats=_formats()) as stored:
            # Pillow opens 16-bit colour as 8-bit, and only the decoder's settings tell.
            is_deep = stored.mode.startswith("I") or bool(re.search(r";16[BLN]", str(stored.tile[:1])))
            has_more = getattr(stored, "is_animated", False) and stored.format not in ("MPO", "PSD")
            ImageOps.exif_transpose(stored, in_place=True)
            pixels = _rgb(stored)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's rarer decoders raise every kind.
        raise OnnxportError(
            f"{path} cannot be read as an image: {error}.",
            "Samples are pictures that Pillow reads, .npy or .npz files, folders of them, or .txt lists.",
        ) from None
    if has_more:
        warn(f"{path.name} holds several pictures, and only the first is used.")
    if is_deep and (brightest := pixels.max(initial=0)) <= _DARK:
        warn(
            f"{path.name} reads almost black (0-{brightest} of 255), because it has 16 bits a value and uses only "
            "the low ones. If your camera gives 10, 12 or 14 bits, scale the values to 16 bits or to 8."
        )
    return pixels


def _rgb(image: Image.Image) -> Array:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these instead of scaling them.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode != "F" or values.max() > 255 else 255 if values.max() > 1 else 1
        image = Image.fromarray(np.rint(np.clip(values, 0, white) * (255 / white)).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
