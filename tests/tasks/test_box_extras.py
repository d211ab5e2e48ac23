"""Pose, instance masks and oriented boxes."""

import json
import tracemalloc
from functools import cache
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from applications import build, pattern_model, write_recipe
from PIL import ExifTags, Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shapely import Polygon

import onnxport
from detectors import CELLS, COLOURS, square_detector, squares, write_squares
from extra_heads import DETECTORS, POINTS, mask_detector, oriented_detector, pose_detector, true_points, write_labels
from onnxport import OnnxportError
from onnxport.core.running import Sample
from onnxport.formats.bundle import read_manifest
from onnxport.processing.instance_masks import make_masks
from onnxport.tasks import find_task
from onnxport.tasks.detection import head
from onnxport.tasks.detection.oriented.task import rotated_overlaps
from onnxport.tasks.parts import Metric
from programs import DRIVERS, PLAIN, STRICT, make, new_program, python_results, run_c, with_onnxruntime
from support import cli, sweep_except

POSE, MASKS, ORIENTED = DETECTORS
PARTS = {POSE: "keypoints", MASKS: "masks", ORIENTED: "polygons"}
TRAINED = {POSE: "yolo11n-pose", MASKS: "yolov8n-seg", ORIENTED: "yolo26n-obb"}
COUNT = 32
every_task = pytest.mark.parametrize("task", DETECTORS)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a folder with the task's model.onnx, images/, labels/, and its bundle in out/."""

    @cache
    def folder_of(task):
        folder = tmp_path_factory.mktemp(task)
        write_labels(task, write_squares(folder, COUNT)["labels"], COUNT)
        (folder / "classes.txt").write_text("\n".join(COLOURS))
        options = {"to": "onnx", "task": task, "classes": folder / "classes.txt", "verify": False}
        onnxport.export(DETECTORS[task](folder / "model.onnx"), out=folder / "out", **options)
        return folder

    return folder_of


def assert_finds_the_shapes(task, bundle):
    picture, boxes = squares(3)
    result = onnxport.load(bundle).run(picture)
    assert [part for part in PARTS.values() if getattr(result, part) is not None] == [PARTS[task]]
    in_order = getattr(result, PARTS[task])[np.argsort(result.boxes[:, 0])]
    for found, box in zip(in_order, boxes[np.argsort(boxes[:, 0])], strict=True):
        if task == MASKS:
            expected = np.zeros(picture.shape[:2], bool)
            expected[box[1] : box[1] + 16, box[0] : box[2]] = True
            assert (found.dtype, (found != expected).sum() <= 50) == (bool, True)
        else:
            np.testing.assert_allclose(found[:, :2], true_points(task, box), atol=0.8)


@pytest.mark.filterwarnings("ignore:__array__")
@every_task
def test_run_gives_prints_and_draws_the_answer(built, tmp_path, task):
    folder = built(task)
    assert_finds_the_shapes(task, folder / "out")
    said = cli("run", folder / "out", folder / "images/3.png", "-o", tmp_path, "--crops").stdout
    result = onnxport.load(folder / "out").run(folder / "images/3.png")
    first = json.loads((tmp_path / "3.boxes.json").read_text())["boxes"][0]
    written = coco_masks.decode(first["mask"]) if task == MASKS else first["keypoints" if task == POSE else "polygon"]
    np.testing.assert_allclose(written, getattr(result, PARTS[task])[0])
    assert f"{first['name']} {first['score']:.2f}: " in said
    assert (Image.open(tmp_path / "3.overlay.png").size, len([*(tmp_path / "crops").iterdir()])) == ((192, 64), 2)
    assert len(getattr(onnxport.load(folder / "out").run(np.zeros((9, 9, 3), np.uint8)), PARTS[task])) == 0


