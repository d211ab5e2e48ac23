"""Random cases for each processing step: its calls, and the values that they start from."""

from dataclasses import dataclass, field
from itertools import cycle
from typing import get_args

import numpy as np

from onnxport.codegen.deployment import require_size, restore_pixels
from onnxport.processing import (
    Call,
    Cast,
    ChannelOrder,
    L2Normalize,
    Layout,
    Normalize,
    Reshape,
    calls_of,
    heads,
    image,
    segmentation,
    tensor,
)
from onnxport.processing import decoders as decode
from onnxport.processing.boxes import CANDIDATES, CLASS_SCORES, NonMaxSuppression, RestoreBoxes
from onnxport.processing.instance_masks import MakeMasks, TakePrototypes
from onnxport.processing.keypoints import RestoreKeypoints
from onnxport.processing.lidar_boxes import DecodeAnchors, DecodeCentres, RotatedNms
from onnxport.processing.loops import carry_state, copy_of, join_rows, stack_rows, zeros
from onnxport.processing.oriented_boxes import OrientedNms, RestoreCorners
from onnxport.processing.points import PadPillars, Pillarize, ScatterPillars, SwapMapAxes, Voxelize
from onnxport.processing.regions import PICTURE, AlignFace, CropBox, Straighten
from onnxport.processing.speech import DecodeCtc, Standardize
from onnxport.processing.streams import all_chunks, next_chunks
from onnxport.processing.text_lines import FRAMES, DecodeLine, FitLine, ReadInWindows
from onnxport.processing.text_regions import FindRegions, ResizeToMultiple, RestoreRegions
from onnxport.processing.voice import SEGMENTS, FindSpeech
from onnxport.tasks.speech.results import transcribe_in_pieces


@dataclass
class Case:
    values: dict
    calls: list
    results: list = field(default_factory=list)
    scales: dict = field(default_factory=dict)
    """The scale and the zero point of the values that are quantised."""

    def __post_init__(self):
        self.results = self.results or list(self.calls[-1].gives)


class Dice:
    """Hypothesis draws the sizes, where it tries the edges. The settings and the many values come from a seed."""

    def __init__(self, picks, seed):
        self._picks, self.random = cycle(picks), np.random.default_rng(seed)

    def size(self, low=1, high=23):
        return low + next(self._picks) % (high - low + 1)

    def one_of(self, *choices):
        return choices[self.random.integers(len(choices))]

    def flip(self):
        return self.one_of(False, True)

    def normal(self, *shape, mean=0.0, spread=1.0):
        return self.random.normal(mean, spread, shape).astype(np.float32)

    def shares(self, *shape):
        """Few different ones, so that scores tie exactly, and none are apart by rounding alone."""
        return (self.random.integers(0, 64, shape) / 64).astype(np.float32)

    def pixels(self, most=40, batch=None):
        shape = (batch or self.size(1, 2), self.size(1, most), self.size(1, most), 3)
        return self.random.integers(0, 256, shape, np.uint8)


def of_steps(value, *steps):
    return Case({"x": value}, calls_of(steps, "x", "y"))


def fit_step(dice):
    size = {"height": dice.size(), "width": dice.size()}
    letterbox = image.Letterbox(**size, centered=dice.flip(), pad_value=dice.size(0, 255))
    return dice.one_of(image.Resize(**size), letterbox, image.CenterCrop(**size))


def pictures(dice):
    pixels, order = dice.pixels().astype(dice.one_of("uint8", "float32")), dice.one_of("rgb", "bgr", "grey")
    count = 1 if order == "grey" else dice.one_of(1, 3)
    normalize = Normalize(mean=[120.5, 3, 99][:count], std=[58.4, 1, 255][:count])
    steps = [fit_step(dice), ChannelOrder(order=order), normalize, Layout(layout="NCHW")]
    case = of_steps(pixels, *steps[: dice.size(1, 4)])
    return Case(case.values, [*case.calls, Call(image.fill_batch, ("y",), ("y",), {"batch": 3})])


