"""The size of a picture as a viewer would show it, from the file's header."""

from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags

from onnxport.data.image import image_suffixes, open_picture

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
