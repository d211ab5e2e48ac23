"""The program of an application. Its networks are stages: whole bundles, each from a picture to its task's answer."""

from onnxport.processing.regions import PICTURE, AlignFace, CropBox, RegionStep, Straighten
from onnxport.program.ports import Input, Interface, Output
from onnxport.program.program import ForEach, Program

STAGES = FINDER, READER = "stage1", "stage2"
"""The folders of the stage that finds regions, and of the one that runs on each."""
REGIONS, ANSWERS = "regions", "answers"
"""The outputs: a row for each region, and the second stage's answers in the same order."""
_REGION = "region"


def application_program(
    regions: Output, cut: CropBox | AlignFace | Straighten, answer: Output, *, is_joined: bool
) -> Program:
    """Return the program for stages whose answers have the types and the classes of `regions` and `answer`.

    `is_joined` is for an answer with any number of rows, such as the characters of a line.
    """
    picture = Input(name=PICTURE, shape=[1, None, None, 3], dtype="uint8", kind="image", layout="NHWC")
    region = Input(name=_REGION, shape=regions.shape and regions.shape[1:], dtype=regions.dtype, preprocess=[cut])
    networks = {
        FINDER: Interface(inputs=[picture], outputs=[regions.model_copy(update={"name": REGIONS})]),
        READER: Interface(inputs=[region], outputs=[answer.model_copy(update={"name": ANSWERS})]),
    }
    loop = ForEach(over={_REGION: REGIONS}, body=[READER], keeps_rows=True, joins=[ANSWERS] if is_joined else [])
    return Program(networks=networks, body=[FINDER, loop])


def is_joined(program: Program) -> bool:
    """Whether the answers of all regions are one table. Otherwise they are stacked."""
    return any(isinstance(item, ForEach) and item.joins for item in program.body)


def region_step(program: Program) -> RegionStep:
    """Return the step that cuts out each region."""
    (step,) = program.networks[READER].inputs[0].preprocess
    assert isinstance(step, RegionStep)
    return step