def resampling(dice):
    kernel, (height, width) = dice.one_of(*image.Filter.__args__), (dice.size(), dice.size())
    resized = dice.one_of(max(height, width) + dice.size(0, 5), (height + dice.size(0, 5), width + dice.size(0, 5)))
    rounding = dice.one_of("down", "even")
    crop = image.ResampleAndCrop(height=height, width=width, resized=resized, kernel=kernel, crop_rounding=rounding)
    within = image.ResampleWithin(shorter=height, longer=height + width, kernel=kernel)
    return of_steps(dice.pixels(60).astype(dice.one_of("uint8", "uint8", "float32")), dice.one_of(crop, within))


def stored_pixels(dice):
    settings = {"mean": [128.0, 3.0, 7.5], "std": [1.0, 255.0, 60.0], "layout": dice.one_of("NCHW", "NHWC")}
    normalized = image.normalize(dice.pixels(), settings["mean"], settings["std"])
    normalized = normalized.transpose(0, 3, 1, 2) if settings["layout"] == "NCHW" else normalized
    bound = Call(require_size, ("x",), ("x",), {"axis": 2, "least": 1, "most": dice.one_of(None, 40)})
    return Case({"x": normalized}, [bound, Call(restore_pixels, ("x",), ("y",), settings)])


def tensors(dice):
    value, axis = dice.normal(*(dice.size(1, 7) for _ in range(4)), spread=3), dice.size(-4, 3)
    size = {"height": dice.size(), "width": dice.size(), "align_corners": dice.flip()}
    guard = dice.one_of("max", "add", "add_to_square")
    choices = [
        [Layout(layout="NHWC"), Reshape(shape=[-1, value.shape[1]])],
        [SwapMapAxes(), tensor.Transpose(axes=dice.random.permutation(4).tolist())],
        [L2Normalize(axis=axis, scale=3.0, epsilon=dice.one_of(1e-12, 2.5), guard=guard)],
        [tensor.Softmax(axis=axis, log=dice.flip())],
        [tensor.Sigmoid()],
        [tensor.Greater(threshold=0.4), Cast(dtype="int64")],
        [tensor.IndexOfMax(axis=axis, keepdims=dice.flip())],
        [tensor.Interpolate(**size)],
        [segmentation.ClassesFirst(), segmentation.ResizeLogits(**size), segmentation.Argmax()],
        [
            Reshape(shape=[len(value), 1, -1, value.shape[3]]),
            segmentation.Threshold(threshold=0.3, sigmoid=dice.flip()),
        ],
    ]
    made = [calls_of(steps, "x", f"y{at}") for at, steps in enumerate(choices)]
    return Case({"x": value}, [call for calls in made for call in calls], [f"y{at}" for at in range(len(choices))])


def casts(dice):
    edges = [0, -0.0, 65504, 65519.9, 65520, 2**-24, 2**-25, 2**-14 - 2**-26, 2047.5, 2049, np.inf, -np.inf, np.nan]
    wide = np.float32([*edges, *dice.normal(200) * 10.0 ** dice.random.integers(-9, 6, 200)])
    whole = Cast(dtype=dice.one_of("int8", "uint8", "int16", "uint16", "int32", "int64", "float64", "bool"))
    calls = [*calls_of([Cast(dtype="float16")], "x", "half"), *calls_of([Cast(dtype="float32")], "half", "full")]
    calls += calls_of([whole, SwapMapAxes(), Cast(dtype="float32")], "small", "back")
    return Case({"x": wide, "small": dice.shares(5, 7) * 127}, calls, ["half", "full", "back"])


