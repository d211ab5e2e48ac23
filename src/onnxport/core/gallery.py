"""The threshold at which an embedding is taken for a known one."""

from onnxport.core.manifest import Manifest
from onnxport.core.records import AcceptRate

_HIGHEST_RATE = 1e-3


def measured_threshold(manifest: Manifest) -> AcceptRate | None:
    """Return the strictest threshold that the labelled test of this build has measured.

    A stranger is compared with every entry of a gallery, so a rate of false accepts above 0.1% is of no use.
    """
    rates = manifest.accuracy.metrics.accept_rates if manifest.accuracy else None
    strictest = min(rates.curve, key=lambda point: point.far, default=None) if rates else None
    return strictest if strictest and strictest.far <= _HIGHEST_RATE else None
