"""Lines and pages of random words, in the font that comes with Pillow."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

WORDS = """
the quick brown fox jumps over a lazy dog while seven yellow boxes arrive at Harbour Street before noon and every
letter needs its address Total amount 1,250.00 due on 03/11/2031 Room 404 committee balloon coffee (see page 17) EXIT
KEEP LEFT Model X-200 serial 8841007 little village office will follow minimum 25% off, please call: Jazz Quartet
""".split()  # noqa: SIM905


def sentence(random, words):
    return " ".join(random.choice(WORDS, words))


def _colours(random):
    ink, paper = (tuple(random.integers(*limits, 3).tolist()) for limits in ((0, 90), (170, 256)))
    return (paper, ink) if random.random() < 0.2 else (ink, paper)


def _photographed(image, random):
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.8))))
    return (pixels + random.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8)


def line_of(text, random):
    """RGB pixels of one line, cut out about as closely as a detector does it."""
    size = int(random.integers(16, 40))
    font = ImageFont.load_default(size)
    ink, paper = _colours(random)
    image = Image.new("RGB", (int(font.getlength(text)) + size // 2, size * 3 // 2), paper)
    ImageDraw.Draw(image).text((size // 4, size // 8), text, ink, font)
    return _photographed(image, random)


def page_of(random, height, width, angle=0):
    """RGB pixels of a page that is turned by `angle` degrees, and the text of its lines."""
    ink, paper = _colours(random)
    image = Image.new("RGB", (width, height), paper)
    texts = []
    top = height // 8
    while top < height * 7 // 8 - 30:
        size = int(random.integers(14, 30))
        font = ImageFont.load_default(size)
        text = sentence(random, random.integers(2, 12))
        while font.getlength(text) > width * 3 // 4:
            text = text.rpartition(" ")[0]
        ImageDraw.Draw(image).text((width // 8, top), text, ink, font)
        texts.append(text)
        top += int(size * random.uniform(1.6, 2.5))
    return _photographed(image.rotate(angle, Image.Resampling.BICUBIC, fillcolor=paper), random), texts
