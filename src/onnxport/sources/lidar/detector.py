"""A whole LiDAR detector as a chain of two stages: from voxels or pillars to the map, and from there to the head."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.messages import some_of
from onnxport.core.model import MAIN, Model, ModelKind
from onnxport.core.running import Reference, Runner, program_runner
from onnxport.core.source import ImportedModel, TaskChoice
from onnxport.data.points import PointsReader
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import StoredTensor
from onnxport.formats.sparse import Dense
from onnxport.labels.classes import read_classes
from onnxport.passes.sparse import FUSE, reorder_coordinates
from onnxport.processing import DecodingStep, Layout, PortStep, Tensors
from onnxport.processing.lidar_boxes import DecodeAnchors
from onnxport.processing.points import GridStep, PadPillars, ScatterPillars
from onnxport.program import Program
from onnxport.program.ports import Input, Interface, Output
from onnxport.runners.sparse import Executor, sparse_runner
from onnxport.sources.lidar.backbones import backbones_in, read_backbone
from onnxport.sources.lidar.configs import TrainingConfig, configured_network, find_config, stated_grid
from onnxport.sources.lidar.layers import DenseNetwork, dynamic_pillar_graph, fixed_pillar_graph, map_graph
from onnxport.sources.lidar.options import LidarOptions
from onnxport.sources.lidar.parts import ENCODED_PILLARS, MAP, PILLAR_FEATURES, Detectors, Head
from onnxport.sources.lidar.settings import CHECK_CONFIG, Unsupported
from onnxport.sources.lidar.weights import Weights, note_other_copies, prefixes_of, tensors_in
from onnxport.sources.sparse import cloud_input, sparse_model

_FIRST_OF_PILLARS = ("pfn_layers.0.linear.weight", "vfe_layers.0.linear.weight")
_MAX_ROWS = 4096
"""An NPU's registers hold no longer axis than 8,192."""
_NUMPY = "onnxport's NumPy forward pass, fp32"


class _Details(BaseModel):
    framework: str
    encoder: str
    head: str


@dataclass(frozen=True)
class _Encoder:
    """The first stage."""

    name: str
    model: Model
    reference: tuple[Runner, Interface]
    grid: GridStep
    map_shape: tuple[int, ...]
    to_the_map: list[PortStep]


def pillar_encoders_in(tensors: dict[str, StoredTensor]) -> list[str]:
    """Return the prefixes under which a pillar encoder starts."""
    return [prefix for name in _FIRST_OF_PILLARS for prefix in prefixes_of(name, tensors)]


def load_detector(path: Path, options: LidarOptions, job: Job) -> ImportedModel:
    """Rebuild a whole detector from its checkpoint and its training config, as a chain of two graphs."""
    config, detectors = _config_for(path, options)
    settings = config.settings
    tensors = tensors_in(path)
    has_pillars = detectors.uses_pillars(settings)
    backbones = backbones_in(tensors)
    prefixes = backbones or pillar_encoders_in(tensors)
    note_other_copies(prefixes, job)
    weights = Weights(path, tensors, prefixes[0])
    weights.described_by = settings.origin
    if has_pillars and backbones:
        raise weights.mismatch("it has a sparse backbone, and the config describes a pillar encoder")
    if not has_pillars and not backbones:
        raise weights.mismatch("it has a pillar encoder, and the config describes a sparse backbone")
    if has_pillars:
        encoder = _pillar_encoder(config, detectors, weights, options, job)
    else:
        encoder = _voxel_encoder(config, weights, options, job)

    channels, height, width = encoder.map_shape
    network = DenseNetwork(weights, MAP, (channels, height, width))
    head = detectors.neck_and_head(settings, encoder.grid, network)
    weights.account_for_the_rest(job)
    if unknown := detectors.unknown_settings(settings):
        job.warn(
            f"{config.framework.name} itself does not read these settings, nor does onnxport: {', '.join(unknown)}."
        )
    if assumed := list(settings.assumed()):
        job.doubt_processing(
            f"These are missing from {settings.origin}, so {config.framework.name}'s defaults are assumed: "
            f"{'; '.join(assumed)}. Write the values of training into a copy of the config, and give it with --config."
        )
    if detectors.caveat:
        job.warn(detectors.caveat)

    second = Model.of(map_graph(network))
    second.inputs = [
        Input(name=MAP, source_name=ENCODED_PILLARS if has_pillars else None, preprocess=encoder.to_the_map)
    ]
    second.postprocess = _answer_steps(head, options)
    second.outputs[0].classes = _class_names(head, options, job)
    model = Model.chain({MAIN: encoder.model, "head": second})
    encoder_runner, encoder_ports = encoder.reference
    program = Program.chain({MAIN: encoder_ports, "head": second.interface()})
    runner = program_runner(program, {MAIN: encoder_runner, "head": Runner(_NUMPY, lambda: nullcontext(network))})
    reference = Reference(
        cache(PointsReader(program.interface.inputs, job).samples), runner, interface=program.interface
    )
    kind = "anchors" if isinstance(head.decode, DecodeAnchors) else "centres"
    return ImportedModel(
        model,
        TaskChoice("detection"),
        [reference],
        [path, *config.files],
        [] if has_pillars else [FUSE, reorder_coordinates(options.coordinate_order)],
        _Details(framework=config.framework.name, encoder=encoder.name, head=kind),
    )


