"""report.html in real Chromium."""

import base64
import io
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from playwright.sync_api import sync_playwright
from rich.console import Console

import onnxport
from onnxport.core.manifest import Budget, LayerError, OutputMetrics, Transcript, Trial
from onnxport.core.records import ChannelRanges, Quantization, Repair, TensorEffect
from onnxport.core.running import Sample, SampleResult
from onnxport.processing.segmentation import Argmax
from onnxport.program.ports import Input, Output
from onnxport.quantization import quantizer
from onnxport.report import html
from onnxport.report.html import render_report
from onnxport.report.quantization import REPAIRS
from onnxport.report.summary import print_summary
from onnxport.targets.onnx.quantization import RULES
from onnxport.tasks import all_tasks, task_with_measure
from support import save, sweep_except

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
GAP = "A bug in onnxport"
PALETTE = [(250, 0, 0), (0, 0, 250), (0, 250, 0)]
LOWEST_CONTRAST = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const light = (...colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const grounds = e => e ? [...grounds(e.parentElement), getComputedStyle(e).backgroundColor] : [];
  const texts = [...document.querySelectorAll("main *")].filter(e => [...e.childNodes].some(n => n.data?.trim()));
  return Math.min(...texts.map(e => {
    const ratio = light(...grounds(e)) / light(getComputedStyle(e).color);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and holds it to what every report promises, in light and dark and at phone width."""
    page, trouble = browser.new_page(), []
    page.on("request", lambda request: request.url.endswith("/report.html") or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))

    def open_report(text):
        (tmp_path / "report.html").write_text(text, encoding="utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        grounds = set()
        for scheme, width in (("dark", 340), ("light", 1100)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5
            grounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(grounds) == 2
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        assert not trouble
        assert GAP not in text
        assert len(text) < 400_000
        return page

    yield open_report
    page.close()


def report_of(result):
    return ((result.private_path or result.path) / "report.html").read_text(encoding="utf-8")


def with_answers(manifest, source, output, key, answers, verdict="passed", measure=None):
    """The manifest for another interface, and a kept result for each input with its two answers."""
    figures = OutputMetrics(output=str(key), verdict=verdict, measure=measure)
    check = manifest.checks[0].model_copy(update={"outputs": [figures], "verdict": verdict})
    where = (check.subject, check.file, check.runtime)
    results = [
        SampleResult(*where, Sample(f"sample {index}", {source.key: value}), {key: expected}, {key: actual}, False)
        for index, (value, expected, actual) in enumerate(answers)
    ]
    return manifest.model_copy(update={"inputs": [source], "outputs": [output], "checks": [check]}), results


def pictures_in(page):
    addresses = page.locator("img").evaluate_all("images => images.map(image => image.src)")
    files = (io.BytesIO(base64.b64decode(address.partition(",")[2])) for address in addresses)
    return [np.asarray(Image.open(file).convert("RGB"), int) for file in files]


@pytest.mark.parametrize(
    ("route", "section", "expected"),
    [
        ("onnx", "#answers", "Similarity of embedding"),
        ("onnx", "header", "Your own data"),
        ("unchecked", "header", "Whether the export gives the same outputs as the source"),
        ("kneron", "header", "Kneron's compiler"),
        ("findings", "#findings", "ReduceL2"),
        ("rknn", "header", "The RK3588 itself"),
        ("libspconv", "#answers", "Difference, up to"),
        ("lidar", "#usage", "voxelise"),
        ("speech", "#answers", "four two seven one"),
        ("failed", "#divergence", "relu1"),
        ("auto", "header", "within the threshold: embedding similarity of at least 0.95"),
        ("auto", "#trials", "kept"),
        ("auto", "#quantization", "clipping range"),
    ],
)
def test_every_route_starts_with_its_verdict(show, exported, route, section, expected):
    result = exported(route)
    page = show(report_of(result))
    assert page.inner_text("main").lower().startswith(result.verdict)
    assert expected in page.inner_text(section)
    if route == "findings":  # Exported without a mean and std, so that no program can send it a picture.
        assert "Export with --mean, --std and --bake-normalization" in page.inner_text("#usage")
    else:
        assert bool(page.locator("pre").count()) == (result.verdict != "failed")


def test_operators_are_counted_before_and_after(show, exported):
    rows = [row.split() for row in show(report_of(exported("onnx"))).locator(".operators tr").all_inner_texts()]
    assert ["BatchNormalization", "3", "0"] in rows
    assert rows[-1] == ["All", "14", "8"]


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_first_divergence_is_marked_above_the_limit(show, exported):
    chart = show(report_of(exported("failed"))).locator("#divergence .chart")
    (x, y), limit = centre(chart.locator("circle.bad")), centre(chart.locator("line.limit"))[1]
    earlier = [place for place in map(centre, chart.locator("circle.small").all()) if place[0] < x]
    assert chart.locator("circle.bad").text_content().startswith("relu1")
    assert y < limit < min(height for _, height in earlier)


def test_a_very_deep_graph_keeps_its_mark_and_a_small_report(show, exported):
    manifest = exported("failed").model_copy(deep=True)
    layers = [LayerError(tensor=f"t{index}", relative_l2=None if index > 19_000 else 1e-7) for index in range(20_000)]
    layers[7001] = LayerError(tensor="relu1", relative_l2=0.5)
    manifest.first_divergence.layers = layers
    assert len(text := render_report(manifest)) < 30_000
    assert show(text).locator("circle.bad").get_attribute("cx") == "35.01%"


def test_trials_are_plotted_by_size_and_agreement(show, exported):
    trials = [
        Trial(recipe="all int8", precision="int8", size=1_100_000, agreement=0.93, seconds=1, reason="too far off"),
        Trial(recipe="mixed", precision="int8", size=1_400_000, agreement=0.996, seconds=1, kept=True),
        Trial(recipe="fp16", precision="fp16", size=2_000_000, agreement=1.0, seconds=1, reason="larger"),
        Trial(recipe="odd", precision="int8", size=None, agreement=None, seconds=1, reason="not built"),
    ]
    budget = Budget(min_agreement=0.99, measure="embedding similarity", calibration_samples=["a"], trials=trials)
    section = show(render_report(exported("onnx").model_copy(update={"budget": budget}))).locator("#trials")
    (x1, y1), (x2, y2), (x3, y3) = map(centre, section.locator("circle").all())
    assert (x3 - x2) / (x2 - x1) == pytest.approx(2, rel=0.01)
    assert y1 > centre(section.locator("line.limit"))[1] > y2 > y3
    assert section.locator("circle.good").text_content() == "mixed: 1.4 MB, 0.996"
    assert "not built" in section.inner_text()


def with_quantization(manifest, name="stem_out", **changes):
    """The manifest with a record in which the second of three tensors did the harm."""

    def effects(*errors):
        return [TensorEffect(tensor=each, error=error) for each, error in zip(("x", name, "y"), errors, strict=True)]

    record = Quantization(
        held_back=16,
        error_before=8,
        error_after=2,
        repairs=[
            Repair(name="gates", tensors=[name], error_before=8, error_after=2, kept=True),
            Repair(name="gates", tensors=["a", "b", "c", "d"], error_before=2, error_after=2.2, kept=False),
            Repair(name=name, error_before=2, error_after=2, kept=False),
        ],
        effects_before=effects(0.05, 5, 0.5),
        effects_after=effects(0.05, 0.05, 0.5),
        worst_tensors=[ChannelRanges(tensor=name, share=0.99, channels=200, ranges=[(0, 0.5), (-20, 20), (-40, 60)])],
        wide_layers=[name, "head"],
    )
    budget = Budget(min_agreement=0.9, measure="m", calibration_samples=[], trials=[])
    budget.quantization = record.model_copy(update=changes)
    return manifest.model_copy(update={"budget": budget})


def bars_of(chart):
    """The lower and the upper end of each bar, in percent of the axis."""
    return np.array(re.findall(r",-([\d.]+)V-([\d.]+)", chart.locator("path").get_attribute("d")), float).tolist()


def test_the_quantiser_is_explained(show, exported):
    section = show(render_report(with_quantization(exported("onnx")))).locator("#quantization")
    before, after, channels = section.locator(".chart").all()
    # Both have the four decades from 0.001 to 10.
    assert [round(top) for _, top in bars_of(before)] == [42, 92, 67]
    assert [round(top) for _, top in bars_of(after)] == [42, 42, 67]
    assert before.locator("circle.bad").text_content() == "stem_out: 5"
    assert np.diff(bars_of(channels)).ravel() == pytest.approx([1, 40 / 1.5, 100 / 1.5], abs=0.02)
    text = " ".join(section.inner_text().split())
    assert "is 8 with plain rounding, and 2 after the repairs: 75% less." in text
    assert "99.0% of the squared error. Its narrowest channel spans 0.5% of its range." in text
    assert "3 of 200 channels" in text
    assert f"gates kept {REPAIRS['gates']} At stem_out 8 2 75% less" in text
    assert f"gates not kept {REPAIRS['gates']} At a, b, c and 1 more 2 2.2 10% more" in text
    assert "2 layers kept in higher precision stem_out, head" in text


def test_the_quantisers_names_stay_text(show, exported):
    name = "</title></svg></code>\"'><img src=x id=planted>{{ 7 * 7 }}\u202e" + "w" * 300
    page = show(render_report(with_quantization(exported("onnx"), name)))
    assert not page.locator("#planted").count()
    assert page.inner_text("#quantization").count("<img src=x id=planted>{{ 7 * 7 }}\\u202e") == 4


def test_a_very_deep_quantised_graph_keeps_its_worst_tensor_and_a_small_report(exported):
    effects = [TensorEffect(tensor=f"t{index}", error=0.01) for index in range(20_000)]
    effects[7001] = TensorEffect(tensor="stem_out", error=5)
    text = render_report(with_quantization(exported("onnx"), effects_before=effects, effects_after=effects))
    assert len(text) - len(render_report(exported("onnx"))) < 20_000
    assert text.count("stem_out: 5") == 2


@given(st.lists(st.tuples(st.floats(), st.floats()), max_size=3))
def test_any_figures_of_the_quantiser_can_be_plotted(exported, pairs):
    effects = [TensorEffect(tensor="t", error=first) for first, _ in pairs]
    changes = {
        "repairs": [Repair(name="stem", error_before=first, error_after=second, kept=True) for first, second in pairs],
        "worst_tensors": [ChannelRanges(tensor="t", share=1, channels=len(pairs), ranges=pairs)],
    }
    text = render_report(with_quantization(exported("failed"), effects_before=effects, effects_after=[], **changes))
    assert GAP not in text
    assert not re.search(r"nan%|[,V]-(nan|inf)", text)


def test_every_repair_has_its_sentence(exported):
    tried = {repair.name for repair in exported("auto").budget.quantization.repairs}
    assert tried.union(rewrite.name for rewrite in quantizer._rewrites(RULES)) == REPAIRS.keys()


def test_the_summary_has_one_line_on_the_repairs(exported):
    print_summary(Console(file=(text := io.StringIO())), with_quantization(exported("onnx")))
    line = "  Quantiser kept 1 of 3 repairs; error against plain rounding: 75% less; 2 layers kept in higher precision"
    assert line in text.getvalue().splitlines()


def test_labels_have_the_palette_and_one_wrong_pixel_shows(show, exported):
    expected = np.zeros((1, 1024, 2048), np.int64)
    expected[:, :, 1024:] = 1
    actual = expected.copy()
    actual[0, 257, 1537] = 2
    output = Output(name="y", postprocess=[Argmax()], classes=["road", "sky", "tree"], palette=PALETTE)
    answers = [(np.zeros((1, 1024, 2048, 3), np.uint8), expected, actual)]
    page = show(
        render_report(
            *with_answers(exported("onnx"), Input(name="x", kind="image"), output, output.labels_key, answers)
        )
    )
    source, export, difference = pictures_in(page)
    for overlay in (source, export):
        np.testing.assert_allclose(overlay[100, [50, 350]], 0.6 * np.array(PALETTE[:2]), atol=6)
    assert np.abs(np.argwhere(difference[..., 0] > 150) - (50, 300)).max() <= 3
    assert "1 of 2,097,152 pixels differ" in page.inner_text("#answers")
    assert page.inner_text(".legend").split()[:2] == ["road", "sky"]


def test_the_difference_of_two_maps_is_where_they_differ(show, exported):
    expected = np.zeros((1, 4, 20, 30), np.float32)
    expected[0, 1, 5, 6] = -8
    actual = expected.copy()
    actual[0, 3, 12, 25] = 0.5
    parts = with_answers(
        exported("onnx"), Input(name="x", kind="points"), Output(name="y"), "y", [(0, expected, actual)]
    )
    lit = [
        np.argwhere((each != each[0, 0]).any(-1)[::-1]).tolist() for each in pictures_in(show(render_report(*parts)))
    ]
    assert lit == [[[5, 6]], [[5, 6], [12, 25]], [[12, 25]]]


def test_similarities_are_cosines(show, exported):
    answers = [(0, np.float32([[1, 0]]), np.float32([[3, 4]])), (0, np.float32([[0, 2]]), np.float32([[0, 0]]))]
    parts = with_answers(exported("onnx"), Input(name="x"), Output(name="y", task="embedding"), "y", answers)
    assert show(render_report(*parts)).locator("td.cell").all_inner_texts() == ["0.60", "-", "0.80", "-"]


def test_the_measure_chooses_the_picture(show, exported):
    scores = np.float32([[[[1, 0]], [[0, 1]]]])
    for name, answer, expected in (("labels", scores, "No pixel differs"), ("embedding", scores[0, 0], "With itself")):
        answers = [(0, answer, answer)]
        parts = with_answers(
            exported("onnx"),
            Input(name="x"),
            Output(name="y"),
            "y",
            answers,
            measure=task_with_measure(name).measure.title,
        )
        assert expected in show(render_report(*parts)).inner_text("#answers")


def test_a_changed_winner_is_marked(show, exported):
    answers = [(0, np.float32([[1, 5, 4]]), np.float32([[1, 4, 5]]))]
    parts = with_answers(
        exported("onnx"),
        Input(name="x"),
        Output(name="y", classes=["a", "b", "c"]),
        "y",
        answers,
        measure="top-1 agreement",
    )
    assert show(render_report(*parts)).locator("mark").all_inner_texts() == ["c", "b"]


def test_only_the_differing_words_are_marked(show, exported):
    manifest = exported("speech").model_copy(deep=True, update={"contents": "private"})
    said = Transcript(sample="a.wav", reference="one two three four", candidate="one <b>too</b> three four five")
    manifest.checks[-1].outputs[0].transcripts = [said]
    assert show(render_report(manifest)).locator("mark").all_inner_texts() == ["two", "<b>too</b>", "five"]


def test_names_and_metadata_stay_text(show, exported):
    name = "</pre></title>\"'><img src=x id=planted>{{ 7 * 7 }}\x1b\u202e\udc80" + "w" * 300
    manifest = exported("failed").model_copy(deep=True)
    manifest.source.name = manifest.reason = manifest.broken_by = manifest.steps[0].change = name
    manifest.first_divergence.tensor = manifest.first_divergence.layers[0].tensor = manifest.inputs[0].name = name
    manifest.warnings = manifest.advice = manifest.checks[0].samples = [name]
    manifest.options["meta"], manifest.operators.before[name] = {name: name}, 1
    manifest.target.name, manifest.target.chip, manifest.target.opset = "kneron", name, 11
    manifest.target.findings = [{"node": name, "operator": name, "problem": name, "remedy": name}]
    for manifest.verdict in ("failed", "passed"):
        page = show(render_report(manifest))
        assert not page.locator("#planted").count()
        assert "<img src=x id=planted>{{ 7 * 7 }}\\x1b\\u202e\\udc80" in page.inner_text("header")


def test_an_inconclusive_export_says_so(show, tmp_path, out):
    model = save(tmp_path / "m.onnx", "g (float[4] x) => (float[4] y) { y = Sub(x, x) }")
    header = show(report_of(onnxport.export(model, to="onnx", out=out))).inner_text("header")
    assert header.startswith("Inconclusive")
    assert "all zero for every input" in header


def test_a_fault_in_a_picture_costs_only_the_picture(exported, monkeypatch):
    monkeypatch.setattr(html, "panels_for", lambda *_: 1 / 0)
    text = render_report(exported("onnx"))
    assert f"{GAP} (ZeroDivisionError) kept the pictures out" in text
    assert "InferenceSession" in text


def test_a_fault_in_the_page_leaves_the_verdict(exported, monkeypatch):
    monkeypatch.setattr(html.wording, "checked_lines", lambda *_: 1 / 0)
    text = render_report(exported("failed"))
    assert "<h1>Failed</h1>" in text
    assert "merge-casts" in text
    assert GAP in text


SHAPES = arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=3) | st.just((1, 3, 2, 900)) | st.just((2, 3))
TYPES = st.sampled_from(["f2", "f4", "f8", "i8", "u8", "u1", "?", "U2"])


@pytest.mark.parametrize("examples", sweep_except([75, 300], 75))
@pytest.mark.filterwarnings("error")
def test_any_answers_can_be_drawn(exported, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        assert_draws_some_answers(exported, data)

    check()


def assert_draws_some_answers(exported, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    def answer():
        shape, dtype = data.draw(SHAPES), data.draw(TYPES)
        pixels = arrays.arrays(pick("f8", "u1"), pick((1, 2, 3, 3), (1, 2, 2, 1), (1, 0, 2, 3), (3,)))
        return [*map(data.draw, (pixels, arrays.arrays(dtype, shape), arrays.arrays(pick(dtype, "f4"), shape)))]

    source = Input(name="x", kind=pick("tensor", "image", "points"))
    output = Output(name="y", task=pick(None, "embedding", "labels"), classes=pick(None, ["a"]), palette=[(-1, 9, 300)])
    answers = [answer() for _ in range(pick(1, 2))]
    assert GAP not in render_report(
        *with_answers(
            exported("onnx"),
            source,
            output,
            "y",
            answers,
            pick("passed", "failed"),
            pick(None, *(task.measure.title for task in all_tasks())),
        )
    )


@given(st.lists(st.tuples(st.none() | st.integers(0, 10**12), st.none() | st.floats()), max_size=4), st.floats(0, 1))
def test_any_figures_can_be_plotted(exported, figures, needed):
    manifest = exported("failed").model_copy(deep=True)
    trials = [Trial(recipe="r", precision="int8", size=size, agreement=value, seconds=0) for size, value in figures]
    manifest.budget = Budget(min_agreement=needed, measure="m", calibration_samples=[], trials=trials)
    manifest.first_divergence.layers = [LayerError(tensor="relu1", relative_l2=value) for _, value in figures]
    for _, manifest.checks[0].outputs[0].relative_l2 in figures:
        text = render_report(manifest)
        assert GAP not in text
        assert "nan%" not in text