@every_task
def test_int8_cuts_the_head_off_and_is_judged_by_the_answer(built, out, task):
    folder = built(task)
    labelled = {"samples": folder / "images", "labels": folder / "labels"}
    result = onnxport.export(folder / "model.onnx", to="onnx", out=out, task=task, precision="int8", **labelled)
    assert (result.verdict, result.budget.measure) == ("passed", find_task(task).measure.title), result.reason
    assert [port.name for port in result.outputs][:6] == ["b16", "c16", "e16", "b32", "c32", "e32"]
    assert result.accuracy.metric == {POSE: "keypoint_map", MASKS: "mask_map", ORIENTED: "oriented_map"}[task]
    assert min(result.accuracy.source, result.accuracy.bundle) > 0.9
    assert_finds_the_shapes(task, out)
    page = (result.private_path / "report.html").read_text()
    assert ("A bug in onnxport" in page, page.count("<img")) == (False, 8)


CHANGES = {
    "points that rounding moved": (POSE, {"points": POINTS + 0.05}, "passed"),
    "shifted points": (POSE, {"points": POINTS + 1}, "failed"),
    "left and right swapped": (POSE, {"points": POINTS[[1, 0, 3, 2]]}, "failed"),
    "one wrong point": (POSE, {"points": POINTS * [[1], [1], [1], [-1]]}, "failed"),
    "one lost visibility": (POSE, {"visibility": [3, 3, 3, -3]}, "failed"),
    "weights that rounding moved": (MASKS, {"own_weights": (1.05, 7.9)}, "passed"),
    "a lost weight": (MASKS, {"own_weights": (1, 0)}, "failed"),
    "a weight of the wrong sign": (MASKS, {"own_weights": (1, -8)}, "failed"),
    "an angle that rounding moved": (ORIENTED, {"angle": 0.41}, "passed"),
    "the same boxes, a quarter turn on": (ORIENTED, {"angle": 0.4 + np.pi / 2}, "passed"),
    "mirrored angles": (ORIENTED, {"angle": -0.4}, "failed"),
    "lost angles": (ORIENTED, {"angle": 0}, "failed"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_right_boxes_do_not_hide_wrong_extras(built, tmp_path, change):
    task, settings, verdict = CHANGES[change]
    pair = built(task) / "model.onnx", DETECTORS[task](tmp_path / "changed.onnx", **settings)
    assert onnxport.verify(*pair, task=task, precision="int8", samples=built(task) / "images").verdict == verdict


@pytest.mark.parametrize(("count", "values"), [(4, 3), (6, 2), (1, 3), (1, 2)])
@pytest.mark.parametrize("in_shares", [False, True])
def test_the_graph_tells_keypoints_from_classes(tmp_path, out, count, values, in_shares):
    points = np.resize(POINTS, (count, 2))
    units = np.float32([96, 64, 96, 64, 1, 1, 1, *[96, 64, 1][:values] * count] if in_shares else [1])[:, None]
    model = pose_detector(tmp_path / "m.onnx", points, values, end="y = Div(table, units)", units=units)
    result = onnxport.export(model, to="onnx", out=out, task=POSE, precision="fp16", verify=False)
    assert result.postprocess[0].op == "pose_head"
    found = onnxport.load(out).run(squares(3)[0])
    middles = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
    np.testing.assert_allclose(found.keypoints[..., :2] - middles[:, None], [2 * points] * 2, atol=0.8)
    np.testing.assert_allclose(found.keypoints[..., 2], 0.95 if values == 3 else 1, atol=0.01)


def chosen_rows_in_shares(path):
    """A table of the best rows, from 0 to 1, whose keypoints no known head explains."""
    end = """best = ReduceMax<axes=[1]>(scores)  label = ArgMax<axis=1>(scores)  as_float = Cast<to=1>(label)
        scaled = Div(points, units)  kept = Clip(scaled, zero, one)  corners = Div(xyxy, sides_)
        all = Concat<axis=1>(corners, best, as_float, kept)  top, at = TopK<axis=2>(best, ten)
        places = Expand(at, wide)  picked = GatherElements<axis=2>(all, places)  y = Transpose<perm=[0,2,1]>(picked)"""
    constants = {"ten": [10], "wide": [1, 18, 10], "zero": np.float32(0.2), "one": np.float32(0.8)}
    units = {"units": np.float32([96, 64, 1] * 4)[:, None], "sides_": np.float32([96, 64] * 2)[:, None]}
    model = onnx.load(pose_detector(path, end=end, **constants | units))
    for dimension, size in zip(model.graph.output[0].type.tensor_type.shape.dim, (1, 10, 18), strict=True):
        dimension.dim_value = size
    return model


def test_two_readings_are_asked_about_unless_the_metadata_says(tmp_path, out):
    model, options = chosen_rows_in_shares(file := tmp_path / "m.onnx"), {"to": "onnx", "out": out, "task": POSE}
    onnx.save(model, file)
    with pytest.raises(OnnxportError, match="can be read in 2 ways") as asked:
        onnxport.export(file, **options)
    named = [line.split()[1] for line in asked.value.hint.splitlines()[1:]]
    assert named == [f"final:x1,y1,x2,y2,score,class,keypoints{shape}" for shape in ("4x3", "6x2")]
    assert onnxport.export(file, decoder=named[1], verify=False, **options).postprocess[-1].values == 2
    onnx.helper.set_model_props(model, {"task": "pose", "names": "{0: a, 1: b, 2: c}", "kpt_shape": "[4, 3]"})
    onnx.save(model, file)
    assert onnxport.export(file, verify=False, **options).postprocess[-1].values == 3


def test_an_angle_that_turns_the_other_way_is_not_taken_unasked(tmp_path, out):
    model = oriented_detector(tmp_path / "m.onnx", turn="x1 = Add(xc, ys)  y1 = Sub(yc, xs)")
    with pytest.raises(OnnxportError, match="which the graph does not confirm"):
        onnxport.export(model, to="onnx", out=out, task=ORIENTED)


def test_prototypes_may_have_their_channels_last(tmp_path, out):
    model = mask_detector(tmp_path / "m.onnx", is_nhwc=True)
    onnxport.export(model, to="onnx", out=out, task=MASKS, precision="fp16", verify=False)
    assert_finds_the_shapes(MASKS, out)


def test_a_head_whose_constants_were_quantised_is_cut_off_too(built, tmp_path, out):
    model = onnx.load(built(POSE) / "model.onnx")
    for tensor in model.graph.initializer:
        if tensor.name in ("steps", "centers", "strides"):
            values = onnx.numpy_helper.to_array(tensor)
            step = values.max() / 127
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.rint(values / step) * step, tensor.name))
    onnx.save(model, tmp_path / "m.onnx")
    options = {"task": POSE, "precision": "fp16", "samples": built(POSE) / "images"}
    result = onnxport.export(tmp_path / "m.onnx", to="onnx", out=out, **options)
    assert (result.verdict, result.checks[-1].subject) == ("passed", "tail")
    assert result.postprocess[0].rounded[1] == pytest.approx([16.126, 32], abs=1e-3)


