import json
import shutil

import jiwer
import numpy as np
import pytest

import onnxport
from onnxport import OnnxportError
from onnxport.tasks import find_task
from support import ROOT, cli

HEARD = "four two seven one"
TEXTS = {"a": "Four, two seven one.", "b": "four to seven", "c": "nine four two seven one one"}
PLAIN = ["four two seven one", "four to seven", "nine four two seven one one"]


@pytest.fixture(scope="module")
def recognizer(tmp_path_factory):
    out = tmp_path_factory.mktemp("speech")
    return onnxport.export(ROOT / "examples/digits.nemo", to="sherpa-onnx", out=out, verify=False).path


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    for name in TEXTS:
        shutil.copy(ROOT / "examples/digits.flac", tmp_path / f"clips/{name}.flac")
    return tmp_path / "clips"


def manifest_line(file, text):
    return json.dumps({"audio_filepath": str(file), "duration": 2.0, "text": text}) + "\n"


@pytest.mark.parametrize(
    ("file", "head", "line"),
    [
        ("m.jsonl", "", lambda name, text: manifest_line(f"/data/elsewhere/{name}.flac", text)),
        ("metadata.csv", "", lambda name, text: f"{name}|{text.replace('four', '4')}|{text}\n"),
        ("list.txt", "file|text\n\n", lambda name, text: f"clips/{name}.flac | {text}\r\n"),
        ("list.tsv", "", lambda name, text: f"{name}.flac\t{text}\n"),
        ("list.csv", "", lambda name, text: f'{name}.flac,"{text}"\n'),
        ("list.csv", "id;text\n", lambda name, text: f"{name};{text}\n"),
        (None, "", None),
    ],
)
def test_the_word_error_rate_is_jiwers(recognizer, clips, tmp_path, file, head, line):
    if file:
        (tmp_path / file).write_text(head + "".join(line(*each) for each in TEXTS.items()))
    for name, text in TEXTS.items() if file is None else ():
        (clips / f"{name}.txt").write_text(text + "\n")
    result = onnxport.evaluate(recognizer, samples=clips, labels=tmp_path / file if file else clips)
    assert (result.task, result.metric, result.samples) == ("speech", "wer", 3)
    assert result.value == pytest.approx(jiwer.wer(PLAIN, [HEARD] * 3))
    assert result.metrics.cer == pytest.approx(jiwer.cer(PLAIN, [HEARD] * 3))
    assert [each.sample for each in result.metrics.worst_samples] == ["b.flac", "c.flac"]
    assert not any("were skipped" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            manifest_line("a.flac", "one") + "\n" + manifest_line("d.flac", "two"),
            "line 3: no sample is called 'd.flac'",
        ),
        (manifest_line("a.flac", "one") + "{oops\n", "line 2: this is not a JSON object"),
        ('{"audio_filepath": "a.flac"}', "line 1: there is no text"),
        ('{"audio_filepath": "a.flac", "text": "a", "offset": 3}', "line 1: it has an offset"),
        (manifest_line("a.flac", "..."), "line 1: this transcript is empty"),
        ("gone|one\na|two\n", "line 1: no sample is called 'gone'"),
        ("a|one two|checked\n", "line 1: it is unclear which column"),
    ],
)
def test_a_slip_in_the_transcripts_is_named_with_its_line(recognizer, clips, tmp_path, text, message):
    (tmp_path / "m.txt").write_text(text)
    with pytest.raises(OnnxportError, match=f"m.txt, {message}"):
        onnxport.evaluate(recognizer, samples=clips, labels=tmp_path / "m.txt")


def test_word_agreement_is_one_less_the_error_rate():
    said, heard = "one two three four", "one three for four five"
    agreement = find_task("speech").measure.agreement(np.array(said), np.array(heard), 0)
    assert (agreement.value, agreement.weight) == (pytest.approx(1 - jiwer.wer(said, heard)), 4)


def test_int8_is_held_to_the_error_rate_of_the_fp32_build(clips, out):
    for name, text in TEXTS.items():
        (clips / f"{name}.txt").write_text(text)
    options = {"recipe": "int8", "samples": clips, "labels": clips, "max_drop": 0.01, "min_accuracy": 0.01}
    result = onnxport.export(ROOT / "examples/digits.nemo", to="sherpa-onnx", out=out, **options)
    accuracy = result.accuracy
    assert (result.verdict, "3 test samples are not enough to decide" in result.reason) == ("inconclusive", True)
    assert accuracy.source == accuracy.bundle == pytest.approx(jiwer.wer(PLAIN, [HEARD] * 3))
    assert (accuracy.samples, accuracy.reference.startswith("the fp32 build")) == (3, True)


def test_a_trained_model_on_a_nemo_manifest(data, tmp_path, out):
    spoken = {name: each["spoken"] for name, each in json.loads((data / "nemo/transcripts.json").read_text()).items()}
    manifest = tmp_path / "test.jsonl"
    manifest.write_text("".join(manifest_line(data / "nemo/clips" / name, text) for name, text in spoken.items()))
    onnxport.export(data / "nemo/tiny_hybrid.nemo", to="sherpa-onnx", out=out, verify=False)
    heard = {result.name: result.text for result in onnxport.load(out).run_all(data / "nemo/clips")}
    result = json.loads(cli("eval", out, "--samples", manifest, "--labels", manifest, "--json").stdout)
    assert result["samples"] == 40
    assert 0.3 > result["value"] == pytest.approx(jiwer.wer(list(spoken.values()), [heard[name] for name in spoken]))


@pytest.mark.parametrize(
    ("said", "heard", "rate"),
    [
        ("今天天气\uff0c很好。", "今天 天汽 很好", 1 / 6),
        ("「ラーメンです」\uff5e", "ラーメンです", 0),
        ("ไปมา\u200bนาน", "ไป มา นาง", 1 / 7),
    ],
)
def test_a_script_without_spaces_is_scored_by_characters(said, heard, rate):
    score = find_task("speech").metric(None, None).score({"a": (said, heard)})
    assert score.value == score.metrics.cer == pytest.approx(rate)


def test_one_wrong_character_is_not_a_whole_wrong_sentence():
    agreement = find_task("speech").measure.agreement(np.array("我用 python 写"), np.array("我用 python 些"), 0)
    assert (agreement.value, agreement.weight) == (0.75, 4)
