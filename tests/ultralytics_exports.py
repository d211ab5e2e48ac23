"""Ultralytics' own ONNX exports of a detector with random weights, and the boxes that it predicts with that detector.

    python ultralytics_exports.py MODEL FOLDER

This is a program of its own because importing ultralytics patches torch, Pillow and OpenCV for the whole process.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image

from onnxport.sources.torchvision_ops import prepare_torchvision

SIZE, SCORE_THRESHOLD, IOU_THRESHOLD = 160, 0.25, 0.7
HEADS = {
    "yolov8n": ("plain", "nms"),
    "yolo11n": ("plain", "nms"),
    "yolo26n": ("plain", "nms", "end2end"),
    "rtdetr-l": ("plain",),
    "yolo11n-pose": ("plain", "nms"),
    "yolo26n-pose": ("plain", "end2end"),
    "yolov8n-seg": ("plain", "nms"),
    "yolo26n-seg": ("plain", "end2end"),
    "yolov8n-obb": ("plain", "nms"),
    "yolo26n-obb": ("plain", "end2end"),
}
"""Ultralytics ignores `end2end` for a model without a one-to-one head, and `nms` for one that needs no NMS."""
PICTURES = ("wide", "tall")
_CHANGES = {"yolo11n-pose": {"nc": 3, "kpt_shape": [6, 2]}, "yolo26n-pose": {"nc": 2, "kpt_shape": [4, 3]}}
"""Twelve columns each, which could be either form of keypoints."""
_CONFIDENT_PER_PICTURE = 8


def file_stem(model, head, half):
    return f"{model}_{head}_{'half' if half else 'float'}"


def import_offline(config_folder):
    """ultralytics, kept from sending, downloading or installing anything, and from the user's settings."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=config_folder)
    prepare_torchvision()
    import ultralytics

    ultralytics.settings.update(sync=False)
    assert not ultralytics.utils.ONLINE
    assert not ultralytics.utils.AUTOINSTALL
    return ultralytics


def supply_nms():
    """torchvision's compiled NMS does not load beside a CPU build of torch. Ultralytics has the same in Python."""
    import torchvision
    from ultralytics.utils.nms import TorchNMS

    if torchvision.extension._has_ops():
        return
    torch.library.impl("torchvision::nms", "cpu", TorchNMS.nms)
    torchvision.ops.nms = torch.ops.torchvision.nms


