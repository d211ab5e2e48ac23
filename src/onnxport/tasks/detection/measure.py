"""The agreement of two builds' boxes in a picture. Tasks whose boxes have extras build on it."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from onnxport.core.panels import Gallery, Panel
from onnxport.processing import Array
from onnxport.processing.boxes import CANDIDATES, CLASS_SCORES
from onnxport.program.ports import Interface
from onnxport.tasks.detection.accuracy import (
    suppression,
)
from onnxport.tasks.detection.agreement import (
    box_agreement,
    candidate_importance,
    duplicate_importance,
    too_few_boxes,
)
from onnxport.tasks.detection.results import Detections, counted_classes
from onnxport.tasks.detectors import worst_first
from onnxport.tasks.drawing import data_url
from onnxport.tasks.parts import (
    Agreement,
    Comparison,
    DecodedMeasure,
)

_LOWEST_SCORE = 1e-35
_MAX_PICTURES = 4
_PICTURE_SIDE = 480


class BoxAgreement(DecodedMeasure):
    """How far two sets of boxes in a picture are the same: in place, class and score."""

    key = "boxes"
    title = "box agreement"
    answers_decide = True
    default_threshold = 0.85
    smooth_values: ClassVar[tuple[str, ...]] = (CANDIDATES, CLASS_SCORES)
    score_column: ClassVar[int] = 4
    result: ClassVar[type[Detections]] = Detections
    heading: ClassVar[str] = "Boxes"
    """Of its pictures in the report."""

    def smooth_answer(self, values: Sequence[Array]) -> Sequence[Array]:
        return [*values, np.log(np.maximum(values[1], _LOWEST_SCORE))]

    def importances(self, answer: Sequence[Array], interface: Interface) -> Sequence[Array]:
        threshold = suppression(interface).score_threshold
        candidates, class_scores, *_, log_scores = answer
        of_boxes, of_scores = candidate_importance(candidates, class_scores, threshold)
        of_extras, *of_others = self.extra_importances(answer, of_boxes, of_scores.max(1, initial=0) / 4, interface)
        of_duplicates = duplicate_importance(candidates, log_scores, threshold)
        return [np.concatenate([of_boxes, of_extras], 1), of_scores, *of_others, of_duplicates]

    def extra_importances(
        self, answer: Sequence[Array], of_boxes: Array, counts: Array, interface: Interface
    ) -> Sequence[Array]:
        """Return the importance of the candidates' extras, and of any further `smooth_values`.

        `of_boxes` is that of their corners, and `counts` says how much each candidate counts, up to 1.
        """
        return [np.tile(of_boxes[:, :2], answer[0].shape[1] // 2 - 2)]

    def compare(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        return box_agreement(expected, actual, suppression(interface).score_threshold)

    def too_little(self, expected: Sequence[Array], interface: Interface) -> str | None:
        return too_few_boxes([each[:, self.score_column] for each in expected], suppression(interface).score_threshold)

    def panel(self, comparison: Comparison) -> Panel | None:
        interface = comparison.interface
        if not comparison.is_decoded:
            return None
        scored = [(self.compare(pair.expected, pair.actual, interface), pair) for pair in comparison.pairs]
        rows = []
        for agreement, pair in worst_first(scored)[:_MAX_PICTURES]:
            pixels = pair.sample.values[comparison.source.key][0]
            views = []
            for side, detections in (("Source", pair.expected), ("Export", pair.actual)):
                found = self.result.of_answer(pair.sample.name, detections, interface.outputs[0])
                caption = f"{side}: {counted_classes(found.labels, found.port)}"
                views.append((caption, data_url(found.drawn_on(pixels, _PICTURE_SIDE), "JPEG", quality=70)))
            rows.append((f"{pair.sample.name}, agreement {agreement.value:.3f}", views))
        return (
            Panel(self.heading, Gallery(rows), "The pictures with the lowest agreement come first.") if rows else None
        )
