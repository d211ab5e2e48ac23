"""Why a device disagrees. A mistake is named only if the bundle, run with it, gives what the device gave."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import numpy as np

from onnxport.core.arrays import finite, rms
from onnxport.core.manifest import Manifest
from onnxport.core.messages import log
from onnxport.core.running import Candidate, Run
from onnxport.errors import RunError
from onnxport.processing import Array, ChannelOrder, L2Normalize, Normalize, Tensors, apply_steps
from onnxport.program.images import image_axes, image_layout, normalization
from onnxport.program.ports import Input, Output
from onnxport.verification.comparator import Comparator
from onnxport.verification.criteria import Tolerances, output_criterion
from onnxport.verification.device.stored import StoredSamples, undo_preprocessing

MAX_SAMPLES = 8
_ROUNDING = 0.2
"""A relative error that quantising can cause."""
_CLOSER = 3
"""An explanation must come this many times closer to the device than the right answer does."""
_FAR_CLOSER, _ROUGHER = 20, 3
"""One that comes this many times closer may exceed the limit by this factor."""
_OFFSET = 128


@dataclass(frozen=True)
class Mistake:
    """A usual way to feed the model or to read its outputs wrongly."""

    name: str
    """For the `mistakes` of the result, so it may never change."""
    words: str


InputChange = Callable[[Array], Array]
Feeding = tuple[tuple[Mistake, ...], InputChange]
"""Mistakes, with the change that they make to the tensor that the device should have got."""
Feed = tuple[tuple[Mistake, ...], Callable[[Tensors], Tensors]]
Read = tuple[tuple[Mistake, ...], Callable[[Output, Array], Array]]
_NO_NORM = Mistake("l2-norm", "the L2 norm is missing: the export cut it off, and the caller must apply it")
_CHANNELS_LAST = Mistake("output-layout", "the output was read as NHWC for NCHW")


def find_mistakes(
    bare: Candidate, manifest: Manifest, stored: StoredSamples, returned: list[Tensors], tolerances: Tolerances
) -> tuple[list[str], str]:
    """Return the names of the mistakes that explain the `returned` outputs, and the finding in words.

    `bare` runs the bundle without its postprocessing.
    """
    with bare.runner.open() as run:
        trials = _Trials(run, stored, returned[:MAX_SAMPLES], tolerances)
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


def _feeds(manifest: Manifest, stored: StoredSamples) -> Iterator[Feed]:
    """Yield the right way to feed the inputs, and then each wrong one.

    An application prepares all its pictures in one way, or gets one of them wrong.
    """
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
    """Cast a wrong input for the model. A device that takes bytes takes floats too, so those are not rounded."""
    return wrong.astype(right.dtype if right.dtype.kind == "f" else np.float32)


def _reads(stored: StoredSamples) -> Iterator[Read]:
    """Yield the right way to read the outputs, and then each wrong one."""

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
    stored: StoredSamples
    returned: list[Tensors]
    tolerances: Tolerances

    def explanations(self, feeds: list[Feed], reads: list[Read]) -> dict[tuple[Mistake, ...], float]:
        """Return the smallest sets of mistakes that give the device's outputs, each with its distance from those.

        Several remain if the outputs fit them all.
        """
        if not any(finite(value).any() for each in self.returned for value in each.values() if value.dtype.kind != "U"):
            return {}  # Anything that is broken enough gives zeros.
        first = cache(lambda index: self._raw(feeds[index], 0))
        hopeless = max(self.distance(self.stored.expected[:1]) / 2, _ROUGHER * self.tolerances.limits.relative_l2)
        pairs = list(product(range(len(feeds)), reads))
        for count in range(1, 5):
            distances: dict[tuple[Mistake, ...], float] = {}
            for index, read in pairs:
                mistakes = feeds[index][0] + read[0]
                if len(mistakes) != count:
                    continue
                log.info("Trying the usual mistakes")
                # One sample rules out nearly all of them.
                answers = [self._read(first(index), read, 0)]
                if self.distance(answers) > hopeless:
                    continue
                answers += [self._read(self._raw(feeds[index], n), read, n) for n in range(1, len(self.returned))]
                if self._reproduces(answers):
                    distances[mistakes] = min(self.distance(answers), distances.get(mistakes, np.inf))
            if distances:
                return {each: value for each, value in distances.items() if value <= 1.5 * min(distances.values())}
        return {}

    def _raw(self, feed: Feed, number: int) -> Tensors:
        try:
            with np.errstate(all="ignore"):
                if self.stored.index.originals:
                    return self.run(self.stored.samples[number].values)
                return self.run(undo_preprocessing(feed[1](self.stored.fed[number]), self.stored.interface))
        except RunError:
            return {}

    def _read(self, raw: Tensors, read: Read, number: int) -> Tensors:
        answer = Tensors()
        device = self.returned[number]
        for port in self.stored.interface.outputs:
            if port.key in raw and port.key in device:
                value = read[1](port, raw[port.key])
                shape = device[port.key].shape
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
        """Return the largest relative error between these answers and as many of the device's."""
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
        comparator = Comparator(output_criterion(name, expected[0], tolerances), expected)
        if any(comparator.compare(index, "", each[name]) for index, each in enumerate(returned)):
            return False
    return True


