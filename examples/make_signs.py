"""Trains signs.onnx, a tiny detector with YOLOv8's head, on the pictures of draw_signs.py. Needs torch."""

from pathlib import Path

import numpy as np
import torch
from draw_signs import CLASSES, scene
from PIL import Image
from torch import nn
from torch.nn import functional

from onnxport.sources.torchvision_ops import prepare_torchvision

WIDTH, HEIGHT, STRIDE, BINS = 128, 96, 8, 4
SEEDS = range(1000, 4000)
STEPS, BATCH = 2000, 24
ROWS, COLUMNS = torch.meshgrid(torch.arange(HEIGHT // STRIDE), torch.arange(WIDTH // STRIDE), indexing="ij")
CENTRES = torch.stack([COLUMNS.flatten(), ROWS.flatten()]) + 0.5  # [2, cells], in cells


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(block(3, 16, 2), block(16, 24, 2), block(24, 32, 2))
        self.context = nn.Sequential(block(32, 32), block(32, 32))
        self.neck = block(32, 32)
        self.box = nn.Conv2d(32, 4 * BINS, 1)
        self.classes = nn.Conv2d(32, len(CLASSES), 1)
        nn.init.constant_(self.classes.bias, -5)

    def head(self, images):
        """Return each cell's distances to the four sides of its box, in cells, and its class logits."""
        x = self.stem(images)
        x = self.neck(x + self.context(x))
        bins = self.box(x).reshape(len(images), 4, BINS, -1).softmax(2)
        return (bins * torch.arange(BINS)[:, None]).sum(2), self.classes(x).flatten(2)

    def forward(self, images):
        distances, logits = self.head(images)
        low, high = CENTRES - distances[:, :2], CENTRES + distances[:, 2:]
        return torch.cat([(low + high) / 2 * STRIDE, (high - low) * STRIDE, logits.sigmoid()], 1)


def example(seed):
    """Return the pixels, and what `head` should give. Only the cells near a sign's centre answer for it."""
    picture, labels = scene(seed)
    distances, scores = torch.zeros(4, CENTRES.shape[1]), torch.zeros(len(CLASSES), CENTRES.shape[1])
    for label, *box in labels:
        centre, size = torch.tensor(box).reshape(2, 2, 1) * torch.tensor([[WIDTH], [HEIGHT]]) / STRIDE
        is_near = (CENTRES - centre).abs().amax(0) < 0.75
        distances[:, is_near] = torch.cat([CENTRES - centre + size / 2, centre + size / 2 - CENTRES])[:, is_near]
        scores[label, is_near] = 1
    # Like OpenCV's resize, which detectors are fed by, this does not average over the pixels that it skips.
    small = picture.transform((WIDTH, HEIGHT), Image.Transform.EXTENT, (0, 0, *picture.size), Image.Resampling.BILINEAR)
    return torch.tensor(np.asarray(small)), distances, scores


def train():
    torch.manual_seed(0)
    pixels, distances, scores = map(torch.stack, zip(*map(example, SEEDS), strict=True))
    model = Detector().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)
    for _ in range(STEPS):
        batch = torch.randint(len(SEEDS), (BATCH,))
        found, logits = model.head(pixels[batch].permute(0, 3, 1, 2) / 255)
        has_sign = scores[batch].amax(1, keepdim=True)
        box_loss = ((found - distances[batch]).abs() * has_sign).sum()
        class_loss = functional.binary_cross_entropy_with_logits(logits, scores[batch], reduction="sum")
        optimizer.zero_grad()
        ((2 * box_loss + class_loss) / has_sign.sum()).backward()
        optimizer.step()
        schedule.step()
    return model.to(memory_format=torch.contiguous_format).eval()


if __name__ == "__main__":
    prepare_torchvision()
    program = torch.onnx.export(
        train(), (torch.zeros(1, 3, HEIGHT, WIDTH),), input_names=["images"], output_names=["detections"]
    )
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    program.model.metadata_props["names"] = str(dict(enumerate(CLASSES)))
    program.save(Path(__file__).with_name("signs.onnx"))
