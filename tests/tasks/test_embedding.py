import pytest
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import onnxport
from onnxport import OnnxportError
from support import cli

OPTIONS = {"to": "onnx", "std": 255, "outputs": "hidden", "task": "embedding"}


def test_rank1_is_scikit_learns_nearest_neighbour(digit_classifier, out):
    onnxport.export(digit_classifier.model, out=out, **OPTIONS)
    result = onnxport.evaluate(out, samples=digit_classifier.folder, labels=digit_classifier.folder)
    nearest = KNeighborsClassifier(1, metric="cosine")
    expected = cross_val_score(nearest, digit_classifier.hidden, digit_classifier.labels, cv=LeaveOneOut()).mean()
    assert (result.task, result.metric, result.samples) == ("embedding", "rank1", 240)
    assert 0.8 < result.value == pytest.approx(expected) != 1
    assert result.metrics.worst_samples[0].expected not in result.metrics.worst_samples[0].predicted


def test_the_thresholds_for_a_door_are_in_the_summary_the_manifest_and_the_report(digit_classifier, out):
    data = {"samples": digit_classifier.folder, "labels": digit_classifier.folder}
    rates = onnxport.export(digit_classifier.model, out=out, **data, **OPTIONS).accuracy.metrics.accept_rates
    loose, strict = rates.points
    assert (loose.tar > strict.tar > 0, loose.threshold < strict.threshold < 1) == (True, True)
    printed = cli("eval", out, "--samples", data["samples"], "--labels", data["labels"]).stdout
    page = (out / "report.html").read_text()
    for text in (printed, cli("inspect", out).stdout, page):
        assert f"with a cosine threshold of {strict.threshold:.9g}" in text
        assert "95% interval" in text
    assert "true accept rate against false accept rate" in page


def test_calibration_leaves_whole_identities_to_judge(digit_classifier, out):
    pairs = [file for file in digit_classifier.files if file.stem in ("0", "1")]
    options = {"precision": "int8", "samples": pairs, "labels": digit_classifier.folder}
    result = onnxport.export(digit_classifier.model, out=out, **options, **OPTIONS)
    assert (result.verdict, result.accuracy.samples, len(result.budget.calibration_samples)) == ("passed", 10, 10)
    assert result.checks[0].outputs[0].other_measures["same nearest neighbour"] > 0.7


def test_one_sample_of_each_identity_is_no_search(digit_classifier, out):
    onnxport.export(digit_classifier.model, out=out, **OPTIONS)
    singles = [file for file in digit_classifier.files if file.stem == "0"]
    with pytest.raises(OnnxportError, match="digits has 10 identities in 10 samples"):
        onnxport.evaluate(out, samples=singles, labels=digit_classifier.folder)
