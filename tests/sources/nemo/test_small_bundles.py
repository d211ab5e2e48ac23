"""int8 and fp16 bundles in real sherpa-onnx, against the fp32 bundle."""

import pytest

import onnxport
from onnxport import OnnxportError
from support import ROOT, sweep_except

pytestmark = pytest.mark.usefixtures("without_nemo")
MODEL, CLIP = ROOT / "examples" / "digits.nemo", ROOT / "examples" / "digits.flac"


def export(source, out, **options):
    return onnxport.export(source, to="sherpa-onnx", out=out, **options)


def transcripts(result):
    return result.checks[-1].outputs[0].transcripts


@pytest.mark.parametrize("recipe", sweep_except(["int8", "int8-weights", "int8-encoder", "fp16"], "int8", "fp16"))
def test_each_recipe_is_smaller_and_heard_alike(tmp_path, out, recipe):
    full = export(MODEL, tmp_path / "full", verify=False)
    result = export(MODEL, out, samples=CLIP, recipe=recipe, min_agreement=0.9)
    # Four words show little, and the long clip only repeats them.
    assert (result.verdict, result.checks[-1].outputs[0].agreement) == ("inconclusive", 1), result.reason
    assert "1 test sample is not enough to decide" in result.reason
    assert [check.verdict for check in result.checks[4:-1]] == ["passed"] * 3
    assert [each.sample for each in transcripts(result)] == ["digits.flac", "30 s joined from the others"]
    assert transcripts(result)[0].candidate == "four two seven one"
    assert "a padded batch" in result.checks[0].samples
    assert result.checks[4].samples == [
        "digits.flac",
        "30 s joined from the others",
    ]  # Noise is no test of a threshold.
    name = f"encoder.{recipe[:4]}.onnx"
    assert result.files[name].size < full.files["encoder.onnx"].size
    assert name in result.advice[0]
    assert "encoder.onnx" not in result.files
    with onnxport.load(out) as bundle:
        assert bundle.run(CLIP).text == "four two seven one"


def test_the_threshold_needs_recordings(out):
    with pytest.raises(OnnxportError, match="Give recordings"):
        export(MODEL, out, precision="int8")
    assert export(MODEL, out, precision="int8", verify=False).target.file == "encoder.int8.onnx"


def test_tiny_tdt_in_int8_keeps_its_transcripts(data, out):
    result = export(data / "nemo/tiny_tdt.nemo", out, samples=data / "nemo/clips", precision="int8", min_agreement=0.93)
    assert (result.verdict, result.checks[-1].outputs[0].agreement >= 0.99) == ("passed", True), result.reason
    *tested, _ = transcripts(result)
    assert len({each.sample for each in tested} | set(result.budget.choice_samples)) == len(tested) + 10 == 40
    assert sum(each.reference == each.candidate for each in tested) >= 0.95 * len(tested)


def test_a_streaming_model_in_int8(data, out):
    clips = sorted((data / "nemo/clips").iterdir())[:32]
    result = export(
        data / "nemo/tiny_stream.nemo", out, samples=clips, streaming=True, precision="auto", min_agreement=0.9
    )
    assert (result.verdict, result.target.precision) == ("passed", "int8"), result.reason
