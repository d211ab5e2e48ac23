"""Choosing how many layers of a mixed build stay wide, in a simulation."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

from onnxport.core.messages import log
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import MixedSchemes, Scheme

_SAFER_STEPS = 2


def promising_mixes(
    mixed: MixedSchemes, calibration: Sequence[Sample], is_good: Callable[[Candidate], bool]
) -> Iterator[Scheme]:
    """Yield the mix with the fewest wide layers that `is_good` accepts, and then a safer one.

    If it accepts none, the widest is still worth a build, since a runtime may round less than the simulation.
    """
    counts = mixed.counts(calibration)

    def is_enough(count: int) -> bool:
        log.info("Simulating %s", mixed.name_of(mixed.precision, count))
        return is_good(mixed.simulated(count, calibration))

    first = bisect_left(counts[:-1], True, key=is_enough)
    for count in dict.fromkeys([*counts[first : first + 1], *counts[first : first + _SAFER_STEPS + 1][-1:]]):
        yield mixed.scheme(count)