def write_pictures(folder):
    """640x480 and 480x640, in blocks of 4x4 pixels. A letterbox or a stretch to `SIZE` then rounds no pixel.

    OpenCV rounds halves up and NumPy to even, and that one grey level moves a random network's scores by 0.03.
    """
    folder.mkdir(parents=True, exist_ok=True)
    photos = [(skimage.data.coffee(), SIZE, SIZE * 3 // 4), (skimage.data.astronaut(), SIZE * 3 // 4, SIZE)]
    for name, (photo, width, height) in zip(PICTURES, photos, strict=True):
        small = Image.fromarray(photo).resize((width, height))
        small.resize((4 * width, 4 * height), Image.Resampling.NEAREST).save(folder / f"{name}.png")
    return [folder / f"{name}.png" for name in PICTURES]


def training_batch(files, letterboxed):
    """The test pictures as the model gets them, and crops of other photos."""
    from ultralytics.data.augment import LetterBox

    fit, random = LetterBox(SIZE, scale_fill=not letterboxed), np.random.default_rng(0)
    pictures = [np.asarray(Image.open(file)) for file in files]
    for photo in (skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()):
        for top, left, height, width in random.integers([0, 0, 120, 120], [80, 150, 220, 300], (4, 4)):
            pictures.append(photo[top : top + height, left : left + width])
    return torch.from_numpy(np.stack([fit(image=each) for each in pictures])).permute(0, 3, 1, 2) / 255


def take_batch_statistics(network, batch):
    """Without them the signal dies out, and the outputs are the head's biases whatever the picture is."""
    network.eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.momentum = None
            # Mostly on the linear side of the activation, or a deep random network blows rounding errors up.
            layer.weight.fill_(0.5)
            layer.bias.fill_(1.0)
            layer.train()
    network(batch)
    network.eval()


def outputs_of(layers, network, batch):
    """What each layer gives when the network runs on the batch."""
    seen = {}
    hooks = [layer.register_forward_hook(lambda own, _, output: seen.update({own: output})) for layer in layers]
    network(batch)
    for hook in hooks:
        hook.remove()
    return [seen[layer] for layer in layers]


def standardize(layers, network, batch, mean, std):
    """Rescale each layer so that each of its channels has this mean and standard deviation on the batch."""
    for layer, output in zip(layers, outputs_of(layers, network, batch), strict=True):
        channels = output.movedim(1 if isinstance(layer, torch.nn.Conv2d) else -1, 0).flatten(1)
        gain = std / channels.std(1)
        layer.weight *= gain.reshape(-1, *[1] * (layer.weight.ndim - 1))
        layer.bias.copy_((layer.bias - channels.mean(1)) * gain + mean)


def make_confident(class_layers, network, batch):
    """Shift the class logits so that a few in each test picture are above a score of 0.5."""
    standardize(class_layers, network, batch, mean=0, std=3)
    logits = torch.cat([each.flatten(1) for each in outputs_of(class_layers, network, batch[: len(PICTURES)])], 1)
    shift = logits.topk(_CONFIDENT_PER_PICTURE).values[:, -1].min()
    for layer in class_layers:
        layer.bias -= shift


def adjust_yolo(network, batch):
    head = network.model[-1]
    for branch in [head.one2many, head.one2one] if hasattr(head, "one2one_cv2") else [head.one2many]:
        box_layers = [level[-1] for level in branch["box_head"]]
        class_layers = [level[-1] for level in branch["cls_head"]]
        for layer in (*box_layers, *class_layers):  # YOLO26's second head starts as a copy of its first.
            layer.reset_parameters()
        if head.reg_max == 1:  # Distances in cells, which must stay above zero.
            standardize(box_layers, network, batch, mean=2.5, std=0.3)
        else:  # Logits of distances, of which the short ones are likelier.
            standardize(box_layers, network, batch, mean=-0.5 * torch.arange(head.reg_max).repeat(4), std=1)
        make_confident(class_layers, network, batch)
        for name in ("kpts_head", "pose_head", "mask_head", "angle_head"):
            if name in branch:
                layers = [level if isinstance(level, torch.nn.Conv2d) else level[-1] for level in branch[name]]
                # The gain blows rounding errors up, and an angle has only one channel to hold them against.
                mean, std = (0.5, 0.4) if name == "angle_head" else (0, 0.7)
                standardize(layers, network, batch, mean, std)
                break


def adjust_rtdetr(network, batch):
    head = network.model[-1]
    for boxes in (head.enc_bbox_head, *head.dec_bbox_head):  # They start at zero, which gives the anchors.
        boxes.layers[-1].weight.normal_(std=0.05)
    make_confident([head.dec_score_head[-1]], network, batch)


def random_detector(ultralytics, name, pictures, file):
    """Writes the checkpoint, and returns the class that opens it."""
    is_detr = name.startswith("rtdetr")
    kind = ultralytics.RTDETR if is_detr else ultralytics.YOLO
    torch.manual_seed(0)
    config = file.with_suffix(".yaml")
    ultralytics.utils.YAML.save(config, ultralytics.nn.tasks.yaml_model_load(config.name) | _CHANGES.get(name, {}))
    model, batch = kind(config), training_batch(pictures, letterboxed=not is_detr)
    with torch.no_grad():
        take_batch_statistics(model.model, batch)
        (adjust_rtdetr if is_detr else adjust_yolo)(model.model, batch)
    model.save(file)
    return kind


def save_boxes(model, pictures, settings, file):
    """Rows of x1, y1, x2, y2, score and class, and any keypoints, masks or corners.

    Without `rect`, a checkpoint gets the same square as a file does. `retina_masks` gives masks at the picture's size.
    """
    arrays = {}
    for picture in pictures:
        (found,), name = model.predict(picture, rect=False, retina_masks=True, **settings), picture.stem
        if found.obb is None:
            arrays[name] = found.boxes.data
        else:
            arrays[name] = torch.column_stack([found.obb.xyxy, found.obb.conf, found.obb.cls])
            arrays[f"{name} polygons"] = found.obb.xyxyxyxy
        for part in ("keypoints", "masks"):
            if getattr(found, part) is not None:
                arrays[f"{name} {part}"] = getattr(found, part).data
    np.savez_compressed(file, **{name: array.numpy() for name, array in arrays.items()})


def main(name, folder, config_folder):
    ultralytics = import_offline(config_folder)
    supply_nms()
    pictures, checkpoint = write_pictures(folder / "pictures"), folder / f"{name}.pt"
    kind = random_detector(ultralytics, name, pictures, checkpoint)
    for head in HEADS[name]:
        settings = {"imgsz": SIZE, "conf": SCORE_THRESHOLD, "iou": IOU_THRESHOLD, "device": "cpu"}
        settings |= {"plain": {}, "nms": {"nms": True}, "end2end": {"end2end": True}}[head]
        save_boxes(kind(checkpoint), pictures, settings, folder / f"{name}_{head}.boxes.npz")
        for half in (False, True):
            exported = Path(kind(checkpoint).export(format="onnx", half=half, **settings))
            file = exported.rename(folder / f"{file_stem(name, head, half)}.onnx")
            if half:
                save_boxes(kind(file), pictures, settings, file.with_suffix(".boxes.npz"))
    checkpoint.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as config:
        main(sys.argv[1], Path(sys.argv[2]), config)