_TWICE = Mistake("normalised-twice", "the input was normalised twice")
_NEVER = Mistake("not-normalised", "the input was not normalised with the model's mean and std")
_UNIT = Mistake("scaled-to-0-1", "the pixels were divided by 255")
_BLANK = Mistake("blank-input", "the input was all zeros")
_NO_OFFSET = Mistake("128-offset", "the 128 offset is missing: the model takes each pixel minus 128")
_EXTRA_OFFSET = Mistake("128-offset", "the 128 offset was applied once too often")
_SIGNED = Mistake("128-offset", "bytes were mixed up with signed bytes, whose range has an offset of 128")


def source_normalization(manifest: Manifest, port: Input) -> Normalize | None:
    """Return the mean and std of the source, wherever the export put them."""
    twins = [twin for each in manifest.companions.values() for twin in each.inputs if twin.name == port.name]
    return port.baked or next(filter(None, map(normalization, [*twins, port])), None)


def wrong_feedings(port: Input, shape: tuple[int, ...], source: Normalize | None) -> list[Feeding]:
    """Return every combination of at most one mistake in channel order, in scaling and in layout.

    `shape` is that of the input tensor, and `source` the source's mean and std.
    """
    layout = image_layout(port)
    if layout is None:
        return []
    axis = image_axes(layout)[2]
    own = normalization(port)
    preprocessing = own or Normalize(mean=[0], std=[1])
    swapped = "RGB for BGR" if ChannelOrder(order="bgr") in port.preprocess else "BGR for RGB"
    swap = Mistake("channel-order", f"the channels were swapped, {swapped}")
    orders = [None, swap] if shape[axis] == 3 else [None]
    other = "NHWC" if layout == "NCHW" else "NCHW"
    other_layout = Mistake("layout", f"the input was given as {other} for {layout}")
    layouts = [None, other_layout] if shape[axis] > 1 else [None]

    def feeding(
        order: Mistake | None, scaling: tuple[Mistake | None, InputChange], wrong_layout: Mistake | None
    ) -> Feeding:
        def change(tensor: Array) -> Array:
            pixels = _denormalized(np.moveaxis(tensor, axis, -1), preprocessing)
            fed = scaling[1](pixels[..., ::-1] if order else pixels)
            channels_first = (layout == "NCHW") != bool(wrong_layout)
            return (np.moveaxis(fed, -1, 1) if channels_first else fed).reshape(tensor.shape)

        return tuple(filter(None, (order, scaling[0], wrong_layout))), change

    scalings = [(None, preprocessing.apply), *_scalings(port, preprocessing, source, inside=own != source)]
    feedings = [feeding(*each) for each in product(orders, scalings, layouts)][1:]
    if swap in orders:  # A swap after normalising takes each channel's mean and std along.
        for wrong_layout in layouts:
            mistakes, change = feeding(None, scalings[0], wrong_layout)
            feedings.append(((swap, *mistakes), partial(_swapped_first, change, axis)))
    return feedings


def _swapped_first(change: InputChange, axis: int, tensor: Array) -> Array:
    return change(np.flip(tensor, axis))


def _denormalized(tensor: Array, step: Normalize) -> Array:
    restored: Array = tensor * np.array(step.std) + np.array(step.mean)
    return restored


def _as_bytes(values: Array, dtype: type[np.integer] = np.uint8) -> Array:
    """Cast to bytes, which wrap around as in C or NumPy."""
    return np.trunc(values.round(3)).astype(np.int64).astype(dtype)


def _scalings(
    port: Input, preprocessing: Normalize, source: Normalize | None, *, inside: bool
) -> Iterator[tuple[Mistake, InputChange]]:
    """Yield each mistake in scaling, with its function from pixels to what was fed.

    `preprocessing` is the normalisation that the caller should apply. `inside` says that the model or the device
    applies the source's mean and std.
    """
    if inside and set(preprocessing.mean) == {_OFFSET}:
        yield _NO_OFFSET, lambda pixels: pixels
        yield _EXTRA_OFFSET, lambda pixels: pixels - 2 * _OFFSET
        yield _SIGNED, lambda pixels: _as_bytes(pixels, np.int8)
        yield _SIGNED, lambda pixels: _as_bytes(pixels - _OFFSET)
    else:
        yield _EXTRA_OFFSET, lambda pixels: preprocessing.apply(pixels - _OFFSET)
        yield _SIGNED, lambda pixels: preprocessing.apply(_as_bytes(pixels, np.int8))
        yield _SIGNED, lambda pixels: preprocessing.apply(_as_bytes(pixels - _OFFSET))
    if source:
        yield _TWICE, lambda pixels: preprocessing.apply(source.apply(pixels))
    if source and inside:
        yield _TWICE, source.apply
        yield _NEVER, lambda pixels: preprocessing.apply(_denormalized(pixels, source))
        if port.dtype == "uint8":
            yield _TWICE, lambda pixels: _as_bytes(source.apply(pixels))
    elif source:
        yield _NEVER, lambda pixels: pixels
        yield _NEVER, lambda pixels: pixels / 255
        yield Mistake("128-offset", "the 128 offset took the place of the mean and std"), lambda p: p - _OFFSET
    yield _UNIT, lambda pixels: preprocessing.apply(pixels / 255)
    yield _BLANK, np.zeros_like  # Or it would pass for one of the mistakes that make a picture nearly black.
