"""The threshold at which an embedding is taken for a known one."""

import math

from onnxport.core.manifest import Manifest

FALSE_ACCEPT_RATE = 1e-5
"""For one pair. A stranger is compared with every entry of a gallery, so its rate is that many times higher."""
_HIGHEST_MEASURED_RATE = 1e-2
_HIGHEST_THRESHOLD = 0.99


def measured_threshold(manifest: Manifest) -> float | None:
    """Return the cosine that gives `FALSE_ACCEPT_RATE` on the labelled test of this build. None if that was too small.

    Few tests have enough pairs to reach that rate. The threshold then goes on rising as it did over the last tenfold
    drop of the rate that was measured.
    """
    rates = manifest.accuracy.metrics.accept_rates if manifest.accuracy else None
    points = sorted((point.far, point.threshold) for point in rates.curve) if rates else []
    points = [point for point in points if point[0] >= FALSE_ACCEPT_RATE]
    if not points or points[0][0] > _HIGHEST_MEASURED_RATE:
        return None
    rate, threshold = points[0]
    higher_rate, lower_threshold = next(point for point in points if point[0] > 9.9 * rate)
    slope = (threshold - lower_threshold) / math.log(higher_rate / rate)
    extended = min(threshold + slope * math.log(rate / FALSE_ACCEPT_RATE), _HIGHEST_THRESHOLD)
    return round(max(threshold, extended), 4)