@pytest.mark.parametrize(("task", "stated"), [(POSE, "pose"), (MASKS, "segment"), (ORIENTED, "obb")])
def test_the_metadata_is_enough_and_tensors_stay_on_request(built, tmp_path, out, task, stated):
    model = onnx.load(built(task) / "model.onnx")
    model.metadata_props.add(key="task", value=stated)
    onnx.save(model, tmp_path / "m.onnx")
    photo = built(task) / "images/3.png"
    for named, expected in (("tensors", "tensors"), (None, task)):
        result = onnxport.export(tmp_path / "m.onnx", to="onnx", out=out, task=named, samples=photo)
        assert (result.task, result.verdict) == (expected, "passed")
        assert onnxport.verify(tmp_path / "m.onnx", out, samples=photo).verdict == "passed"
    assert_finds_the_shapes(task, out)


def test_a_stated_head_is_recognised_once_and_a_later_error_does_not_drop_it(built, tmp_path, out, monkeypatch):
    model = onnx.load(built(POSE) / "model.onnx")
    model.metadata_props.add(key="task", value="pose")
    onnx.save(model, tmp_path / "m.onnx")
    recognise = Mock(wraps=head.recognise)
    monkeypatch.setattr(head, "recognise", recognise)
    assert onnxport.export(tmp_path / "m.onnx", to="onnx", out=out, verify=False).task == POSE
    assert recognise.call_count == 1

    monkeypatch.setattr(head, "cut_head", Mock(side_effect=OnnxportError("The head cannot be cut.", "")))
    with pytest.raises(OnnxportError, match="cannot be cut"):
        onnxport.export(tmp_path / "m.onnx", to="onnx", out=out, precision="fp16", verify=False)


