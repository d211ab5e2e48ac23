"""Intervals against known truths. The builds are simulated, so that their true loss is known."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import beta
from sklearn.metrics import roc_curve

from onnxport.core.job import Job
from onnxport.core.running import Sample
from onnxport.labels.boxes import TrueBoxes
from onnxport.processing.boxes import NonMaxSuppression
from onnxport.program.ports import Input, Interface, Output
from onnxport.search.samples import split_samples, without_calibration_samples
from onnxport.tasks import find_task
from onnxport.tasks.classification.accuracy import Ranked
from onnxport.tasks.detection.results import Detections
from onnxport.tasks.embedding.accept_rates import accept_rates
from onnxport.tasks.parts import Agreement, Metric
from onnxport.tasks.segmentation.accuracy import Overlap
from onnxport.verification.accuracy import GroundTruth
from onnxport.verification.agreement import derived_samples, estimate_agreement

PORT = Output(name="y", shape=[1, 4], dtype="float32")
NMS = NonMaxSuppression(score_threshold=0.25, iou_threshold=0.5, max_boxes=100)
INTERFACE = Interface(inputs=[Input(name="x")], outputs=[PORT])


def truth_for(task, labels):
    task = find_task(task)
    return GroundTruth(task, task.metric(PORT, INTERFACE.model_copy(update={"postprocess": [NMS]})), labels)


def drop_of(task, source, build):
    grades = tuple({str(at): grade for at, grade in enumerate(side)} for side in (source, build))
    truth = truth_for(task, dict.fromkeys(grades[0], 0))
    return truth.estimate_drop(grades, *map(truth.score, grades))


def top1_drop(random, count, loss):
    """A source with a top-1 of 0.8, and a build that loses `loss` and also gains on 2% of the samples."""
    luck = random.random(count)
    sides = luck < 0.8, (loss + 0.02 <= luck) & (luck < 0.82)
    return drop_of("classification", *([Ranked(0, [int(not right)], 0) for right in side] for side in sides))


def changed_classes(random, count, loss):
    return [Agreement(float(each >= loss), answer_weight=1) for each in random.random(count)]


def skewed_cosines(random, count, loss):
    return [Agreement(1 - loss * each / np.exp(0.5)) for each in random.lognormal(0, 1, count)]


def lost_boxes(random, count, loss):
    """Pictures have 1 to 9 boxes, and hard ones lose several."""
    boxes = random.integers(1, 10, count)
    lost = random.binomial(boxes, random.beta(0.5, 0.5 / loss - 0.5, count))
    return [Agreement(1 - gone / n, weight=n, answer_weight=1) for gone, n in zip(lost, boxes, strict=True)]


def by_agreement(simulate, limit):
    def judge(random, count, loss):
        estimate = estimate_agreement(dict(enumerate(simulate(random, count, loss))))
        return estimate.at_least(1 - limit)

    return judge, limit


JUDGES = {
    "top-1 loss": (lambda random, count, loss: top1_drop(random, count, loss).at_most(0.02), 0.02),
    "top-1 agreement": by_agreement(changed_classes, 0.04),
    "cosine": by_agreement(skewed_cosines, 0.05),
    "box agreement": by_agreement(lost_boxes, 0.15),
}
QUICK = pytest.param(1000, 20, id="1000-quick")
THOROUGH = [pytest.param(count, 1000, marks=pytest.mark.sweep) for count in (16, 64, 1000)]


@pytest.mark.parametrize(("count", "builds"), [(16, 100), (64, 100), QUICK, *THOROUGH])
@pytest.mark.parametrize("name", JUDGES)
def test_at_most_one_in_twenty_builds_over_the_limit_passes_even_as_the_best_of_ten(name, count, builds):
    judge, limit = JUDGES[name]
    random = np.random.default_rng(count)
    verdicts = Counter()
    for _ in range(builds):
        losses = limit * random.uniform(1.001, 1.05, 10)
        # The choice sees samples of its own. The luckiest of the ten there is then tested.
        best = max(losses, key=lambda loss: np.mean(random.random(count) >= loss))
        verdicts[judge(random, count, best)] += 1
    assert verdicts["passed"] <= 0.05 * builds, verdicts


@pytest.mark.parametrize("name", JUDGES)
def test_enough_samples_settle_a_clear_case(name):
    judge, limit = JUDGES[name]
    random = np.random.default_rng(0)
    assert (judge(random, 3000, limit / 10), judge(random, 3000, 2.5 * limit)) == ("passed", "failed")


@pytest.mark.parametrize(("misses", "count"), [(0, 16), (1, 16), (0, 300), (9, 300), (30, 64)])
def test_counted_answers_get_clopper_and_pearsons_interval(misses, count):
    estimate = estimate_agreement({at: Agreement(float(at >= misses), answer_weight=1) for at in range(count)})
    exact = beta.ppf(0.025, count - misses, misses + 1), beta.ppf(0.975, count - misses + 1, misses) if misses else 1
    assert estimate.interval == pytest.approx(exact, abs=0.12 * (exact[1] - exact[0]))


def test_a_flip_between_near_equal_classes_counts_little_at_any_scale():
    agreement = find_task("classification").measure.agreement
    clear, close = np.float32([[6, 1, 0]]), np.float32([[3, 2.98, 0]])
    for scale in (1, 1e-3):
        kept = [agreement(scale * clear, scale * clear, 0.1)] * 9
        near, wrong = (agreement(scale * scores, scale * scores[:, [1, 0, 2]], 0.1) for scores in (close, clear))
        assert estimate_agreement(dict(enumerate([*kept, near]))).value > 0.99
        assert estimate_agreement(dict(enumerate([*kept, wrong]))).value == pytest.approx(0.9)


def pictures_with_boxes(random):
    grades = {}
    for name in range(30):
        corners = random.uniform(0, 100, (6, 2))
        true = np.column_stack([corners, corners + 30, random.random(6) < 0.15, random.integers(0, 3, 6)])
        found = np.tile(true, (2, 1))
        found[:, :4] += random.normal(0, 3, (12, 4))
        found[:, 4] = random.random(12)
        result = Detections.of_answer("", found[np.argsort(-found[:, 4])], PORT)
        grades[str(name)] = truth_for("detection", {}).metric.grade(TrueBoxes(true, in_pixels=True), result)
    return grades


def masks(random):
    def overlap(true, predicted):
        return Overlap(Counter(true.tolist()), Counter(predicted.tolist()), Counter(true[true == predicted].tolist()))

    return {str(name): overlap(*random.integers(0, 2 + name % 3, (2, 20))) for name in range(30)}


def transcripts(random):
    return {str(name): tuple(" ".join(random.choice(list("abc"), 2 + name % 5)) for _ in "ab") for name in range(30)}


def classes(random):
    return {str(name): Ranked(name % 3, [random.integers(3)], 0) for name in range(30)}


@pytest.mark.parametrize(
    ("task", "make", "tolerance"),
    [
        ("detection", pictures_with_boxes, 0.005),  # COCO takes 101 points of each curve.
        ("segmentation", masks, 1e-9),
        ("speech", transcripts, 1e-9),
        ("classification", classes, 1e-9),
    ],
)
def test_a_metrics_quick_resampling_is_its_score_on_repeated_samples(task, make, tolerance):
    random = np.random.default_rng(0)
    metric, grades = truth_for(task, {}).metric, make(random)
    counts = random.multinomial(30, [1 / 30] * 30, 3).astype(float)
    np.testing.assert_allclose(
        metric.resampling(grades)(counts), Metric.resampling(metric, grades)(counts), atol=tolerance
    )


def people(random, noise):
    """Ten samples of each of 30 people. `noise` has a value for each person."""
    vectors = np.repeat(random.normal(size=(30, 32)), 10, 0) + np.repeat(noise, 10)[:, None] * random.normal(
        size=(300, 32)
    )
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), [str(at // 10) for at in range(300)]


def test_misses_of_few_people_widen_the_interval_of_rank_1():
    vectors, names = people(np.random.default_rng(0), np.where(np.arange(30) < 3, 30, 0.1))
    grades = {str(at): pair for at, pair in enumerate(zip(names, vectors, strict=True))}
    truth = truth_for("embedding", {name: identity for name, (identity, _) in grades.items()})
    estimate = truth.estimate(grades, truth.score(grades))
    assert estimate.value == pytest.approx(0.9, abs=0.02)
    assert estimate.low < 0.83  # 27 misses among 300 independent samples would give 0.87.


@pytest.mark.parametrize("shared", [0, 10], ids=["apart", "all near a cosine of 1"])
def test_accept_rates_are_those_of_the_roc_curve(shared):
    vectors, names = people(np.random.default_rng(0), np.full(30, 1.0))
    vectors = (vectors + shared) / np.linalg.norm(vectors + shared, axis=1, keepdims=True)
    rows, columns = np.triu_indices(300, 1)
    cosines, is_same = (vectors[rows] * vectors[columns]).sum(1), rows // 10 == columns // 10
    fars, tars, _ = roc_curve(is_same, cosines)
    rates = accept_rates(vectors, names)
    assert (rates.genuine_pairs, rates.impostor_pairs, [each.far for each in rates.points]) == (
        1350,
        43500,
        [0.01, 0.001],
    )
    for each in rates.points:
        assert each.tar == pytest.approx(tars[fars <= each.far].max(), abs=2e-3)
        assert np.mean(cosines[is_same] >= each.threshold) == pytest.approx(each.tar, abs=1e-6)
        assert 0.9 * each.far < np.mean(cosines[~is_same] >= each.threshold) <= each.far
    assert [each.far for each in accept_rates(vectors[:40], names[:40]).points] == [0.01]


def frames(file, count):
    return [
        Sample(f"{file}{at}", {"x": np.array([at, ord(file)])}, file=Path(file), seconds=at / 2) for at in range(count)
    ]


def test_neighbouring_frames_stay_on_one_side_and_count_once(tmp_path):
    calibration, test = split_samples(frames("a", 40), None, needs_test_set=True)
    assert [each.seconds // 5 for each in calibration] == [0] * 10 + [2] * 10
    assert len(test) - len(derived_samples(test)) == 6
    sides = split_samples([each for file in "abcd" for each in frames(file, 5)], None, needs_test_set=True)
    assert [{each.file.name for each in side} for side in sides] == [{"a", "c"}, {"b", "d"}]
    other_frame = frames("a", 9)[8]
    left = without_calibration_samples(frames("a", 4) + frames("b", 4), [other_frame], Job(tmp_path))
    assert {each.file.name for each in left} == {"b"}
