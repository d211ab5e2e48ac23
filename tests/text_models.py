"""A text detector and a recogniser with weights set by hand, their pictures, and where RapidOCR's trained ones are."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageDraw

from support import save

INKS = {"r": (255, 0, 0), "é": (0, 255, 0), "字": (0, 0, 255), " ": (0, 0, 0)}
"""The recogniser reads a bar of each colour as that character."""


def trained(kind):
    """PaddleOCR's "det" or "rec" model."""
    return Path(find_spec("rapidocr").origin).with_name("models") / f"PP-OCRv6_{kind}_small.onnx"


def bar_detector(path, size="H,W", end="Sigmoid"):
    """It takes dark pixels for the core of a line."""
    text = f"g (float[1,3,{size}] x) => (float[1,1,{size}] y) {{ z = Conv(x, w, b)  y = {end}(z) }}"
    return save(path, text, w=np.full((1, 3, 1, 1), -3, np.float32), b=np.float32([-3]))


def page_of_bars(bars, height=96, width=128):
    """RGB pixels with a black bar for each (x, y, length, thickness, degrees clockwise) around that centre."""
    image = Image.new("RGB", (width, height), "white")
    for x, y, length, thickness, degrees in bars:
        corners = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])
        corners = (corners.real * (length - 1) + 1j * corners.imag * (thickness - 1)) / 2
        corners = corners * np.exp(1j * np.radians(degrees)) + complex(x - 0.5, y - 0.5)
        ImageDraw.Draw(image).polygon([(round(each.real), round(each.imag)) for each in corners], "black")
    return np.asarray(image)


def write_pages(folder, count):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for number in range(count):
        bars = [(64, y, random.integers(30, 100), random.integers(5, 9), random.uniform(-4, 4)) for y in (18, 48, 78)]
        Image.fromarray(page_of_bars(bars)).save(folder / f"{number}.png")
    return folder


def colour_reader(path, width="W", end="Softmax", blank_last=False, time_major=False, characters="r\né\n字", classes=5):
    """It takes BGR from -1 to 1, and has a frame for each 4 columns. Classes after the fifth never win."""
    rows = np.float32([[0, 0, 0, 2], [-1, -1, 1, 0], [-1, 1, -1, 0], [1, -1, -1, 0], [-1, -1, -1, 0]]) * 6
    rows = np.concatenate([np.roll(rows, -blank_last, 0), np.float32([[0, 0, 0, -5]] * (classes - 5)).reshape(-1, 4)])
    frames = "T" if width == "W" else width // 4
    shape, order = (f"{frames},1", "2,0,1") if time_major else (f"1,{frames}", "0,2,1")
    text = f"""g (float[1,3,8,{width}] x) => (float[{shape},{classes}] y) {{
        c = Conv<strides=[4,4]>(x, mean)  flat = Reshape(c, columns)  t = Transpose<perm=[{order}]>(flat)
        m = MatMul(t, w)  z = Add(m, b)  y = {end}(z) }}"""
    mean = np.eye(3, dtype=np.float32)[:, :, None, None] * np.full((8, 4), 1 / 32, np.float32)
    save(path, text, mean=mean, columns=np.array([1, 3, -1]), w=rows[:, :3].T.copy(), b=rows[:, 3].copy())
    if characters:
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {"character": characters})
        onnx.save(model, path)
    return path


def line_of_bars(text, scale=1):
    """RGB pixels that `colour_reader` reads as `text`."""
    columns = [(255, 255, 255)] * 4
    for character in text:
        columns += [INKS[character]] * 8 + [(255, 255, 255)] * 4
    return np.array([columns] * 8, np.uint8).repeat(scale, 0).repeat(scale, 1)


def write_lines(folder, count):
    """Writes lines of many lengths, and a list of their texts beside the folder. Returns the options for both."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("ré字"), random.integers(5, 30))) for _ in range(count)]
    for number, text in enumerate(texts):
        Image.fromarray(line_of_bars(text)).save(folder / f"{number}.png")
    labels = folder.with_suffix(".txt")
    labels.write_text("".join(f"{number}.png\t{text}\n" for number, text in enumerate(texts)), encoding="utf-8")
    return {"samples": folder, "labels": labels}