def loop_ends(dice):
    row = {"shape": [dice.size(1, 3), dice.size(1, 4)], "dtype": dice.one_of("float32", "int64")}
    rows = dice.normal(dice.size(0, 3), *row["shape"]).astype(row["dtype"])
    calls = [Call(zeros, (), ("state",), row), Call(copy_of, ("rows",), ("copy",))]
    return Case({"rows": rows}, [*calls, Call(stack_rows, ("copy",), ("stack",), row)], ["state", "stack"])


def streams(dice):
    hop, context = dice.size(1, 6), dice.size(0, 4)
    settings = {"hop": hop, "shape": dice.one_of([hop + context], [1, hop + context, 1])}
    lengths = {"audio": dice.size(0, 30), "waiting": dice.size(context, context + hop - 1), "state": 3, "next": 3}
    values = {name: dice.normal(length).astype(np.float32) for name, length in lengths.items()}
    values["p"] = np.repeat(dice.shares(dice.size(0, 20)), dice.size(1, 4)).astype(np.float32)
    find = FindSpeech(output="p", chunk_seconds=dice.one_of(0.032, 0.1, 0.3), threshold=0.5, end_threshold=0.35)
    calls = [
        Call(all_chunks, ("audio",), ("all",), settings),
        Call(next_chunks, ("waiting", "audio"), ("chunks", "waiting"), settings),
        Call(carry_state, ("state", "next"), ("state",)),
    ]
    return Case(values, [*calls, *find.answer_calls()], ["all", "chunks", "waiting", "state", SEGMENTS])


def empty_join(dice):
    """In C, `append_table` joins the rows, and the step only gives their shape after a for-each without a pass."""
    columns = dice.size(1, 4)
    return Case({"rows": dice.normal(0, 1 + columns)}, [Call(join_rows, ("rows",), ("y",), {"columns": columns})])


def regions(dice):
    """Corners and landmarks lie anywhere, also outside the picture and all in one place."""
    row = dice.normal(16, mean=15, spread=dice.one_of(0, 3, 15, 200))
    step = dice.one_of(CropBox(), AlignFace(height=dice.size(), width=dice.size()), Straighten(turns_tall=dice.flip()))
    pixels = dice.pixels().astype(dice.one_of("uint8", "float32"))
    return Case({PICTURE: pixels, "row": row}, step.calls("row", "y"))


def mask_of_a_picture(dice):
    """The model is `INFER`: an argmax or a transpose, so that it can give labels or scores in either layout."""
    window, align = (dice.size(2, 12), dice.size(2, 12)), dice.flip()
    calls = [Call(image.size_of, ("x",), (image.PICTURE_SIZE,), {"axes": (1, 2)})]
    placement = ()
    if dice.flip():
        calls += segmentation.Rescale(height=dice.size(), width=dice.size(), keep_ratio=dice.flip()).calls("x", "x")
        stride = (dice.size(1, 14), dice.size(1, 14))
        calls += segmentation.SlidingWindow(window=window, stride=stride, fill=[9.5, 80, 7], align_corners=align).calls(
            "x", "y"
        )
        calls.append(Call(image.size_of, ("x",), ("size",), {"axes": (1, 2)}))
    else:
        fit, placement = (
            image.Letterbox(height=window[0], width=window[1], centered=True, pad_value=3),
            ("x placement",),
        )
        calls += [*fit.calls("x", "x"), Call(segmentation.infer_once, ("x", segmentation.INFER), ("y",))]
        calls.append(Call(segmentation.fixed_size, (), ("size",), {"height": window[0], "width": window[1]}))
    settings = {"align_corners": align, "threshold": dice.one_of(None, None, 100.25)}
    calls.append(Call(segmentation.to_mask, ("y", "size", image.PICTURE_SIZE, *placement), ("mask",), settings))
    return Case({"x": dice.pixels(30, batch=1)}, calls, ["y", "mask"])


def models_for_masks():
    def ending_in(kind, *steps):
        return [*calls_of(steps, "x", "x"), Call(segmentation.as_scores, ("x",), ("x",), {"kind": kind})]

    return [
        ending_in("NHWC"),
        ending_in("NCHW", Layout(layout="NCHW")),
        ending_in("labels", segmentation.Argmax(axis=3)),
    ]