def _config_for(path: Path, options: LidarOptions) -> tuple[TrainingConfig, Detectors]:
    config = find_config(path, options)
    if config is None:
        raise OnnxportError(f"{path} holds only weights, and no anchors, classes or thresholds.", CHECK_CONFIG)
    if config.framework.detectors is None:
        raise OnnxportError(
            f"The heads of {config.framework.name} are not supported.",
            "Leave out --task detection to export the sparse backbone alone.",
        )
    if config.version.startswith("0."):
        raise OnnxportError(
            f"{path} was saved by mmdet3d {config.version}, and 1.0 changed the axes and the heading of a box.",
            "If these weights give the right boxes in mmdet3d 1.x, name the config that they use there with --config.",
        )
    return config, config.framework.detectors


def _voxel_encoder(config: TrainingConfig, weights: Weights, options: LidarOptions, job: Job) -> _Encoder:
    backbone = read_backbone(weights.path)
    weights.take_first_part(str(config.framework.sparse_setup(config.settings).key))
    step, network = configured_network(backbone, config, options, job)
    for reason in backbone.doubts:
        job.doubt(reason)
    model = sparse_model(network, step, options, job, {"backbone": backbone.architecture.name})
    shape = network.shapes[MAP]
    assert isinstance(shape, Dense)
    reference = sparse_runner(Executor(network)), model.interface()
    return _Encoder(backbone.architecture.name, model, reference, step, shape.shape[1:], [])


def _pillar_encoder(
    config: TrainingConfig, detectors: Detectors, weights: Weights, options: LidarOptions, job: Job
) -> _Encoder:
    grid = stated_grid(config, options, job, None)
    if grid.grid[0] != 1:
        raise Unsupported(f"The grid in {config.settings.origin} is {grid.grid[0]} cells high, and a pillar is one.")
    step, network = detectors.pillar_encoder(config.settings, grid, weights)
    port = cloud_input(PILLAR_FEATURES, ["N", step.max_points, step.feature_count], "float32", step, job)
    if job.constraints.static_shapes:
        per_row = math.ceil(step.max_voxels / _MAX_ROWS)
        padding = PadPillars(rows=math.ceil(step.max_voxels / per_row), per_row=per_row)
        graph = fixed_pillar_graph(network, padding.rows, per_row)
        fed = port.model_copy(update={"preprocess": [step, padding, Layout(layout="NCHW")]})
    else:
        graph, fed = dynamic_pillar_graph(network), port
    model = Model.of(graph, [fed], [Output(name=ENCODED_PILLARS)], ModelKind.PILLARS)
    reference = Interface(inputs=[port], outputs=model.outputs)

    def encode(values: Tensors) -> Tensors:
        return network({PILLAR_FEATURES: np.moveaxis(values[PILLAR_FEATURES], -1, 0)[None]})

    height, width = grid.grid[1:]
    to_the_map: list[PortStep] = [ScatterPillars(height=height, width=width), Layout(layout="NCHW")]
    shape = (network.shapes[ENCODED_PILLARS][0], height, width)
    return _Encoder("pillars", model, (Runner(_NUMPY, lambda: nullcontext(encode)), reference), step, shape, to_the_map)


def _answer_steps(head: Head, options: LidarOptions) -> list[DecodingStep]:
    decode, nms = head.decode, head.nms
    if options.score_threshold is not None:
        decode = decode.model_copy(update={"score_threshold": options.score_threshold})
    if options.iou_threshold is not None:
        if nms.by != "iou":
            raise OnnxportError("--iou-threshold has no effect: this config's NMS goes by distance.", "Leave it out.")
        nms = nms.model_copy(update={"thresholds": [options.iou_threshold] * len(nms.groups)})
    return [decode, nms]


def _class_names(head: Head, options: LidarOptions, job: Job) -> list[str] | None:
    if options.classes is None:
        return head.classes
    names = read_classes(options.classes)
    if len(names) != head.class_count:
        raise OnnxportError(
            f"{options.classes} names {len(names):,} classes, and the detector has {head.class_count:,}.",
            "Give one name for each class, in the config's order.",
        )
    if head.classes and head.classes != names:
        job.warn(f"--classes replaces the names that the config has, such as {some_of(head.classes)}.")
    return names
