import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import onnxport
from detectors import COLOURS, assert_finds_the_squares, square_detector, squares, write_squares
from onnxport import OnnxportError
from onnxport.processing.boxes import box_iou, non_max_suppression
from onnxport.processing.regions import step_for_boxes
from onnxport.tasks.detection.agreement import box_agreement
from programs import python_results
from support import cli, run_onnx, sweep_except

DETECT = {"to": "onnx", "task": "detection"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return square_detector(tmp_path_factory.mktemp("detector") / "squares.onnx")


@pytest.fixture
def labelled(tmp_path):
    return write_squares(tmp_path / "set")


@pytest.fixture(scope="module")
def detector(model):
    model.with_name("classes.txt").write_text("\n".join(COLOURS))
    return onnxport.export(model, out=model.with_name("out"), classes=model.with_name("classes.txt"), **DETECT).path


def test_boxes_are_in_the_pixels_of_the_picture(detector, labelled, tmp_path):
    assert_finds_the_squares(detector)
    said = cli("run", detector, labelled["samples"] / "3.png", "-o", tmp_path / "found", "--crops").stdout
    written = json.loads((tmp_path / "found/3.boxes.json").read_text())["boxes"]
    assert sorted(box["name"] for box in written) == sorted(COLOURS[label] for label in squares(3)[1][:, 4])
    assert f"{written[0]['name']} {written[0]['score']:.2f}: " in said
    assert Image.open(tmp_path / "found/3.overlay.png").size == (192, 64)
    assert [max(Image.open(file).size) <= 34 for file in (tmp_path / "found/crops").iterdir()] == [True, True]

    (found,) = python_results(detector, labelled["samples"] / "3.png")
    np.testing.assert_allclose(found[:, :4], [box["box"] for box in written], atol=1e-3)


def test_without_the_task_it_is_exported_as_before_with_a_hint(model, out):
    result = onnxport.export(model, to="onnx", out=out, precision="fp16")
    assert (result.task, [port.name for port in result.outputs], result.inputs[0].preprocess) == ("tensors", ["y"], [])
    assert "Add --task detection" in result.advice[0]


def test_int8_cuts_the_head_off_and_is_judged_by_its_boxes(model, tmp_path, out):
    labelled = write_squares(tmp_path / "set", 32)
    result = onnxport.export(model, out=out, precision="int8", save_samples=True, **labelled, **DETECT)
    assert (result.verdict, result.budget.measure) == ("passed", "box agreement"), result.reason
    assert [port.name for port in result.outputs] == ["b16", "c16", "b32", "c32"]
    assert (result.checks[-1].subject, result.checks[-1].outputs[0].output) == ("tail", "y")
    assert result.accuracy.source == 1
    assert_finds_the_squares(out)
    assert onnxport.verify(out).verdict == onnxport.verify(model, out, samples=labelled["samples"]).verdict == "passed"
    page = (result.private_path / "report.html").read_text()
    assert ("A bug in onnxport" in page, page.count("<img")) == (False, 8)


def test_lost_scores_fail(tmp_path, labelled):
    end = "fewer = Sub(scores, scores)  y = Concat<axis=1>(boxes, fewer)"
    pair = square_detector(tmp_path / "a.onnx"), square_detector(tmp_path / "b.onnx", end)
    lost = onnxport.verify(*pair, task="detection", precision="int8", samples=labelled["samples"])
    assert (lost.verdict, lost.checks[0].outputs[0].agreement) == ("failed", 0)


def test_samples_without_objects_prove_nothing(model, tmp_path, out):
    np.save(tmp_path / "grey.npy", np.random.default_rng(0).integers(90, 120, (8, 64, 96, 3), np.uint8))
    result = onnxport.export(model, out=out, precision="int8", samples=tmp_path / "grey.npy", **DETECT)
    assert (result.verdict, "finds no box in" in result.reason) == ("inconclusive", True)


@pytest.mark.parametrize(("cap", "verdict"), [(1, "passed"), (0.249, "failed")])
def test_a_device_whose_scores_stay_under_the_threshold(model, labelled, tmp_path, out, cap, verdict):
    onnxport.export(model, out=out, samples=labelled["samples"], save_samples=True, **DETECT)
    (tmp_path / "board").mkdir()
    for file in out.glob("*.expected0.npy"):
        output = np.load(file)
        output[:, 4:] = np.minimum(output[:, 4:], cap) * 0.98
        np.save(tmp_path / "board" / file.name.replace("expected", "output"), output)
    assert onnxport.verify(out, device_outputs=tmp_path / "board", precision="int8").verdict == verdict


def test_agreement_counts_place_class_and_score_and_little_near_the_threshold():
    sure, faint = [10, 10, 50, 50, 0.9, 0], [60, 60, 90, 90, 0.26, 1]

    def agreement(*boxes):
        return box_agreement(np.float32([sure, faint]), np.float32(boxes).reshape(-1, 6), 0.25).value

    assert agreement(sure, faint) == 1
    assert agreement(sure) > 0.98
    assert agreement(faint) < 0.06
    assert agreement([10, 10, 50, 50, 0.9, 2], faint) < 0.03
    assert agreement([16, 10, 56, 50, 0.9, 0], faint) == pytest.approx(0.54, abs=0.02)
    assert agreement([10, 10, 50, 50, 0.6, 0], faint) == pytest.approx(0.7, abs=0.02)
    assert agreement(sure, faint, [0, 60, 30, 90, 0.9, 0]) == pytest.approx(2 / 3, abs=0.01)


@given(st.integers(0, 60) | st.sampled_from([400, 3000]), st.integers(0, 99))
def test_nms_is_opencvs(count, seed):
    import cv2

    random = np.random.default_rng(seed)
    boxes, scores = random.uniform(1, 40, (count, 4)), random.random((count, 3)).astype(np.float32)
    kept = cv2.dnn.NMSBoxesBatched(boxes.tolist(), scores.max(1).tolist(), scores.argmax(1).tolist(), 0.5, 0.4)
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    np.testing.assert_allclose(
        non_max_suppression(corners, scores, 0.5, 0.4, 300, False)[:, :4], corners[list(kept)[:300]], 1e-6
    )


def test_a_turned_face_is_aligned():
    points = np.array([[38.3, 51.7], [73.5, 51.5], [56.0, 71.7], [41.5, 92.4], [70.7, 92.2]])
    turned = np.column_stack([280 - 2 * points[:, 1], 2 * points[:, 0] + 10])
    picture = np.zeros((300, 300, 3), np.uint8)
    for x, y in turned.round().astype(int):
        picture[y - 3 : y + 4, x - 3 : x + 4] = 255
    face = step_for_boxes(16).cut(picture[None], np.array([0] * 6 + [*turned.ravel()]))[0]
    assert (face.shape, face[points[:, 1].astype(int), points[:, 0].astype(int)].min()) == ((112, 112, 3), 255)


def test_map_is_that_of_pycocotools_from_each_form_of_labels(model, detector, labelled, tmp_path, out):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    random, ids, annotations, found = np.random.default_rng(0), [9, 2, 5], [], []
    # Equal scores rank by picture: by id for pycocotools, and by file name here.
    image_ids = {seed: rank for rank, seed in enumerate(sorted(range(16), key=str))}
    onnxport.export(model, out=out, score_threshold=0.001, iou_threshold=0.65, **DETECT)
    with onnxport.load(out) as bundle:
        for seed in range(16):
            picture, true = squares(seed)
            true = true + np.pad(random.uniform(-4, 4, (2, 4)), ((0, 0), (0, 1)))
            true[0, 4] = true[0, 4] if seed % 5 else (true[0, 4] + 1) % 3
            rows = [(int(label), x1, y1, x2 - x1, y2 - y1) for x1, y1, x2, y2, label in true]
            lines = [f"{at} {(x + w / 2) / 192} {(y + h / 2) / 64} {w / 192} {h / 64}\r\n" for at, x, y, w, h in rows]
            (labelled["labels"] / f"{seed}.txt").write_text("\n".join(lines))
            annotations += [
                {"image_id": image_ids[seed], "category_id": ids[at], "bbox": box, "area": 1, "iscrowd": 0}
                for at, *box in rows
            ]
            result = bundle.run(picture)
            for box, score, label in zip(result.boxes.tolist(), result.scores.tolist(), result.labels, strict=True):
                sizes = [box[2] - box[0], box[3] - box[1]]
                found.append(
                    {"image_id": image_ids[seed], "category_id": ids[label], "bbox": box[:2] + sizes, "score": score}
                )
    coco = {
        "info": {},
        "images": [{"id": image_ids[seed], "file_name": f"{seed}.png"} for seed in range(16)],
        "categories": [{"id": key, "name": name.upper()} for key, name in zip(ids, COLOURS, strict=True)],
        "annotations": [each | {"id": number} for number, each in enumerate(annotations, 1)],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    (tmp_path / "data.yaml").write_text(f"val: images\nnames: {COLOURS}\n")
    truth = COCO(tmp_path / "coco.json")
    peer = COCOeval(truth, truth.loadRes(found), "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()
    for labels in (labelled["labels"], tmp_path / "coco.json", tmp_path / "data.yaml"):
        result = onnxport.evaluate(detector, samples=labelled["samples"], labels=labels)
        assert (result.metric, result.samples) == ("map", 16)
        assert 0.2 < result.value == pytest.approx(peer.stats[0], abs=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.1 0.1", "there is no class 3"),
        ("0 96 32 20 20", "not normalised"),
        ("0 0.5 0.5", "it has 2 numbers"),
    ],
)
def test_a_slip_in_a_label_file_is_named_with_its_line(detector, labelled, line, message):
    (labelled["labels"] / "2.txt").write_text(f"1 0,5 0,5 0,1 0,1\n{line}\n")
    with pytest.raises(OnnxportError, match=f"2.txt, line 2: .*{message}"):
        onnxport.evaluate(detector, **labelled)


TRAINED = {"yolov8n": 0.422, "yolov5n": 0.338, "yolox_nano": 0.341, "nanodet_m_320": 0.295, "fastestdet": 0.206}


@pytest.mark.parametrize("name", sweep_except(TRAINED, "fastestdet"))
def test_trained_detectors_reach_their_map(data, out, name):
    onnxport.export(data / f"models/{name}.onnx", out=out, verify=False, **DETECT)
    result = onnxport.evaluate(out, samples=data / "coco/images", labels=data / "coco/labels")
    assert result.value == pytest.approx(TRAINED[name], abs=0.01)


@pytest.mark.sweep
def test_an_end_to_end_detector_has_the_map_that_onnxruntime_and_pycocotools_give(data, out):
    import cv2
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    path, photos, true, found = data / "models/yolo26n.onnx", sorted((data / "coco/images").iterdir()), [], []
    for number, photo in enumerate(photos):
        pixels = cv2.imread(str(photo))[..., ::-1]
        size = np.array(pixels.shape[1::-1])
        ratio = 640 / size.max()
        width, height = np.rint(size * ratio).astype(int)
        left, top, canvas = (640 - width) // 2, (640 - height) // 2, np.full((640, 640, 3), 114, np.float32)
        canvas[top : top + height, left : left + width] = cv2.resize(pixels, (width, height))
        for *box, score, label in run_onnx(path, canvas.transpose(2, 0, 1)[None] / 255)[0][0]:
            low, high = ((np.reshape(box, (2, 2)) - (left, top)) / ratio).clip(0, size)
            found.append({"image_id": number, "category_id": int(label), "bbox": [*low, *high - low], "score": score})
        labels = data / f"coco/labels/{photo.stem}.txt"
        for label, *box in np.reshape(labels.read_text().split() if labels.exists() else [], (-1, 5)).astype(float):
            middle, sides = np.reshape(box, (2, 2)) * size
            true.append({"image_id": number, "category_id": int(label), "bbox": [*middle - sides / 2, *sides]})
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(len(photos))],
        "categories": [{"id": label} for label in range(80)],
        "annotations": [each | {"id": number, "area": 1, "iscrowd": 0} for number, each in enumerate(true, 1)],
    }
    truth.createIndex()
    peer = COCOeval(truth, truth.loadRes(found), "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()
    onnxport.export(path, out=out, verify=False, **DETECT)
    result = onnxport.evaluate(out, samples=data / "coco/images", labels=data / "coco/labels")
    print(f"mAP {result.value:.4f}, and {peer.stats[0]:.4f} from the peer")
    assert 0.4 < result.value == pytest.approx(peer.stats[0], abs=0.01)


@pytest.mark.parametrize(
    "name",
    sweep_except(
        [*TRAINED, "yolo26n", "yunet_n_dynamic", "ultraface_rfb_320"], "yolov8n", "nanodet_m_320", "yunet_n_dynamic"
    ),
)
def test_each_familys_head_comes_off_and_leaves_its_boxes(data, tmp_path, name):
    path, photo = data / f"models/{name}.onnx", data / "coco/images/000000001000.jpg"
    whole, cut = (
        onnxport.export(path, out=tmp_path / precision, precision=precision, verify=False, **DETECT)
        for precision in ("fp32", "fp16")
    )
    assert cut.postprocess[0].op.endswith("_head")
    expected, found = (onnxport.load(each.path).run(photo) for each in (whole, cut))
    assert len(expected.boxes) >= 3
    assert np.median(box_iou(expected.boxes, found.boxes).max(1)) > 0.98
    assert any(
        "--task detection" in line
        for line in onnxport.export(path, to="onnx", out=tmp_path / "plain", verify=False).advice
    )


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "options"), [("yunet_n_dynamic", {"shape": "320x320"}), ("ultraface_rfb_320", {})])
def test_face_detectors_in_int8_on_the_npu(data, out, name, options):
    settings = {"to": "rknn", "chip": "rk3588", "task": "detection", "recipe": "int8", "samples": data / "coco/images"}
    result = onnxport.export(data / f"models/{name}.onnx", out=out, **settings, **options)
    assert (result.verdict, result.files["model.rknn"].size < 2e6) == ("passed", True), result.reason