def suppression(dice, step=NonMaxSuppression):
    overlap = dice.one_of(0.45, 0.7, None)
    threshold = dice.one_of(0.25, 0.001, 0.6, 0.0, 0.9999)
    kind = {"every_class": dice.flip(), "class_agnostic": dice.flip(), "max_boxes": dice.one_of(300, 7, 5000)}
    return step(score_threshold=threshold, iou_threshold=overlap, **kind)


def boxes(dice):
    """From none to thousands, with ties, empty boxes and values that are not finite."""
    count, pixels, fit = dice.one_of(0, 1, 40, 4000), dice.pixels(batch=1), fit_step(dice)
    corners = dice.random.uniform(-5, 25, (count, 2))
    found = np.float32(np.hstack([corners, corners + dice.random.uniform(-1, 9, (count, 2)), dice.normal(count, 4)]))
    scores = dice.shares(count, dice.size(1, 5))
    found[5::17, 2], found[3::29, 5], scores[7::19, 0] = np.inf, np.nan, np.nan
    calls = [Call(image.size_of, ("x",), (image.PICTURE_SIZE,), {"axes": (1, 2)}), fit.placement("x", image.PLACEMENT)]
    calls += [*suppression(dice).answer_calls(), *RestoreBoxes().answer_calls()]
    return Case({"x": pixels, CANDIDATES: found[:, : dice.one_of(4, 8)], CLASS_SCORES: scores}, calls)


def boxes_with_extras(dice, extras, steps):
    count, pixels, fit = dice.one_of(0, 1, 40, 400), dice.pixels(batch=1), fit_step(dice)
    corners = dice.random.uniform(-5, 25, (count, 2))
    sides, own = dice.random.uniform(0, 14, (count, 2)), dice.normal(count, extras, spread=3)
    calls = [Call(image.size_of, ("x",), (image.PICTURE_SIZE,), {"axes": (1, 2)}), fit.placement("x", image.PLACEMENT)]
    calls += [call for step in steps for call in step.answer_calls()]
    candidates = np.float32(np.hstack([corners, corners + sides, own]))
    return Case({"x": pixels, CANDIDATES: candidates, CLASS_SCORES: dice.shares(count, dice.size(1, 3))}, calls)


def keypoints(dice):
    values = dice.one_of(2, 3)
    return boxes_with_extras(dice, values * dice.size(1, 5), [suppression(dice), RestoreKeypoints(values=values)])


def oriented_boxes(dice):
    return boxes_with_extras(dice, 1, [suppression(dice, OrientedNms), RestoreCorners()])


def instance_masks(dice):
    count, grid, layout = dice.size(1, 5), (dice.size(1, 9), dice.size(1, 9)), dice.one_of("NCHW", "NHWC")
    steps = [TakePrototypes(output="p", layout=layout), suppression(dice), MakeMasks(size=(dice.size(), dice.size()))]
    case, shape = boxes_with_extras(dice, count, steps), (1, count, *grid) if layout == "NCHW" else (1, *grid, count)
    case.values["p"] = dice.normal(*shape)
    if dice.flip():
        case.values["p"], case.scales["p"] = dice.random.integers(-128, 128, shape, np.int8), (0.03125, dice.size())
    return case


