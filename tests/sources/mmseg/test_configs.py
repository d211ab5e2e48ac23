"""Configs as data: the text inside a checkpoint, and the test settings of either generation."""

import random
from pathlib import Path

import pytest

from onnxport import OnnxportError
from onnxport.formats.python_config import Code, read_literal_config
from onnxport.sources.mmseg.files import read_test_setup
from support import FUZZ

PATH = Path("model.pth")
OLD = """
norm = dict(mean=[1, 2, 3], std=[4, 5, 6], to_rgb=False)
crop_size = (2 * 32, 96)
model = dict(decode_head={'depth': -1, **norm}, test_cfg=dict(mode='slide', crop_size=crop_size, stride=(crop_size[0], 48)))
test_pipeline = [dict(type='Normalize', mean=[9, 9, 9], std=[9, 9, 9])]
data = dict(test=dict(type='RepeatDataset', dataset=dict(pipeline=[
    dict(type='MultiScaleFlipAug', img_scale=(640, 320), transforms=[dict(type='Resize'), dict(norm, type='Normalize')])])))
"""  # noqa: E501


def setup_of(text):
    return read_test_setup(read_literal_config(text, PATH), PATH)


def test_a_config_reads_as_python_would_run_it():
    scope = {}
    exec(OLD, {}, scope)
    assert read_literal_config(OLD, PATH) == scope


def test_an_old_config_is_read_from_the_pipeline_that_was_used():
    setup = setup_of(OLD)
    assert (setup.mean, setup.std, setup.channel_order) == ([1, 2, 3], [4, 5, 6], "bgr")
    assert setup.scale.model_dump() == {"height": 320, "width": 640, "keep_ratio": True}
    assert (setup.window, setup.stride) == ((64, 96), (64, 48))
    assert setup_of(OLD.replace(", to_rgb=False", "")).channel_order == "rgb"


@pytest.mark.parametrize(("swap", "order"), [("", "bgr"), ("bgr_to_rgb=True", "rgb"), ("rgb_to_bgr=True", "rgb")])
def test_a_new_config_is_read_from_its_preprocessor(swap, order):
    setup = setup_of(f"""
model = dict(data_preprocessor=dict(mean=[1, 2, 3], std=[4, 5, 6], size=(8, 9), test_cfg=dict(size_divisor=32), {swap}))
test_dataloader = dict(dataset=dict(pipeline=[dict(type='Resize', scale=(100, 50)), dict(type='CLAHE')]))
""")
    assert (setup.mean, setup.std, setup.channel_order) == ([1, 2, 3], [4, 5, 6], order)
    assert setup.scale.model_dump() == {"height": 50, "width": 100, "keep_ratio": False}
    assert (setup.size_divisor, setup.training_crop, setup.other_transforms) == (32, (8, 9), ["CLAHE"])


def test_two_normalisations_in_a_row_become_one():
    setup = setup_of(
        OLD.replace("model = dict(", "model = dict(data_preprocessor=dict(mean=[1], std=[2], bgr_to_rgb=1), ")
    )
    assert (setup.mean, setup.std, setup.channel_order) == ([9, 7, 5], [12, 10, 8], "rgb")


def test_code_never_runs_and_only_matters_where_it_is_needed(tmp_path):
    call = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert read_literal_config(f"import os\nlog = {call}\n{OLD}", PATH)["log"] == Code(2)
    for text in (f"{call}\n{OLD}", OLD.replace("[1, 2, 3]", call), f"_base_ = 'other.py'\n{OLD}"):
        with pytest.raises(OnnxportError, match="--config"):
            setup_of(text)
    assert not (tmp_path / "ran").exists()


def test_variables_cannot_multiply_without_end():
    with pytest.raises(OnnxportError, match="too large"):
        read_literal_config("a = [0]\n" + "a = [a, a, a]\n" * 60, PATH)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_a_damaged_config_only_ever_gets_our_error():
    chance, read = random.Random(0), 0
    for _ in range(1500 * FUZZ):
        start = chance.randrange(len(OLD))
        piece = chance.choice(["", "0", "-", "None", "[]", "'", "dict()", ",", "norm", "1e999", "\0", "*", "(1,)"])
        try:
            setup_of(OLD[:start] + piece + OLD[start + chance.randrange(12) :])
            read += 1
        except OnnxportError:
            pass
    assert 100 < read / FUZZ < 1400