def test_a_pillow_image_is_turned_upright_as_its_file_is(built, tmp_path):
    turned = Image.fromarray(squares(3)[0]).transpose(Image.Transpose.ROTATE_90)
    exif = turned.getexif()
    exif[ExifTags.Base.Orientation] = 6
    turned.save(tmp_path / "a.png", exif=exif)
    with onnxport.load(built(POSE) / "out") as bundle, Image.open(tmp_path / "a.png") as image:
        np.testing.assert_array_equal(bundle.run(image).keypoints, bundle.run(squares(3)[0]).keypoints)


def test_the_wrong_task_names_the_right_one(built, tmp_path, out):
    models = {task: built(task) / "model.onnx" for task in DETECTORS}
    models["detection"] = square_detector(tmp_path / "plain.onnx", outputs=f"float[1,7,{CELLS}] y")
    for own, model in models.items():
        for other in models.keys() - {own}:
            with pytest.raises(OnnxportError, match=f"--task {other} does not fit") as refusal:
                onnxport.export(model, to="onnx", out=out, task=other)
            assert refusal.value.hint == f"Give --task {own}."


def random_object(task, random, label):
    """An annotation of COCO's for a picture of 192x64. Some are crowds, and some have no keypoints."""
    corner, sides = random.uniform(0, (150, 30)), random.uniform(12, 34, 2)
    own = {"category_id": label, "bbox": [*corner, *sides], "area": sides.prod() * 0.6}
    own["iscrowd"] = int(random.random() < 0.15)
    if task == POSE:
        flags = random.integers(0, 3, 17) * (random.random() < 0.8)
        points = np.column_stack([corner + random.random((17, 2)) * sides, flags])
        return own | {"keypoints": points.ravel().tolist(), "num_keypoints": int((flags > 0).sum())}
    turns = np.exp(1j * np.sort(random.uniform(0, 2 * np.pi, (2, 9))))
    polygons = (corner + sides * (1 + np.stack([turns.real, turns.imag], 2)) / 2).reshape(2, -1).tolist()
    rle = coco_masks.merge(coco_masks.frPyObjects(polygons, 64, 192))
    edges = np.flatnonzero(np.diff(coco_masks.decode(rle).ravel("F"), prepend=0, append=2))
    forms = [polygons, rle | {"counts": rle["counts"].decode()}, rle | {"counts": np.diff(edges, prepend=0).tolist()}]
    return own | {"segmentation": forms[random.integers(3)]}


def rows_near(task, truth, annotations, random):
    """An answer with several guesses at each object."""
    rows = []
    for annotation in annotations * (12 if task == POSE else 3):
        x, y, width, height = annotation["bbox"]
        if task == POSE:
            extras = np.ravel(annotation["keypoints"]) + random.normal(0, random.uniform(0.3, 3), 51)
        else:
            mask = np.roll(truth.annToMask(annotation), random.integers(-2, 3, 2), (0, 1))
            lines, columns = np.nonzero(np.diff(mask, axis=1, prepend=0, append=0))
            spans = np.column_stack([lines[::2], columns[::2], columns[1::2]]).ravel()
            extras = [64, 192, *spans, *[0] * (900 - len(spans))]
        rows.append([x, y, x + width, y + height, random.random(), annotation["category_id"], *extras])
    return np.float32(sorted(rows, key=lambda row: -row[4]))