def grid_of(dice):
    size, strides = (dice.size(8, 70), dice.size(8, 70)), [8, 16, 32][: dice.size(1, 3)]
    return size, strides, [(-(-size[0] // stride), -(-size[1] // stride)) for stride in strides]


def decoders(dice):
    """Those that no head leads to, and the other forms of YOLOv8's."""
    count, classes, scale = dice.one_of(0, 1, 33), dice.size(1, 6), [dice.one_of(1.0, 64.0), 48.0]
    table = np.column_stack([dice.shares(count, 5), dice.random.integers(-1, 9, count)]).astype(np.float32)
    table[4::7, 1], batch, transposed = np.nan, dice.one_of((), (None,)), dice.flip()
    parts = dice.one_of([table], [table[:, :4], table[:, 4], table[:, 5].astype(np.int64)])
    final = {f"part{at}": part[batch] for at, part in enumerate(parts)}
    rows = dice.shares(1, count, 4 + classes)
    values = {"rows": rows if transposed else rows.transpose(0, 2, 1), "x": dice.pixels(), **final}
    values |= {"logits": dice.normal(1, count, classes + 1), "boxes": dice.shares(1, count, 4)}
    values["nested"], box = (
        dice.shares(*dice.one_of((1, count, 1, 4), (1, 1, count, 4))),
        {"scale": scale, "form": dice.one_of(*get_args(decode.BoxForm))},
    )
    box["extras"] = extras = [64.0] if classes > 1 and dice.flip() else []
    steps = [
        decode.DecodeFinal(inputs=[*final], classes=None, columns=[1, 0, 3, 2, 4, 5], batched=bool(batch), **box),
        decode.DecodeTable(
            inputs=["rows", "nested"],
            classes=classes,
            columns=[classes + at for at in (5, 4, 7, 6)],
            objectness=dice.one_of([], [2]),
            scores=(4, 4 + classes),
            batched=True,
            transposed=[] if transposed else [0],
            **box,
        ),
        decode.DecodeYolov8(inputs=["rows"], classes=classes, transposed=transposed, scale=scale, extras=extras),
        decode.DecodeDetr(inputs=["logits", "boxes"], classes=classes),
    ]
    calls = [Call(image.size_of, ("x",), (image.PICTURE_SIZE,), {"axes": (1, 2)})]
    for at, (call,) in enumerate(step.answer_calls() for step in steps):
        calls.append(Call(call.function, call.takes, (f"boxes {at}", f"scores {at}"), call.settings))
    return Case(values, calls, [name for call in calls[1:] for name in call.gives])


def head_and_decoder(family, dice, logits):
    """The channels of each level's outputs, the head's class and its settings, and the decoder."""
    (size, strides, grids), classes, bins = grid_of(dice), dice.size(1, 6), dice.one_of(1, 4, 16)
    on_grid, pairs = {"size": size, "strides": strides, "classes": classes}, [[(9.0, 14.0), (30.0, 21.0)]] * len(grids)
    names = [f"out{at}" for at in range({"nanodet": 2 * len(grids), "yunet": 4 * len(grids), "ssd": 2}.get(family, 1))]
    priors = {"steps": [(s / size[1], s / size[0]) for s in strides], "priors": (np.array(pairs) / 64).tolist()}
    extras = {"pose": 6, "oriented": 1, "masks": 3}.get(family, 0)
    with_extras, of_distances = [4 * bins, classes, extras], on_grid | {"bins": bins, "extras": extras}
    usual = [range(bins), strides, *[range(9)] * 3]
    of_distances["rounded"] = dice.one_of([], [(each + dice.random.random(len(each))).tolist() for each in usual])
    pose = {"values": dice.one_of(2, 3), "gain": dice.one_of(1, 2), "offset": dice.one_of(0, 0.5)}
    angle = {"angle_is_logit": dice.flip()}
    channels, head, settings, decoder = {
        "pose": (with_extras, heads.PoseHead, of_distances | pose, decode.DecodeYolov8),
        "oriented": (with_extras, heads.OrientedHead, of_distances | angle, decode.DecodeYolov8),
        "masks": (with_extras, heads.Yolov8Head, of_distances, decode.DecodeYolov8),
        "yolov8": ([4 * bins, classes], heads.Yolov8Head, on_grid | {"bins": bins}, decode.DecodeYolov8),
        "yolov5": ([2 * (5 + classes)], heads.Yolov5Head, on_grid | {"anchors": pairs}, decode.DecodeYolov5),
        "yolox": ([4, 1, classes], heads.YoloxHead, {}, decode.DecodeYolox),
        "nanodet": ([classes + 4 * bins], heads.NanodetHead, on_grid, decode.DecodeNanodet),
        "fastestdet": ([1, 4, classes], heads.FastestdetHead, {}, decode.DecodeFastestdet),
        "yunet": ([1, 1, 4, 10], heads.YunetHead, {}, decode.DecodeYunet),
        "ssd": ([2 * (classes + 1), 8], heads.SsdHead, priors | {"variances": (0.1, 0.2)}, decode.DecodeSsd),
    }[family]
    grids = grids[:1] if family == "fastestdet" else grids
    levels = [{f"map{at}.{k}": (1, count, *grid) for k, count in enumerate(channels)} for at, grid in enumerate(grids)]
    steps = [
        head(levels=[[*level] for level in levels], outputs=names, logits=logits, **settings),
        decoder(inputs=names, transposed=False, scale=[1, 1], extras=[1] * extras, **on_grid),
    ]
    return {name: shape for level in levels for name, shape in level.items()}, steps


def detector(family):
    def case(dice):
        logits = dice.flip() or not family.startswith("yolo")
        shapes, steps = head_and_decoder(family, dice, logits)
        # A scale for each map: under one that they share, products of different scores can tie but for rounding.
        scales = {name: (float(np.float32(dice.random.uniform(0.02, 0.05))), dice.size(-40, 60)) for name in shapes}
        values = {name: dice.random.integers(-128, 128, shape, np.int8) for name, shape in shapes.items()}
        if dice.flip():
            values, scales = {name: dice.normal(*shape, mean=-1, spread=2) for name, shape in shapes.items()}, {}
        if not logits and scales:
            scales = {name: (float(np.float32(dice.random.uniform(0.003, 0.0039))), -128) for name in shapes}
        elif not logits:
            values = {name: dice.shares(*shape) for name, shape in shapes.items()}
        calls = [call for step in (*steps, suppression(dice)) for call in step.answer_calls()]
        return Case(values, calls, scales=scales)

    case.__name__ = family
    return case


def clouds(dice):
    cloud = dice.random.uniform(-0.3, 2.3, (dice.one_of(0, 1, 3000), 5)).astype(np.float32)
    cloud[::3, :3], cloud[5::50, 3], cloud[6::50, 0], cloud[7::50, 1] = cloud[::3, :3].round(1), np.nan, 1e30, np.nan
    columns = dice.one_of(None, (0, 1, 2, 4))
    grid = {"range": (0, -0.1, 0, 2, 2.1, 2), "channels": 4 if columns else dice.size(3, 5), "columns": columns}
    grid |= {"max_points": dice.size(1, 9), "max_voxels": dice.one_of(1, 60, 240)}
    if dice.flip():
        voxels = Voxelize(**grid, voxel_size=(0.1, 0.2, 0.5), order=dice.one_of("zyx", "xyz"))
        return Case(
            {"x": cloud},
            voxels.calls("x", "a") + voxels.model_copy(update={"take": "coords"}).calls("x", "b"),
            ["a", "b"],
        )
    names = ["xyz", "other columns", "xyz - mean", "xyz - centre", "|xyz|", "|xyz - centre|"]
    centres = {"first_centre": (0.05, 0, 1), "centre_step": (0.1, 0.2, 2)}
    pillars = Pillarize(
        **grid, **centres, voxel_size=(0.1, 0.2, 2), features=dice.random.permutation(names).tolist()[1:]
    )
    calls = calls_of([pillars, PadPillars(rows=20, per_row=12)], "x", "a") + ScatterPillars(height=11, width=20).calls(
        "z", "b"
    )
    return Case({"x": cloud, "z": dice.normal(1, 3, 20, 12)}, calls, ["a", "b"])


def rotated_suppression(dice):
    groups, by = dice.one_of([[0, 1, 2]], [[0], [2, 1]]), dice.one_of("iou", "squared distance")
    limits = {name: dice.one_of(None, None, 9, 500) for name in ("group_candidates", "group_boxes", "max_boxes")}
    within = dice.one_of(None, (0, 0, -1, 15, 15, 1))
    return RotatedNms(groups=groups, by=by, thresholds=[0.1, 0.55][: len(groups)], limits=within, **limits)


def rotated_boxes(dice):
    count = dice.one_of(0, 1, 60, 2000)
    centres, sizes = dice.random.uniform(-1, 20, (count, 3)) * [1, 1, 0.06], dice.random.uniform(0.2, 5, (count, 3))
    labels, velocity = dice.random.integers(0, 3, count), dice.normal(count, dice.one_of(0, 2))
    rows = np.float32(
        np.column_stack([centres, sizes, dice.normal(count, spread=3), velocity, dice.shares(count), labels])
    )
    rows[::4, 6], rows[9::31, 3] = 0, np.inf
    rows[1::10, :7] = rows[::10, :7][: len(rows[1::10])]
    return Case({CANDIDATES: rows}, rotated_suppression(dice).answer_calls())


def anchors(dice):
    grid, kinds, sincos = (dice.size(), dice.size()), dice.size(1, 3), dice.flip()
    values = {
        "cls": dice.shares(1, kinds * 3, *grid) * 8 - 6,
        "box": dice.normal(1, kinds * (dice.one_of(7, 9) + sincos), *grid),
    }
    values |= {"dir": dice.normal(1, kinds * 2, *grid)} if dice.flip() else {}
    step = DecodeAnchors(
        outputs=[*values],
        anchors=[(0.2, -3, 0.4, 0.5, -1, 3.9, 1.6, 1.5, 1.57 * kind) for kind in range(kinds)],
        score_threshold=dice.one_of(0.1, 0.0, 0.99),
        max_candidates=dice.one_of(None, 20),
        every_class=dice.flip(),
        sincos=sincos,
        direction_offset=0.785,
        direction_limit=dice.one_of(0, 0.5),
    )
    return Case(values, step.answer_calls())


def centres(dice):
    grid, labels, fields = (
        (dice.size(), dice.size()),
        [[0], [2, 1]][: dice.size(1, 2)],
        [2, 1, 3, 2, 2][: dice.size(4, 5)],
    )
    values = {}
    for head, classes in enumerate(labels):
        values |= {f"field{head}.{at}": dice.normal(1, count, *grid) for at, count in enumerate(fields)}
        values[f"heat{head}"] = dice.shares(1, len(classes), *grid) * 8 - 6
    settings = {"origin": (-3, 1), "cell_size": (0.6, 0.4), "log_sizes": dice.flip(), "limits": (-2, 0, -1, 8, 9, 2)}
    counts = {"score_threshold": dice.one_of(0.1, 0.99), "max_candidates": dice.one_of(5, 500)}
    return Case(values, DecodeCentres(outputs=[*values], labels=labels, **settings, **counts).answer_calls())


def speech(dice):
    tokens = ["", " ", "a", "é", '"??/', "%s\\"]
    calls = Standardize(epsilon=1e-7).calls("x", "a") + DecodeCtc(tokens=tokens).calls("logits", "b")
    values = {"x": dice.normal(dice.size(2, 999), mean=0.3), "logits": dice.normal(1, dice.size(0, 60), len(tokens))}
    return Case(values, calls, ["a", "b"])


def long_recordings(dice):
    """`INFER` spells out the larger of each two values, so any other cut gives another text."""
    rate, seconds = 1000, dice.size(1, 100)
    levels = np.where(dice.random.random(4 * seconds) < dice.one_of(0, 0.05, 0.3), dice.one_of(1.7, 30), 1)
    audio = dice.normal(rate * seconds, spread=dice.one_of(0.1, 1e-5)) * np.repeat(levels, rate // 4).astype("float32")
    audio[: rate * dice.one_of(0, 0, 27)] = 0
    audio = audio[: dice.one_of(None, None, None, rate // 2)]
    return Case({"x": audio}, [Call(transcribe_in_pieces, ("x", segmentation.INFER), ("y",), {"rate": rate})])


def model_for_recordings():
    return calls_of([Reshape(shape=[1, -1, 2]), DecodeCtc(tokens=["a", "b"])], "x", "x")


def text_regions(dice):
    """Smooth noise makes patches of every shape, with holes and at the edges. Rough noise makes ties."""
    height, width = dice.size(1, 90), dice.size(1, 90)
    coarse = dice.shares(1, 1, height // dice.one_of(1, 4, 7) + 1, width // dice.one_of(2, 5, 15) + 1)
    values = {"x": dice.pixels(200, 1), "map": tensor.resize_map(coarse, height, width, False) ** dice.one_of(1, 3)}
    fit = image.Letterbox(height=height, width=width, centered=dice.flip(), pad_value=0)
    find = FindRegions(
        output="map",
        logits=dice.one_of(False, False, True),
        pixel_threshold=dice.one_of(0.3, 0.6, 0.7),
        region_threshold=dice.one_of(0, 0.37),
        unclip_ratio=dice.one_of(0, 1.6),
    )
    calls = [
        *ResizeToMultiple(shorter=dice.size(1, 60), longer=dice.size(1, 90), multiple=dice.size(1, 8)).calls("x", "y"),
        Call(image.size_of, ("x",), (image.PICTURE_SIZE,), {"axes": (1, 2)}),
        fit.placement("x", image.PLACEMENT),
        *find.answer_calls(),
        *RestoreRegions(fills_map=dice.flip()).answer_calls(),
    ]
    return Case(values, calls, ["y", *calls[-1].gives])


def text_lines(dice):
    """`INFER` takes each pixel for a frame of three classes, so any other window or seam gives other frames."""
    fit = FitLine(height=dice.size(1, 9), min_width=dice.size(1, 20), max_width=dice.size(20, 30), pad_value=128)
    windows = ReadInWindows(height=dice.size(1, 3), width=dice.size(1, 16), overlap=dice.size(0, 12))
    decoding = DecodeLine(output="scores", time_major=dice.flip(), logits=dice.flip(), blank=dice.one_of(0, 3))
    decoding = decoding.model_copy(update={"line_threshold": 0 if decoding.logits else dice.one_of(0, 0.8)})
    values = {"x": dice.pixels(60, 1), "scores": dice.shares(dice.size(), dice.size(), 4)}
    calls = [*fit.calls("x", "y"), *windows.calls("x", "whole"), *decoding.answer_calls()]
    return Case(values, calls, ["y", "whole", FRAMES, *calls[-1].gives])


def model_for_lines():
    decoding = DecodeLine(output="x", time_major=False, logits=False, blank=0)
    return [*Reshape(shape=[1, -1, 3]).calls("x", "x"), *decoding.frame_calls("x")]


FAMILIES = [*map(detector, ("yolov8", "yolov5", "yolox", "nanodet", "fastestdet", "yunet", "ssd"))]
FAMILIES += map(detector, ("pose", "oriented", "masks"))
KINDS = [pictures, resampling, stored_pixels, tensors, casts, mask_of_a_picture, boxes, decoders, *FAMILIES]
KINDS += [clouds, rotated_boxes, anchors, centres, speech, long_recordings, loop_ends, empty_join, regions]
KINDS += [text_regions, text_lines, keypoints, oriented_boxes, instance_masks, streams]
MODELS = {mask_of_a_picture: models_for_masks(), long_recordings: [model_for_recordings()]}
MODELS[text_lines] = [model_for_lines()]
