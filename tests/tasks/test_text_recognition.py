"""Text recognition: windows, lists of characters, the error rate, and the task from export to C."""

import jiwer
import numpy as np
import pytest
from PIL import Image

import onnxport
from onnxport import OnnxportError
from onnxport.processing import run_calls
from onnxport.processing.text_lines import CHARACTERS, DecodeLine, collapse_frames, read_in_windows
from onnxport.program import Interface, Output
from onnxport.tasks import find_task
from onnxport.tasks.text_recognition.characters import CharacterList
from programs import make, new_program, python_results, run_c, run_python, with_onnxruntime
from rendered_text import line_of, sentence
from support import operators, save, sweep_except, weights
from text_models import colour_reader, line_of_bars, trained, write_lines

TASK = "text-recognition"
LONG = "rré 字字é r" * 12


def export(model, out, to="onnx", **options):
    result = onnxport.export(model, to=to, task=TASK, out=out, **options)
    assert result.verdict == "passed", result.reason
    return result


def texts(bundle, *pictures):
    with onnxport.load(bundle) as loaded:
        return [loaded.run(each).text for each in pictures]


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("text") / "lines", 4)


@pytest.fixture(scope="module")
def bundle(lines):
    folder = lines["samples"].parent
    export(colour_reader(folder / "m.onnx"), folder / "out", shape="8x64", **lines)
    return folder / "out"


def test_a_fixed_width_reads_lines_of_every_length_whole(bundle):
    expected = [LONG[:length] for length in (*range(16), len(LONG))]
    assert texts(bundle, *map(line_of_bars, expected)) == expected
    assert texts(bundle, line_of_bars(LONG, scale=3), np.full((1, 1, 3), 255, np.uint8)) == [LONG, ""]


def test_a_line_below_the_threshold_reads_as_empty_and_counts_little_near_it():
    decode = DecodeLine(output="y", time_major=False, logits=False, blank=0, line_threshold=0.5)
    interface = Interface(inputs=[], outputs=[Output(name="y")], postprocess=[decode])

    def read(score):
        scores = np.full((1, 3, 4), (1 - score) / 3, np.float32)
        scores[0, [0, 1, 2], [1, 2, 3]] = score
        return run_calls(interface.answer_calls, {"y": scores})[CHARACTERS]

    assert [len(read(score)) for score in (0.49, 0.51)] == [0, 3]
    lost = [find_task(TASK).measure.compare(read(score), read(0.49), interface) for score in (0.51, 0.9)]
    assert [(each.value, round(each.weight, 2)) for each in lost] == [(0, 0.12), (0, 3)]


@pytest.mark.parametrize("seed", range(5))
def test_a_seam_neither_loses_nor_doubles_a_character_that_two_windows_put_a_frame_apart(seed):
    random = np.random.default_rng(seed)
    line = np.zeros((1, 1, 500, 1), np.uint8)
    places = np.arange(3, 495, 6)
    line[0, 0, places, 0] = random.integers(1, 3, len(places))

    def infer(window):
        classes = np.zeros(40, np.float32)
        found = np.flatnonzero(window.ravel())
        classes[(found + random.integers(0, 2, len(found))).clip(max=39)] = window.ravel()[found]
        classes[:3] = classes[-3:] = 9 if window.size == 40 and infer.calls else 0  # Characters that the edge cuts.
        infer.calls += 1
        return np.column_stack([classes, np.ones(40)])

    infer.calls = 0
    read = collapse_frames(read_in_windows(line, infer, height=1, width=40, overlap=18), blank=0)
    assert read[:, 0].tolist() == line[0, 0, places, 0].tolist()


@pytest.mark.parametrize(
    "form",
    sweep_except(
        [
            {"end": "LogSoftmax", "time_major": True, "blank_last": True, "characters": "r\né\n字\n "},
            {"end": "Identity", "width": 32},
            {},
        ],
        {"end": "LogSoftmax", "time_major": True, "blank_last": True, "characters": "r\né\n字\n "},
    ),
)
def test_the_layout_the_blank_and_logits_are_found(tmp_path, out, lines, form):
    export(colour_reader(tmp_path / "m.onnx", **form), out, samples=lines["samples"])
    with onnxport.load(out) as loaded:
        result = loaded.run(line_of_bars(LONG * 3))  # Wider than even a dynamic input gets.
    assert (result.text, result.score) == (LONG * 3, pytest.approx(1 / (1 + np.exp(-6)), abs=1e-4))


