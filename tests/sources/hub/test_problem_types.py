"""A classifier's `problem_type` decides how its logits are read, as it does in transformers' pipelines."""

import json

import pytest

import hub_models
import onnxport
from onnxport import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.inference.results import run_inputs
from onnxport.sources.hub.kinds import kind_of

MULTI_LABEL = "multi-label-classification"
NAMES = dict(enumerate("abcdef"))


def picture_classifier(folder, problem, names=NAMES):
    import transformers

    hub_models.resnet(folder)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=names)
    config.problem_type = problem
    return hub_models.saved(folder, transformers.ResNetForImageClassification, config)


def by_the_pipeline(kind, folder, inputs):
    """For each input, the score of each class."""
    import transformers

    parts = {}
    if kind == "image":
        parts["image_processor"] = transformers.ConvNextImageProcessorPil.from_pretrained(folder)
    pipeline = transformers.pipeline(f"{kind}-classification", str(folder), device="cpu", **parts)
    return [{each["label"]: each["score"] for each in pipeline(one, top_k=len(NAMES))} for one in inputs]


def exported_and_run(folder, samples, out):
    result = onnxport.export(folder, to="onnx", out=out, samples=samples)
    assert result.verdict == "passed", result.reason
    return result, run_inputs(out, samples, None).json["results"]


def figures_of(manifest):
    return next(check for check in manifest.checks if check.file == manifest.target.file).outputs[0]


def assert_has_the_labels(results, expected):
    for result, scores in zip(results, expected, strict=True):
        labels = {name: score for name, score in scores.items() if score > 0.5}
        assert {each["name"]: each["score"] for each in result["classes"]} == pytest.approx(labels, abs=1e-5)
        top = {each["name"]: each["score"] for each in result["outputs"]["logits"]["top"]}
        assert top == pytest.approx(dict(list(scores.items())[:5]), abs=1e-5)


@pytest.mark.parametrize(("problem", "names"), [("multi_label_classification", NAMES), (None, {0: "cat"})])
def test_pictures_get_the_labels_of_the_pipeline(tmp_path, faces, out, problem, names):
    folder, files = picture_classifier(tmp_path / "model", problem, names), sorted(faces.iterdir())
    manifest, results = exported_and_run(folder, files, out)
    assert (manifest.task, figures_of(manifest).measure) == (MULTI_LABEL, "label set agreement")
    assert_has_the_labels(results, by_the_pipeline("image", folder, map(str, files)))
    assert len(names) == 1 or any(1 < len(each["classes"]) < len(names) for each in results)
    with pytest.raises(OnnxportError, match=f"is a model for {MULTI_LABEL}"):
        onnxport.export(folder, to="onnx", out=out, task="classification")


def test_texts_get_the_labels_of_the_pipeline(tmp_path, out):
    settings = {"id2label": NAMES, "problem_type": "multi_label_classification"}
    folder = hub_models.bert(tmp_path / "model", "BertForSequenceClassification", **settings)
    (tmp_path / "texts.txt").write_text("\n".join(hub_models.TEXTS))
    manifest, results = exported_and_run(folder, [tmp_path / "texts.txt"], out)
    assert manifest.task == MULTI_LABEL
    assert_has_the_labels(results, by_the_pipeline("text", folder, hub_models.TEXTS))
    assert any(1 < len(each["classes"]) < len(NAMES) for each in results)


def test_a_regression_gives_the_numbers_of_the_pipeline_and_no_class(tmp_path, faces, out):
    folder, files = picture_classifier(tmp_path / "model", "regression"), sorted(faces.iterdir())
    manifest, results = exported_and_run(folder, files, out)
    assert (manifest.task, manifest.task_assumed, figures_of(manifest).assumed) == ("tensors", False, False)
    for result, numbers in zip(results, by_the_pipeline("image", folder, map(str, files)), strict=True):
        logits = result["outputs"]["logits"]
        assert logits["values"] == pytest.approx([numbers[name] for name in NAMES.values()], abs=1e-5)
        assert ("class" in result, "top" in logits) == (False, False)


@pytest.mark.parametrize(
    "model", [{"architectures": ["BertForSequenceClassification"], "vocab_size": 9}, {"architecture": "resnet18"}]
)
@pytest.mark.parametrize(
    ("problem", "task"),
    [
        (None, "classification"),
        ("single_label_classification", "classification"),
        ("multi_label_classification", MULTI_LABEL),
        ("regression", "tensors"),
    ],
)
def test_the_settings_alone_give_the_task(tmp_path, model, problem, task):
    (tmp_path / "config.json").write_text(json.dumps(model | {"problem_type": problem}))
    assert kind_of(HubFolder(tmp_path)).task == task
