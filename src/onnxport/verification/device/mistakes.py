"""Why a device disagrees. A mistake is named only if the bundle, run with it, gives what the device gave."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from onnxport.core.arrays import finite, rms
from onnxport.core.manifest import Manifest
from onnxport.core.progress import log
from onnxport.core.running import Candidate, Run
from onnxport.errors import RunError
from onnxport.processing import Array, L2Normalize, Tensors, apply_steps
from onnxport.program.ports import Output
from onnxport.verification.comparator import Comparator
from onnxport.verification.criteria import output_criterion
from onnxport.verification.device.feeding import Mistake, source_normalization, wrong_feedings
from onnxport.verification.device.stored import Stored, before_host
from onnxport.verification.tolerances import Tolerances

_NO_NORM = Mistake("l2-norm", "the L2 norm is missing: the export cut it off, and the caller must apply it")
_CHANNELS_LAST = Mistake("output-layout", "the output was read as NHWC for NCHW")
_MOST_SAMPLES = 8
_ROUNDING = 0.2
"""A relative error that quantising can cause."""
_CLOSER = 3
"""An explanation must come this many times closer to the device than the right answer does."""
_FAR_CLOSER, _ROUGHER = 20, 3
"""One that comes this many times closer may exceed the limit by this factor."""
Feed = tuple[tuple[Mistake, ...], Callable[[Tensors], Tensors]]
Read = tuple[tuple[Mistake, ...], Callable[[Output, Array], Array]]


def explain(
    bare: Candidate, manifest: Manifest, stored: Stored, returned: list[Tensors], tolerances: Tolerances
) -> tuple[list[str], str]:
    """The names of the mistakes, and the finding in words. `bare` runs the bundle without the steps after the model."""
    with bare.runner.open() as run:
        trials = _Trials(run, stored, returned[:_MOST_SAMPLES], tolerances)
        found = trials.explanations(list(_feeds(manifest, stored)), list(_reads(stored)))
    if found:
        cause = "; or ".join(", and ".join(mistake.words for mistake in each) for each in found)
        names = list(dict.fromkeys(mistake.name for each in found for mistake in each))
        proof = f"With that mistake, {bare.file} gives the device's outputs here, within {max(found.values()):.2g}."
        return names, f"The cause: {cause}. {proof}"
    words = "None of the usual mistakes gives these outputs."
    if not tolerances.precision.is_quantized and trials.distance(stored.expected) < _ROUNDING:
        words += f" If the device computes with fewer bits than {tolerances.precision}, say so with --precision."
    return [], words


def _feeds(manifest: Manifest, stored: Stored) -> Iterator[Feed]:
    """An application prepares all its pictures in one way, or gets one of them wrong."""
    yield (), lambda fed: fed
    if stored.index.originals:  # These inputs cannot be changed and run again.
        return
    feedings = {
        port.name: wrong_feedings(port, stored.fed[0][port.name].shape, source_normalization(manifest, port))
        for port in stored.interface.inputs
    }
    groups: dict[object, list[str]] = {name: [name] for name in feedings}
    for name, ways in feedings.items():
        groups.setdefault(tuple(mistakes for mistakes, _ in ways), []).append(name)
    for names in dict.fromkeys(map(tuple, groups.values())):
        for ways_of_each in zip(*(feedings[name] for name in names), strict=True):
            changes = {name: change for name, (_, change) in zip(names, ways_of_each, strict=True)}

            def feed(fed: Tensors, changes: dict[str, Callable[[Array], Array]] = changes) -> Tensors:
                return fed | {name: _typed(change(fed[name]), fed[name]) for name, change in changes.items()}

            yield ways_of_each[0][0], feed


def _typed(wrong: Array, right: Array) -> Array:
    """A device that takes bytes takes floats too, so those are not rounded."""
    return wrong.astype(right.dtype if right.dtype.kind == "f" else np.float32)


def _reads(stored: Stored) -> Iterator[Read]:
    def right(port: Output, value: Array) -> Array:
        return apply_steps(port.score_steps, value)

    def channels_last(port: Output, value: Array) -> Array:
        value = right(port, value)
        return np.moveaxis(value, 1, 3) if value.ndim == 4 else value

    yield (), right
    yield (_CHANNELS_LAST,), channels_last
    for op, step in {step.op: step for port in stored.interface.outputs for step in port.score_steps}.items():

        def without(port: Output, value: Array, op: str = op) -> Array:
            return apply_steps([each for each in port.score_steps if each.op != op], value)

        left_out = Mistake("postprocess", f"a step after the model was left out: {step.describe()}")
        yield (_NO_NORM if isinstance(step, L2Normalize) else left_out,), without


@dataclass
class _Trials:
    run: Run
    """The bundle without the steps after the model."""
    stored: Stored
    returned: list[Tensors]
    tolerances: Tolerances

    def explanations(self, feeds: list[Feed], reads: list[Read]) -> dict[tuple[Mistake, ...], float]:
        """Those with the fewest mistakes, with their distances. Several remain if the outputs fit them all."""
        if not any(finite(value).any() for each in self.returned for value in each.values() if value.dtype.kind != "U"):
            return {}  # Anything that is broken enough gives zeros.
        first = cache(lambda index: self._raw(feeds[index], 0))
        hopeless = max(self.distance(self.stored.expected[:1]) / 2, _ROUGHER * self.tolerances.limits.relative_l2)
        pairs = list(product(range(len(feeds)), reads))
        for count in range(1, 5):
            distances: dict[tuple[Mistake, ...], float] = {}
            for index, read in (pair for pair in pairs if len(feeds[pair[0]][0] + pair[1][0]) == count):
                log.info("Trying the usual mistakes")
                # One sample rules out nearly all of them.
                answers = [self._read(first(index), read, 0)]
                if self.distance(answers) > hopeless:
                    continue
                answers += [self._read(self._raw(feeds[index], n), read, n) for n in range(1, len(self.returned))]
                if self._reproduces(answers):
                    mistakes = feeds[index][0] + read[0]
                    distances[mistakes] = min(self.distance(answers), distances.get(mistakes, np.inf))
            if distances:
                return {each: value for each, value in distances.items() if value <= 1.5 * min(distances.values())}
        return {}

    def _raw(self, feed: Feed, number: int) -> Tensors:
        try:
            with np.errstate(all="ignore"):
                if self.stored.index.originals:
                    return self.run(self.stored.samples[number].values)
                return self.run(before_host(feed[1](self.stored.fed[number]), self.stored.interface))
        except RunError:
            return {}

    def _read(self, raw: Tensors, read: Read, number: int) -> Tensors:
        answer, device = Tensors(), self.returned[number]
        for port in self.stored.interface.outputs:
            if port.key in raw and port.key in device:
                value, shape = read[1](port, raw[port.key]), device[port.key].shape
                # A raw file has no shape of its own: it was given the expected one.
                unshaped = shape == self.stored.expected[number][port.key].shape and value.size == np.prod(shape)
                answer[port.key] = value.reshape(shape) if unshaped else value
        return answer

    def _reproduces(self, answers: list[Tensors]) -> bool:
        distance, wrong = self.distance(answers), self.distance(self.stored.expected)
        # A model rounds worse on what it has never seen, such as a nearly black picture.
        if _FAR_CLOSER * distance < wrong and distance < _ROUGHER * self.tolerances.limits.relative_l2:
            return True
        return _CLOSER * distance < wrong and _agree(answers, self.returned, self.tolerances)

    def distance(self, answers: list[Tensors]) -> float:
        """The largest relative error between these answers and the first that the device returned."""
        largest = 0.0
        for answer, device in zip(answers, self.returned, strict=False):
            for name, value in device.items():
                if name not in answer or answer[name].shape != value.shape:
                    return np.inf
                if value.dtype.kind != "U" and (error := rms(finite(answer[name]) - finite(value))):
                    largest = max(largest, error / max(rms(finite(value)), rms(finite(answer[name]))))
        return largest


def _agree(answers: list[Tensors], returned: list[Tensors], tolerances: Tolerances) -> bool:
    for name in returned[0]:
        expected = [answer[name] for answer in answers]
        judge = Comparator(output_criterion(name, expected[0], tolerances), expected)
        if any(judge.compare(index, "", each[name]) for index, each in enumerate(returned)):
            return False
    return True
