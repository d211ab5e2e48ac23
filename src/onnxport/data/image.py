"""Image files, as a viewer would show them."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile

from onnxport.errors import OnnxportError
from onnxport.formats.files import head, require_content
from onnxport.processing import Array

_START_A_PROGRAM = ("EPS", "IPTC")
"""Pillow hands PostScript to Ghostscript, and an IPTC file can hold a picture of any format."""
_WITHOUT_DECODER = ("BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_POSTSCRIPT = (b"%!PS", b"\xc5\xd0\xd3\xc6")
_DARK = 64
"""Of 255: the brightest that a picture gets whose 16 bits hold 14 or fewer."""
_CONVERT = "Convert it to PNG."
MAX_PIXELS = 500_000_000
"""The largest pictures from cameras, made by shifting the sensor, have about 400 million."""
_STRIP_PIXELS = 1 << 20


class _PillowLimit:
    """Pillow's limit is global, and lower than ours. It is raised only while one of our threads reads a picture."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._readers += 1
            if self._readers == 1:
                self._undo.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
                self._undo.enter_context(
                    warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
                )
                Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns above this, and refuses above twice as many.

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                self._undo.close()


_OUR_LIMIT = _PillowLimit()


@contextmanager
def open_picture(path: Path, formats: list[str] | None = None) -> Iterator[ImageFile.ImageFile]:
    """Open a picture as `Image.open` does, with our limit on its size.

    By default it may have any format that is safe to decode.
    """
    try:
        with _OUR_LIMIT, Image.open(path, formats=formats or _formats()) as stored:
            yield stored
    except Image.DecompressionBombError:
        raise OnnxportError(
            f"{path} has more than {MAX_PIXELS // 10**6} million pixels, which is the limit for a picture.",
            "Scale it down, or cut it into tiles.",
        ) from None


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in (*_START_A_PROGRAM, *_WITHOUT_DECODER)]


def image_suffixes() -> tuple[str, ...]:
    """Return the suffixes of picture files, the usual ones first.

    A .pcd is more often a point cloud than a Photo CD.
    """
    formats = set(_formats()) - {"PCD"}
    others = (suffix for suffix, name in Image.registered_extensions().items() if name in formats)
    return tuple(dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", *others)))


def read_image(
    path: Path, warn: Callable[[str], None] = lambda warning: None, doubt: Callable[[str], None] = lambda reason: None
) -> Array:
    """Read upright RGB pixels, uint8 [H, W, 3]. `doubt` is told if they seem to be on the wrong scale."""
    require_content(path, "an image")
    if head(path).startswith(_POSTSCRIPT):
        raise OnnxportError(
            f"{path} is an EPS file, and reading it would start another program, Ghostscript.", _CONVERT
        )
    try:
        with open_picture(path) as stored:
            # Pillow opens 16-bit colour as 8-bit, and only the decoder's settings tell.
            is_deep = stored.mode.startswith("I") or bool(re.search(r";16[BLN]", str(stored.tile[:1])))
            has_more = getattr(stored, "is_animated", False) and stored.format not in ("MPO", "PSD")
            pixels = _upright(_decode(stored), stored.getexif().get(ExifTags.Base.Orientation))
    except (MemoryError, OnnxportError):
        raise
    except Exception as error:  # Pillow's rarer decoders raise every kind.
        raise OnnxportError(
            f"{path} cannot be read as an image: {error}.",
            "Samples are pictures that Pillow reads, .npy or .npz files, folders of them, or .txt lists.",
        ) from None
    if has_more:
        warn(f"{path.name} holds several pictures, and only the first is used.")
    if is_deep and (brightest := pixels.max(initial=0)) <= _DARK:
        doubt(
            f"{path.name} reads almost black (0-{brightest} of 255), because it has 16 bits a value and uses only "
            "the low ones. If your camera gives 10, 12 or 14 bits, scale the values to 16 bits or to 8. "
            "If the picture is really so dark, save it with 8 bits."
        )
    return pixels


def _decode(stored: ImageFile.ImageFile) -> Array:
    """Converts to RGB strip by strip, since each of Pillow's conversions copies all that it is given."""
    memory = None
    if (
        stored.format in ("JPEG", "MPO", "PNG")
        and stored.mode in ("RGB", "RGBA")
        and stored.height > _strip_height(stored)
    ):
        # Pillow keeps 4 bytes a pixel. It decodes into our memory, and each strip of 3 replaces what has been read.
        memory = np.zeros(4 * stored.width * stored.height, np.uint8)
        stored.im = Image.frombuffer("RGBA", stored.size, memory, "raw", "RGBA", 0, 1).im
    stored.load()
    width, height = stored.size
    if memory is None:
        memory = np.empty(3 * width * height, np.uint8)
    pixels = memory[: 3 * width * height].reshape(height, width, 3)
    white = 65535
    if stored.mode == "F":
        brightest = max(np.nan_to_num(np.asarray(strip)).max() for _, strip in _strips(stored))
        if brightest <= 255:
            white = 255 if brightest > 1 else 1
    for top, strip in _strips(stored):
        pixels[top : top + strip.height] = _rgb(strip, white)
    return pixels


def _strip_height(image: Image.Image) -> int:
    return max(_STRIP_PIXELS // image.width, 1)


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    rows = _strip_height(image)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _rgb(image: Image.Image, white: int) -> Array:
    """Convert to 8-bit RGB. `white` is the brightest value of a picture with more than 8 bits a value."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these instead of scaling them.
        values = np.nan_to_num(np.asarray(image, np.float32))
        image = Image.fromarray(np.rint(np.clip(values, 0, white) * (255 / white)).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _upright(pixels: Array, orientation: object) -> Array:
    """Applies an EXIF orientation, without a copy."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


_QUARTER_TURNS = (5, 6, 7, 8)


@dataclass(frozen=True)
class PictureSize:
    width: int
    height: int
    is_turned: bool
    """Whether its EXIF rotation has swapped the two."""


def picture_size(path: Path) -> PictureSize | None:
    """Read a picture's upright size from its header.

    Return None for a file that is no picture. Reading its pixels says what is wrong with a damaged one.
    """
    if path.suffix.lower() not in image_suffixes():
        return None
    try:
        with open_picture(path) as stored:
            width, height = stored.size
            is_turned = stored.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            if is_turned and stored.format != "TIFF":  # Pillow gives a TIFF's size upright already.
                width, height = height, width
    except Exception:  # Pillow's rarer decoders raise every kind.
        return None
    return PictureSize(width, height, is_turned)
