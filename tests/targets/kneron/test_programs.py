"""The Python program for Kneron PLUS, against a stand-in that runs the bundle's ONNX file as the device would."""

import shutil
import subprocess
import sys

import pytest

import onnxport
from onnxport.codegen.languages import generate_code
from onnxport.processing import Normalize
from onnxport.routes import find_target
from programs import new_program, run_python, saved_results
from support import EXAMPLE, relative_l2

STAND_IN = """
from types import SimpleNamespace as Record
import numpy as np, onnxruntime

class Names:
    def __getattr__(self, name):
        return name

NormalizeMode = ChannelOrdering = ImageFormat = ResizeMode = PaddingMode = Names()
GenericInputNodeImage = GenericImageInferenceDescriptor = Record
ApiKPException = ZeroDivisionError

def load(device_group, file_path):
    device_group.session = onnxruntime.InferenceSession(open(file_path, "rb").read())
    fixed = Record(quantized_fixed_point_descriptor_list=[Record(radix=0, scale=Record(value=1.0))])
    inputs = [Record(quantization_parameters=Record(v1=fixed))]
    return Record(models=[Record(id=9, input_nodes=inputs, output_nodes=device_group.session.get_outputs()[::-1])])

def send(device, request):
    (given,) = request.input_node_image_list
    modes = given.resize_mode, given.padding_mode, given.normalize_mode
    assert modes == ("KP_RESIZE_DISABLE", "KP_PADDING_DISABLE", "KP_NORMALIZE_CUSTOMIZED_SUB128")
    assert given.image_format == "KP_IMAGE_FORMAT_RGBA8888"
    assert (request.model_id, given.image.dtype, given.image.shape[2]) == (9, np.uint8, 4)
    signed = given.image[None, ..., :3].transpose(0, 3, 1, 2) - np.float32(128)
    device.outputs = device.session.run(None, {device.session.get_inputs()[0].name: signed})[::-1]

core = Record(connect_devices=Record, set_timeout=Record, load_model_from_file=load, disconnect_devices=id)
inference = Record(
    generic_image_inference_send=send,
    generic_image_inference_receive=lambda device: device.outputs,
    generic_inference_retrieve_float_node=lambda at, raw, order: Record(ndarray=raw[at][..., None, None]),
)
"""


@pytest.mark.sweep
def test_a_check_on_a_board_takes_the_compiled_file(board, faces, out):
    options = {"mean": 127.5, "std": 128, "bake_normalization": True, "save_samples": True}
    onnxport.export(EXAMPLE, to="kneron", out=out, chip="kl720", samples=faces, **options)
    board.add_python("onnxruntime", kp=STAND_IN)
    with pytest.raises(onnxport.OnnxportError, match=r"model\.nef does not exist"):
        onnxport.verify(out, on=board.ssh)
    shutil.copy(out / "model.onnx", out / "model.nef")
    for samples in (None, faces):
        result = onnxport.verify(out, on=board.ssh, samples=samples)
        assert (result.verdict, result.checks[0].precision, list(result.files)) == ("passed", "int8", ["model.nef"])


def test_the_device_gets_pixels_and_only_subtracts_128(faces, out):
    options = {"mean": "120,125,130", "std": "60,64,68", "channel_order": "bgr", "resize": "letterbox"}
    onnxport.export(
        EXAMPLE,
        to="kneron",
        out=out,
        chip="kl720",
        bake_normalization=True,
        samples=faces,
        save_samples=True,
        **options,
    )
    shutil.copy(out / "model.onnx", out / "model.nef")
    program = new_program(out, "python")
    (program / "kp.py").write_text(STAND_IN)
    run_python(program, "main.py", out, faces / "cat.webp", "-o", "results")
    expected = onnxport.load(out).run(faces / "cat.webp").outputs["embedding"]
    assert relative_l2(saved_results(program / "results")[0], expected) < 1e-5
    run_python(program, "main.py", out, "--check", "device")
    assert onnxport.verify(out, device_outputs=program / "device").verdict == "passed"

    (program / "kp.py").write_text(STAND_IN.replace("value=1.0", "value=1.25"))
    command = [sys.executable, "-B", "main.py", out, faces / "cat.webp"]
    refused = subprocess.run(command, cwd=program, capture_output=True, text=True, check=False)
    assert refused.returncode
    assert "scale 1.25 and radix 0, and the device gives scale 1 and radix 0" in refused.stderr


def test_the_chip_decides_which_plus_is_needed(exported):
    manifest = exported("kneron").model_copy(deep=True)
    manifest.target.chip = "kl730"
    assert "Kneron PLUS 3.1.2 or newer" in generate_code(manifest, find_target("kneron"), "c").files["Makefile"]
    manifest.target.chip = "kl530"
    with pytest.raises(onnxport.OnnxportError, match="does not list the KL530"):
        generate_code(manifest, find_target("kneron"), "c")


@pytest.mark.parametrize(
    ("mean", "std", "mode", "radix"), [(128, 256, "KNERON", 8), (127.5, 127.5, "TENSOR_FLOW", 7), (0, 255, "YOLO", 7)]
)
def test_the_mode_follows_the_mean_and_std(exported, mean, std, mode, radix):
    manifest = exported("kneron").model_copy(deep=True)
    steps = manifest.inputs[0].preprocess
    (at,) = [at for at, step in enumerate(steps) if isinstance(step, Normalize)]
    steps[at] = Normalize(mean=[mean] * 3, std=[std] * 3)
    header = generate_code(manifest, find_target("kneron"), "c").files["bundle.h"]
    assert f"#define NORMALIZE_MODE KP_NORMALIZE_{mode}\n" in header
    assert f"#define INPUT_RADIX {radix}\n" in header
    steps[at] = Normalize(mean=[mean] * 3, std=[std, std, 58])
    with pytest.raises(onnxport.OnnxportError, match="--bake-normalization"):
        generate_code(manifest, find_target("kneron"), "c")