@pytest.mark.parametrize(
    "content",
    [
        b"#\n,\n\xc3\xa9\n",
        b"\xef\xbb\xbf#\r\n,\r\n\xc3\xa9\r\n\r\n\r\n",
        "#\n,\né".encode("utf-16"),
        "# \n\n,\t\n\né\n".encode(),
        "#\n,\né\n \n".encode(),
        "<blank>\n#\n,\né\n<space>\n".encode(),
        "[CTCblank]\n#\n,\né\n".encode(),
        "#,é\n".encode(),
    ],
)
def test_a_list_of_characters_is_read_as_people_save_it(tmp_path, content):
    (tmp_path / "keys.txt").write_bytes(content)
    assert CharacterList.in_file(tmp_path / "keys.txt").of_classes(5, blank=0) == ["", "#", ",", "é", " "]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb", "has 2 characters, and the model has 5 classes"),
        ("", "has 0 characters"),
        ("a\n\nb\nc", "line 2: it is unclear whether this empty line stands for the space"),
        ("Characters\na\nb\nc", "starts with 'Characters'"),
        ("a\nb\nc\nd\ne", "has 'a' for class 0, which is the model's blank"),
    ],
)
def test_a_list_that_could_shift_the_characters_is_refused(tmp_path, text, message):
    (tmp_path / "keys.txt").write_text(text)
    with pytest.raises(OnnxportError, match=message):
        CharacterList.in_file(tmp_path / "keys.txt").of_classes(5, blank=0)


def test_classes_name_the_characters_and_without_any_there_are_numbers(tmp_path, out, lines):
    model = colour_reader(tmp_path / "m.onnx", 64, characters=None)
    assert any("--classes" in each for each in export(model, out, samples=lines["samples"]).warnings)
    assert texts(out, line_of_bars("r字")) == ["#1#3"]
    with pytest.raises(OnnxportError, match="does not say which character"):
        onnxport.evaluate(out, **lines)
    (tmp_path / "keys.txt").write_text("a\n🇫🇷\n\\\n", encoding="utf-8")
    export(model, out, samples=lines["samples"], classes=tmp_path / "keys.txt")
    assert texts(out, line_of_bars("ré 字")) == ["a🇫🇷 \\"]
    assert onnxport.verify(model, out, samples=lines["samples"]).verdict == "passed"


def test_a_network_without_a_blank_at_either_end_is_refused(tmp_path, out):
    text = "g (float[1,3,8,32] x) => (float[1,24,5] y) { r = Reshape(x, rows)  m = MatMul(r, w)  y = Add(m, b) }"
    constants = {"rows": np.array([1, 24, 32]), "w": weights(32, 5, scale=0.01), "b": np.float32([0, 0, 9, 0, 0])}
    with pytest.raises(OnnxportError, match="gives class 2, and a blank is the first or the last"):
        export(save(tmp_path / "m.onnx", text, **constants), out)


@pytest.mark.parametrize("form", ["{name}.png\t{text}\n", "{name}.png {text}\n", '{name}.png, "{text}"\n', "folder"])
def test_the_error_rate_is_jiwers_on_whole_lines(bundle, tmp_path, form):
    drawn, labels = ["rré 字", LONG, "r", "é"], ["rRé  字", LONG[:-5], "r, r", "e\u0301"]
    for name, (text, label) in enumerate(zip(drawn, labels, strict=True)):
        Image.fromarray(line_of_bars(text)).save(tmp_path / f"{name}.png")
        if form == "folder":
            (tmp_path / f"{name}.gt.txt").write_text(f"{label}\n", encoding="utf-8")
    path = tmp_path
    if form != "folder":
        path = tmp_path / "labels.txt"
        path.write_text("".join(form.format(name=at, text=text) for at, text in enumerate(labels)), encoding="utf-8")
    score = onnxport.evaluate(bundle, samples=sorted(tmp_path.glob("*.png")), labels=path)
    assert (score.metric, score.value) == ("cer", pytest.approx(jiwer.cer(["rRé 字", LONG[:-5], "r, r", "é"], drawn)))


