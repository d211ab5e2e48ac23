"""Draws streets with road signs, and writes them as an Ultralytics data set: python draw_signs.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

CLASSES = ["stop", "give way", "no entry", "speed limit", "priority", "parking"]
WIDTH, HEIGHT = 512, 384
SPLITS = {"train": range(50), "val": range(50, 150)}
"""The seeds of the pictures. signs.onnx was trained on other seeds."""
RED, BLUE, YELLOW, WHITE, BLACK = "#c8202a", "#1a56b0", "#f4c018", "#f4f4f0", "#181818"


def sign(name: str, random: np.random.Generator) -> Image.Image:
    """Return a sign of 160x160 pixels on a transparent ground."""
    picture = Image.new("RGBA", (160, 160))
    draw = ImageDraw.Draw(picture)

    def write(text: str, size: int, colour: str) -> None:
        draw.text((80, 80), text, colour, ImageFont.load_default(size), "mm", stroke_width=2)

    if name == "stop":
        draw.regular_polygon((80, 80, 80), 8, fill=RED, outline=WHITE, width=6)
        write("STOP", 48, WHITE)
    elif name == "give way":
        draw.regular_polygon((80, 70, 88), 3, 180, fill=WHITE, outline=RED, width=16)
    elif name == "no entry":
        draw.circle((80, 80), 76, RED)
        draw.rectangle((22, 66, 138, 94), WHITE)
    elif name == "speed limit":
        draw.circle((80, 80), 76, WHITE, RED, 16)
        write(str(10 * random.integers(2, 10)), 72, BLACK)
    elif name == "priority":
        draw.regular_polygon((80, 80, 80), 4, 45, fill=YELLOW, outline=WHITE, width=18)
    else:
        draw.rounded_rectangle((8, 8, 152, 152), 14, BLUE, WHITE, 6)
        write("P", 120, WHITE)
    return picture


def street(random: np.random.Generator) -> Image.Image:
    """Return a road between houses and trees, which have some of the signs' colours and shapes."""

    def near(*colour: int, spread: int = 20) -> tuple[int, ...]:
        return tuple((colour + random.integers(-spread, spread, 3)).clip(0, 255).tolist())

    horizon = int(random.integers(190, 270))
    sky = np.linspace(near(110, 160, 220), near(215, 225, 235), HEIGHT).astype(np.uint8)
    picture = Image.fromarray(sky[:, None]).resize((WIDTH, HEIGHT))
    draw = ImageDraw.Draw(picture)
    for _ in range(7):
        left, width, height = random.integers((-40, 50, 40), (WIDTH, 130, 180)).tolist()
        draw.rectangle((left, horizon - height, left + width, horizon), near(160, 140, 130, spread=50))
        glass = near(70, 90, 120, spread=40)
        for top in range(horizon - height + 10, horizon - 20, 28):
            for x in range(left + 8, left + width - 16, 24):
                draw.rectangle((x, top, x + 12, top + 16), glass)
    draw.rectangle((0, horizon, WIDTH, HEIGHT), near(105, 140, 80))
    for _ in range(4):
        x, radius = random.integers((0, 16), (WIDTH, 40)).tolist()
        draw.line((x, horizon + 8, x, horizon - 30), near(90, 65, 45), 6)
        draw.circle((x, horizon - 20 - radius), radius, near(70, 115, 55, spread=35))
    far, close = random.integers(150, WIDTH - 150, 2).tolist()
    draw.polygon([(far - 12, horizon), (far + 12, horizon), (close + 220, HEIGHT), (close - 220, HEIGHT)], "#55565a")
    draw.line((far, horizon, close, HEIGHT), WHITE, 3)
    return picture


def scene(seed: int) -> tuple[Image.Image, list[tuple[int, float, float, float, float]]]:
    """Return a picture, and for each sign its class, centre and size, from 0 to 1."""
    random = np.random.default_rng(seed)
    picture, labels = street(random), []
    column_width = WIDTH // 3
    for column in random.permutation(3)[: random.integers(2, 4)].tolist():
        label = int(random.integers(len(CLASSES)))
        plate = sign(CLASSES[label], random).rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR, expand=True)
        plate = plate.crop(plate.getbbox())
        height = int(random.integers(48, 130))
        width = int(height * plate.width / plate.height * random.uniform(0.8, 1))
        left = column * column_width + int(random.integers(column_width - width))
        top = int(random.integers(10, 290 - height))
        x, y = left + width / 2, top + height / 2
        ImageDraw.Draw(picture).line((x, y, x, max(top + 2.2 * height, 300)), "#8a8d92", height // 14)
        plate = plate.resize((width, height))
        picture.paste(plate, (left, top), plate)
        labels.append((label, x / WIDTH, y / HEIGHT, width / WIDTH, height / HEIGHT))
    daylight = random.uniform(0.6, 1.1)
    return picture.point([min(round(level * daylight), 255) for level in range(256)] * 3), labels


def write_data_set(folder: Path) -> None:
    for split, seeds in SPLITS.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            picture, labels = scene(seed)
            picture.save(folder / f"images/{split}/street{seed:03}.jpg", quality=90)
            lines = [" ".join(f"{number:g}" for number in label) + "\n" for label in labels]
            (folder / f"labels/{split}/street{seed:03}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: [{', '.join(CLASSES)}]\n")


if __name__ == "__main__":
    write_data_set(Path(sys.argv[1]))
