"""Ultralytics' own exports give the answers that the ultralytics package predicts from their checkpoint."""

import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import pytest

import onnxport
import ultralytics_exports
from support import environment, operators
from ultralytics_exports import HEADS, IOU_THRESHOLD, PICTURES, SCORE_THRESHOLD, file_stem

pytestmark = pytest.mark.sweep
FILES = [(model, head, half) for model, heads in HEADS.items() for head in heads for half in (False, True)]
every_file = pytest.mark.parametrize(("model", "head", "half"), FILES, ids=[file_stem(*each) for each in FILES])
IN_FP32 = {"pixels": 0.05, "score": 0.001}
IN_FP16 = {"pixels": 2.0, "score": 0.03}
EDGE = 8
"""Half a prototype's cell. There, `retina_masks` repeats the last cell, and we blend it with the padding's."""
TASKS = {"pose": "pose", "seg": "instance-segmentation", "obb": "oriented-detection"}


@pytest.fixture(scope="module")
def exports_of(tmp_path_factory):
    """Gives the folder with a model's files, which are made when a test first needs them."""

    @cache
    def made(model):
        folder = tmp_path_factory.mktemp(model)
        command = [sys.executable, ultralytics_exports.__file__, model, folder]
        done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return folder

    return made


def export(folder, model, head, half, out, precision, file=None):
    has_nms = head != "end2end" and not model.startswith("rtdetr")  # Otherwise Ultralytics ignores its `iou`.
    result = onnxport.export(
        file or folder / f"{file_stem(model, head, half)}.onnx",
        to="onnx",
        out=out,
        task=TASKS.get(model.split("-")[-1], "detection"),
        precision=precision,
        samples=folder / "pictures",
        score_threshold=SCORE_THRESHOLD,
        **({"iou_threshold": IOU_THRESHOLD} if has_nms else {}),
    )
    assert result.verdict == "passed", result.reason
    return result


def are_same(boxes, others, pixels, score):
    """For each pair of rows of x1, y1, x2, y2, score and class."""
    return (np.abs(boxes[:, None] - others[None]) <= [pixels, pixels, pixels, pixels, score, 0]).all(2)


def matches(boxes, others, pixels, score):
    return are_same(boxes, others, pixels, score).sum(1)


def assert_has_the_extras(result, saved, name, found, pixels, score):
    pairs = np.argwhere(are_same(found, saved[name], pixels, score))
    assert len(pairs) >= 5
    for part in (key.split()[1] for key in saved if key.startswith(f"{name} ")):
        ours, theirs = getattr(result, part)[pairs[:, 0]], saved[f"{name} {part}"][pairs[:, 1]]
        if part == "keypoints":
            assert (np.abs(ours[..., : theirs.shape[2]] - theirs) <= [pixels, pixels, score][: theirs.shape[2]]).all()
        elif part == "polygons":  # Its corners start elsewhere.
            assert np.abs(ours[:, :, None] - theirs[:, None]).max(3).min(1).max() <= pixels
        else:
            assert (ours != theirs)[:, EDGE:-EDGE, EDGE:-EDGE].sum() <= score * theirs.sum()


def assert_gives_the_boxes(bundle_folder, folder, model, head, half, tolerance):
    from_checkpoint = np.load(folder / f"{model}_{head}.boxes.npz")
    from_half_file = np.load(folder / f"{file_stem(model, head, True)}.boxes.npz")
    # An NMS in fp16 rounds its overlaps, so Ultralytics itself keeps slightly other boxes from such a file.
    from_file = from_half_file if head == "nms" and half else from_checkpoint
    # Weights in fp16 move a random network's keypoints by more than the tolerance, in Ultralytics too.
    with_extras = from_half_file if tolerance == IN_FP16 else from_checkpoint
    certain = SCORE_THRESHOLD + tolerance["score"]
    with onnxport.load(bundle_folder) as bundle:
        for name in PICTURES:
            result, expected, also = bundle.run(folder / f"pictures/{name}.png"), from_checkpoint[name], from_file[name]
            found = np.column_stack([result.boxes, result.scores, result.labels])
            if model.startswith("rtdetr"):  # Ultralytics clips only YOLO's boxes to the picture.
                for boxes in (found, expected, also):
                    boxes[:, :4] = boxes[:, :4].clip(0, result.picture_size[::-1] * 2)
            required = expected[(expected[:, 4] > certain) & (matches(expected, also, **tolerance) > 0)]
            if result.masks is not None:  # A box is dropped where its mask is empty.
                required = required[(required[:, 2:4] - required[:, :2] > EDGE).all(1)]
            assert np.count_nonzero(required[:, 4] > 0.5) >= 5
            missing = required[matches(required, found, **tolerance) != matches(required, expected, **tolerance)]
            assert missing.tolist() == [], f"{name}: missing or repeated"
            is_known = matches(found, np.concatenate([expected, also]), **tolerance) > 0
            assert found[(found[:, 4] > certain) & ~is_known].tolist() == [], f"{name}: surplus"
            assert_has_the_extras(result, with_extras, name, found, **tolerance)


@every_file
def test_the_fp32_build_gives_the_boxes_of_ultralytics(exports_of, out, model, head, half):
    folder = exports_of(model)
    source = operators(folder / f"{file_stem(model, head, half)}.onnx")
    spells_out_nms = head == "nms" and model.endswith("obb")  # ONNX has no operator for turned boxes.
    assert ("NonMaxSuppression" in source) == (head == "nms" and not spells_out_nms)
    assert ("TopK" in source) == (head == "end2end" or model.startswith("rtdetr") or spells_out_nms)
    export(folder, model, head, half, out, "fp32")
    assert_gives_the_boxes(out, folder, model, head, half, IN_FP16 if half else IN_FP32)


@every_file
def test_the_fp16_build_leaves_the_head_to_the_host(exports_of, out, model, head, half):
    folder = exports_of(model)
    result = export(folder, model, head, half, out, "fp16")
    assert_gives_the_boxes(out, folder, model, head, half, IN_FP16)
    if not model.startswith("rtdetr"):  # Its decoder is a transformer, which no processing step replaces.
        assert "cut-head" in [step.name for step in result.steps]
        assert not {"TopK", "NonMaxSuppression"} & set(operators(out / result.target.file))


@pytest.mark.parametrize(("model", "head"), [each[:2] for each in FILES if each[0].split("-")[-1] in TASKS][::2])
def test_extras_are_read_without_the_metadata(exports_of, tmp_path, out, model, head):
    folder = exports_of(model)
    bare = onnx.load(folder / f"{file_stem(model, head, False)}.onnx")
    del bare.metadata_props[:]
    onnx.save(bare, tmp_path / "bare.onnx")
    export(folder, model, head, False, out, "fp32", tmp_path / "bare.onnx")
    assert_gives_the_boxes(out, folder, model, head, False, IN_FP32)