def test_int8_has_no_softmax_and_is_judged_by_its_characters(tmp_path, out):
    model, lines = colour_reader(tmp_path / "m.onnx", 320), write_lines(tmp_path / "lines", 72)
    result = export(model, out, precision="int8", **lines)
    assert (result.accuracy.metric, result.accuracy.bundle) == ("cer", 0)
    assert "Softmax" not in operators(out / "model.onnx")
    assert texts(out, line_of_bars("ré字" * 20)) == ["ré字" * 20]
    assert onnxport.verify(model, out, samples=lines["samples"]).verdict == "passed"


def test_a_build_that_reads_other_characters_fails_and_the_report_has_the_texts(bundle, lines, tmp_path):
    swapped = colour_reader(tmp_path / "m.onnx", 64, blank_last=True, characters="r\né\n字\n ")
    result = onnxport.verify(bundle, swapped, samples=lines["samples"], precision="int8")
    assert result.verdict == "failed"
    assert "character agreement" in result.reason
    assert "Lines of text" in bundle.with_name("out.private").joinpath("report.html").read_text()
    assert "Lines of text" not in (bundle / "report.html").read_text()


@pytest.mark.parametrize("language", sweep_except(["python", "c"], "python"))
def test_a_program_reads_a_long_line(bundle, tmp_path, language):
    Image.fromarray(line_of_bars(LONG, scale=3)).save(tmp_path / "line.ppm")
    folder = new_program(bundle, language)
    assert len(np.load(folder / "selftest/result0.npy")) > 4
    if language == "python":
        assert len(python_results(bundle, tmp_path / "line.ppm")[0]) == len(LONG)
        printed = run_python(folder, "main.py", bundle, tmp_path / "line.ppm").stdout
    else:
        assert "The self-test passed." in make(folder, "selftest", "run", with_onnxruntime())
        printed = run_c(folder, bundle, tmp_path / "line.ppm").stdout
    assert f"  {LONG}\n" in printed


@pytest.mark.sweep
def test_thousands_of_classes_stay_on_rockchips_npu(tmp_path, out, lines):
    characters = "\n".join(["r", "é", "字", " ", *map(chr, range(0x3400, 0x3400 + 8995))])
    model = colour_reader(tmp_path / "m.onnx", 64, characters=characters, classes=9000)
    result = export(model, out, "rknn", chip="rk3588", samples=lines["samples"])
    assert (result.outputs[0].shape, result.target.cpu_operators) == ([1, 9000, 1, 16], [])
    assert texts(out, line_of_bars(LONG)) == [LONG]
    assert "The self-test passed." in make(new_program(out, "c"), "selftest")


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    """A folder of rendered lines, and their texts."""
    folder, random = tmp_path_factory.mktemp("rendered"), np.random.default_rng(7)
    said = [sentence(random, random.integers(1, 14)) for _ in range(80)]
    for number, text in enumerate(said):
        Image.fromarray(line_of(text, random)).save(folder / f"{number:02}.png")
    return sorted(folder.iterdir()), said


def rapidocr_reads(files):
    from rapidocr import RapidOCR

    reference = RapidOCR(params={"Global.use_preprocess_img": False})
    return [reference(file, use_det=False, use_cls=False).txts[0] for file in files]


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [{}, {"shape": "48x320"}], ids=["dynamic", "fixed"])
def test_the_trained_recogniser_reads_what_rapidocr_reads(rendered, data, out, shape):
    export(trained("rec"), out, samples=rendered[0][:4], **shape)
    for files in (rendered[0][:30], sorted((data / "words").glob("*.jpg"))):
        assert jiwer.cer(rapidocr_reads(files), texts(out, *files)) <= 0.02


@pytest.mark.sweep
@pytest.mark.parametrize("precision", [{"precision": "fp16"}, {"recipe": "int8"}], ids=["fp16", "int8"])
def test_the_trained_recogniser_runs_wholly_on_the_rk3588s_npu(rendered, out, precision):
    files, said = rendered
    samples = {"samples": files[10:], "calibration": files[:10]} if "recipe" in precision else {"samples": files[:10]}
    result = export(trained("rec"), out, "rknn", chip="rk3588", **samples, **precision)
    assert result.target.cpu_operators == []
    with onnxport.load(out) as loaded:
        assert jiwer.cer(said[:10], [loaded.run(file).text for file in files[:10]]) <= 0.02
