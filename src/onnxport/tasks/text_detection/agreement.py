"""How far two sets of text regions are the same answer."""

from collections.abc import Sequence

import numpy as np

from onnxport.core.messages import counted
from onnxport.core.panels import Gallery, Panel
from onnxport.processing import Array
from onnxport.processing.text_regions import TEXT_MAP, FindRegions
from onnxport.program.ports import Interface
from onnxport.tasks.detectors import weights, worst_first
from onnxport.tasks.drawing import data_url
from onnxport.tasks.parts import Agreement, Comparison, DecodedMeasure
from onnxport.tasks.text_detection.results import with_regions

_ACROSS = (0.5, 0.75)
"""The overlap across a line at which two regions begin to count as one, and at which they fully do.

One more row of pixels in a line's core makes its region about three rows higher, and changes no letter.
"""
_MIN_CONFIDENT_REGIONS = 3
_MAX_PICTURES = 4
_PICTURE_SIDE = 640


class RegionAgreement(DecodedMeasure):
    """The weighted share of all regions that both sides have."""

    key = "text regions"
    title = "region agreement"
    answers_decide = True
    default_threshold = 0.95
    smooth_values = (TEXT_MAP,)
    score_column = 8

    def importances(self, answer: Sequence[Array], interface: Interface) -> Sequence[Array]:
        """The sigmoid is steep only at the edges of a line, so its gradient already says which pixels matter."""
        return [np.full(answer[0].shape, 1 / max(float(np.nansum(answer[0])), 100), np.float32)]

    def compare(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        expected_weights, actual_weights = region_weights(expected, interface), region_weights(actual, interface)
        total = float(expected_weights.sum() + actual_weights.sum())
        kept = 0.0
        if len(expected) and len(actual):
            likeness = _likeness(expected, actual)
            columns = likeness.argmax(1)
            # Two regions are a pair if each is the other's best, so a line that is split in two loses one part.
            rows = np.flatnonzero(likeness.argmax(0)[columns] == np.arange(len(expected)))
            rows = rows[likeness[rows, columns[rows]] > 0]
            pair_weights = (expected_weights[rows] + actual_weights[columns[rows]]) / 2
            kept = float(pair_weights @ likeness[rows, columns[rows]])
            total -= float(pair_weights.sum())  # A pair counts once, like a region without a partner.
        return Agreement(min(kept / total, 1.0) if total else 1.0, weight=total, answer_weight=1)

    def too_little(self, expected: Sequence[Array], interface: Interface) -> str | None:
        if sum(region_weights(each, interface).sum() for each in expected) >= _MIN_CONFIDENT_REGIONS:
            return None
        found = counted(sum(map(len, expected)), "region")
        return f"the source finds too little text that it is sure of: {found} in {counted(len(expected), 'sample')}"

    def panel(self, comparison: Comparison) -> Panel | None:
        if not comparison.is_decoded:
            return None
        scored = [(self.compare(pair.expected, pair.actual, comparison.interface), pair) for pair in comparison.pairs]
        rows = []
        for agreement, pair in worst_first(scored)[:_MAX_PICTURES]:
            pixels = pair.sample.values[comparison.source.key][0]
            views = []
            for side, regions in (("Source", pair.expected), ("Export", pair.actual)):
                image = with_regions(pixels, regions[:, :8].reshape(-1, 4, 2), _PICTURE_SIDE)
                views.append((f"{side}: {counted(len(regions), 'region')}", data_url(image, "JPEG", quality=70)))
            rows.append((f"{pair.sample.name}, agreement {agreement.value:.3f}", views))
        return (
            Panel("Text regions", Gallery(rows), "The pictures with the lowest agreement come first.") if rows else None
        )


def region_weights(regions: Array, interface: Interface) -> Array:
    """Return each region's weight. Those near the threshold come and go in any correct build, and count little."""
    threshold = next(step.region_threshold for step in interface.postprocess if isinstance(step, FindRegions))
    return weights(regions[:, 8], threshold)


def _likeness(expected: Array, actual: Array) -> Array:
    """Return how alike each pair of regions is, [N, M], from their overlaps along and across the expected line.

    An IoU would mix the two, although only a loss along the line is a loss of letters.
    """
    first, second = (each[:, :8].astype(np.float64).reshape(-1, 4, 2) for each in (expected, actual))
    top_and_bottom = first[:, 1] - first[:, 0] + first[:, 2] - first[:, 3]
    left_and_right = first[:, 3] - first[:, 0] + first[:, 2] - first[:, 1]
    is_wide = np.square(top_and_bottom).sum(1) >= np.square(left_and_right).sum(1)
    along = np.where(is_wide[:, None], top_and_bottom, left_and_right)
    across = along[:, ::-1] * (-1, 1)
    return np.asarray(_overlap(first, second, along) * np.interp(_overlap(first, second, across), _ACROSS, (0, 1)))


def _overlap(first: Array, second: Array, axes: Array) -> Array:
    """Return the IoU of the intervals that two regions cover on an axis, [N, M]. Each of `first` has its own axis."""
    own = np.einsum("ncd,nd->nc", first, axes)[:, None]
    other = np.einsum("mcd,nd->nmc", second, axes)
    shared = np.minimum(own.max(2), other.max(2)) - np.maximum(own.min(2), other.min(2))
    whole = np.maximum(own.max(2), other.max(2)) - np.minimum(own.min(2), other.min(2))
    return np.asarray(shared.clip(0) / np.maximum(whole, 1e-12))
