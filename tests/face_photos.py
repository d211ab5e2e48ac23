"""Photos for a face application: tight crops of faces, tilted and placed on larger pictures."""

import numpy as np
from PIL import Image, ImageFilter


def photo_of(faces, seed, size=(400, 300), side=(90, 140), tilt=20):
    """A picture with these files side by side, each with its own size and tilt, on a soft background."""
    random = np.random.default_rng(seed)
    photo = Image.fromarray(random.integers(60, 190, (4, 5, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    cell = size[0] // max(len(faces), 1)
    for number, file in enumerate(faces):
        length = int(random.integers(*side))
        face = Image.open(file).convert("RGB").resize((length, length), Image.Resampling.BICUBIC)
        mask = Image.new("L", face.size)
        mask.paste(255, (3, 3, length - 3, length - 3))
        angle = random.uniform(-tilt, tilt)
        face, mask = (
            each.rotate(angle, Image.Resampling.BICUBIC, expand=True)
            for each in (face, mask.filter(ImageFilter.GaussianBlur(2)))
        )
        left, top = (int(random.integers(10, room - face.width - 9)) for room in (cell, size[1]))
        photo.paste(face, (number * cell + left, top), mask)
    return photo


def write_photos(faces, folder):
    """A photo for each of the files `faces`, under the name of its folder."""
    for file in faces:
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        seed = [*file.parent.name.encode(), *file.stem.encode()]
        photo_of([file], seed).save(folder / file.parent.name / file.name, compress_level=1)
    return folder