@pytest.mark.filterwarnings("ignore:__array__")
@pytest.mark.parametrize(("task", "kind"), [(POSE, "keypoints"), (MASKS, "segm")])
def test_the_metric_is_that_of_pycocotools(built, tmp_path, task, kind):
    random, folder = np.random.default_rng(0), built(task)
    objects = [random_object(task, random, at % 2) | {"id": at + 1, "image_id": at // 4} for at in range(4 * COUNT)]
    images = [{"id": at, "file_name": f"{at}.png", "width": 192, "height": 64} for at in range(COUNT)]
    categories = [{"id": at, "name": name} for at, name in enumerate(COLOURS)]
    file = tmp_path / "coco.json"
    file.write_text(json.dumps({"info": {}, "images": images, "annotations": objects, "categories": categories}))
    interface, truth = read_manifest(folder / "out").program.interface, COCO(file)
    if task == POSE:
        interface.postprocess[0] = interface.postprocess[0].model_copy(update={"extras": [1] * 51})
    metric = find_task(task).metric(interface.outputs[0], interface)
    samples = [Sample(str(at), {}, file=folder / f"images/{at}.png") for at in range(COUNT)]
    grades, found = {}, []
    for name, label in metric.read_labels(file, samples, print).items():
        rows = rows_near(task, truth, truth.imgToAnns[int(name)], random)
        result = find_task(task).result.of_answer(name, rows, interface.outputs[0])
        grades[name] = metric.grade(label, result)
        for box in result.summary().json["boxes"]:
            own = {"keypoints": np.ravel(box["keypoints"]).tolist()} if task == POSE else {"segmentation": box["mask"]}
            found.append({"image_id": int(name), "category_id": box["label"], "score": box["score"]} | own)
    evaluation = COCOeval(truth, truth.loadRes(found), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    score = metric.score(grades)
    assert [score.value, score.metrics.map50, score.metrics.map75] == pytest.approx(evaluation.stats[:3], abs=1e-9)
    assert 0.1 < score.value < 0.9
    counts = random.multinomial(COUNT, [1 / COUNT] * COUNT, 2).astype(float)
    np.testing.assert_allclose(metric.resampling(grades)(counts), Metric.resampling(metric, grades)(counts), atol=0.01)


def test_the_rotated_overlap_is_that_of_shapely():
    random = np.random.default_rng(0)
    square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    found = square @ random.normal(0, 5, (30, 2, 2)) + random.uniform(0, 20, (30, 1, 2))
    others = np.concatenate([found[:5], 4 * square + random.normal(0, 0.7, (20, 4, 2)) + 10])
    shapes = [[*map(Polygon, each)] for each in (found, others)]
    expected = [[a.intersection(b).area / a.union(b).area for b in shapes[1]] for a in shapes[0]]
    np.testing.assert_allclose(rotated_overlaps(found, others), expected, atol=1e-9)


def test_masks_of_a_large_photo_take_little_memory():
    """As booleans, these would take 240 MB."""
    prototypes = np.float32([np.hypot(*np.indices((40, 40)) - 20) < 15]) - 0.5
    detections = np.float32([[0, 0, 160, 160, 0.9, 0, 1]] * 20)
    tracemalloc.start()
    rows = make_masks(detections, prototypes, np.array([20, 0, 120, 160]), (3000, 4000), (160, 160))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(rows), peak < 20e6) == (20, True)


def assert_the_programs_agree(task, bundle, picture):
    """The generated Python, and the typed result of the C library, give what `run` gives."""
    expected, folder = onnxport.load(bundle).run(picture), new_program(bundle, "c")
    (folder / "driver.mk").write_text(
        f"include Makefile\ndriver: library\n\t$(CC) $(FLAGS) -D{PARTS[task].upper()} {DRIVERS}/extras.c libmodel.a "
        "$(RUNTIME_LIBS) -lm -pthread -o driver\n"
    )
    said = make(folder, "-f", "driver.mk", "selftest", "driver", with_onnxruntime(), flags=f"{STRICT} {PLAIN}")
    assert "The self-test passed." in said
    assert len(np.load(folder / "selftest/result0.npy")) > 0
    (pixels := np.asarray(Image.open(picture).convert("RGB"))).tofile(folder / "frame")
    lines = run_c(folder, bundle, "frame", *pixels.shape[1::-1], program="./driver").stdout.splitlines()
    assert len(lines) == len(expected.scores) > 1
    for at, line in enumerate(lines):
        label, score, *numbers = map(float, line.split())
        assert (label, score) == (expected.labels[at], pytest.approx(expected.scores[at], abs=1e-4))
        if task == MASKS:
            mask = np.zeros(pixels.shape[:2], bool)
            for y, start, end in np.reshape(numbers, (-1, 3)).astype(int):
                mask[y, start:end] = True
            assert (mask != expected.masks[at]).sum() <= 2
        else:
            np.testing.assert_allclose(numbers, getattr(expected, PARTS[task])[at].ravel(), atol=0.02)
    np.testing.assert_allclose(python_results(bundle, picture)[0], expected.rows, atol=0.02)


@pytest.mark.parametrize("task", sweep_except(DETECTORS, MASKS))
def test_generated_programs(built, task):
    assert_the_programs_agree(task, built(task) / "out", built(task) / "images/3.png")


@pytest.mark.parametrize("task", sweep_except(DETECTORS, ORIENTED))
def test_the_first_stage_of_an_application(built, tmp_path, task):
    DETECTORS[task](tmp_path / "detector.onnx")
    pattern_model(tmp_path / "pattern.onnx")
    recipe = write_recipe(tmp_path, data=f'samples = "{built(task) / "images"}"') / "onnxport.toml"
    recipe.write_text(recipe.read_text().replace('"detection"', f'"{task}"'))
    build(tmp_path)
    manifest = read_manifest(tmp_path / "door")
    assert manifest.verdict == "passed", manifest.reason
    assert ('"straighten"' in manifest.model_dump_json()) == (task == ORIENTED)
    result = onnxport.load(tmp_path / "door").run(built(task) / "images/3.png")
    assert (len(getattr(result, PARTS[task])), result.embeddings.shape) == (2, (2, 24))
    np.testing.assert_allclose(python_results(tmp_path / "door", built(task) / "images/3.png")[0], result.rows)
    assert "passed" in make(new_program(tmp_path / "door", "c"), "selftest", flags=PLAIN)


@pytest.mark.sweep
@pytest.mark.parametrize(("task", "file", "expected"), [(POSE, "person_keypoints", 0.41), (MASKS, "instances", 0.253)])
def test_trained_models_reach_their_map(data, out, task, file, expected):
    onnxport.export(data / f"models/{TRAINED[task]}.onnx", to="onnx", out=out, task=task, verify=False)
    labelled = {"samples": data / "coco-people/images", "labels": data / f"coco-people/{file}_val2017.json"}
    assert onnxport.evaluate(out, **labelled).value == pytest.approx(expected, abs=0.015)


@pytest.mark.sweep
def test_a_trained_model_finds_the_vehicles(data, out):
    onnxport.export(data / f"models/{TRAINED[ORIENTED]}.onnx", to="onnx", out=out, task=ORIENTED, verify=False)
    found = [*map(Polygon, onnxport.load(out).run(data / "dota/P1888.png").polygons)]
    true = [*map(Polygon, np.loadtxt(data / "dota/P1888.txt", skiprows=2, usecols=range(8)).reshape(-1, 4, 2))]
    assert sum(any(a.intersection(b).area >= 0.5 * a.union(b).area for b in found) for a in true) >= 60


@pytest.mark.sweep
@every_task
def test_generated_programs_on_a_photo(data, tmp_path, out, task):
    onnxport.export(data / f"models/{TRAINED[task]}.onnx", to="onnx", out=out, task=task, verify=False)
    photo = "dota/P1888.png" if task == ORIENTED else "coco/images/000000001000.jpg"
    Image.open(data / photo).save(tmp_path / "photo.png")
    assert_the_programs_agree(task, out, tmp_path / "photo.png")
