"""Image files, as a viewer would show them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from onnxport.core.errors import OnnxportError
from onnxport.formats.files import require_content
from onnxport.processing import Array

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")


def read_image(path: Path) -> Array:
    """Upright RGB pixels, uint8 [H, W, 3]."""
    require_content(path, "an image")
    try:
        with Image.open(path, formats=["PNG", "JPEG", "BMP", "WEBP"]) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it.
                image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
            if image.mode == "P":
                image = image.convert("RGBA")
            return np.asarray(image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OnnxportError(
            f"{path} cannot be read as an image: {error}.",
            "Samples are PNG, JPEG, BMP or WebP images, .npy or .npz files, folders of them, or .txt lists.",
        ) from None
