"""Holding our sliding window against MMSegmentation's. Both run the network in PyTorch, so only the windows differ."""

from collections.abc import Iterator
from contextlib import contextmanager

from onnxport.core.running import Candidate, Reference, Run, Runner, Sample
from onnxport.processing.image import resize
from onnxport.program.images import fitting
from onnxport.program.ports import Interface, Output
from onnxport.sources.mmseg.network import Segmenter
from onnxport.sources.pytorch.reference import torch_runner
from onnxport.tasks import find_task

_PART = "sliding_window"
_NOTE = "This checks the manifest's window and stride. The other checks ran one window at a time."


def sliding_window_check(network: Segmenter, one_window: Reference) -> tuple[Reference, Candidate]:
    (source,), (output,) = one_window.interface.inputs, one_window.interface.outputs
    window, stride, runner = source.window, source.stride, one_window.runner
    assert window
    assert stride
    assert runner
    unscaled = Interface(inputs=[source.model_copy(update={"scale": None})], outputs=[output])
    steps = [step for step in source.preprocess if step is not fitting(source)]
    any_size = Interface(
        inputs=[source.model_copy(update={"preprocess": steps, "shape": None})], outputs=[Output(name=output.name)]
    )

    def samples() -> list[Sample]:
        """Three windows down, and three across. Each time the last one has to move back."""
        pixels = next(sample for sample in one_window.samples() if not sample.extreme).values[source.key][:1]
        sizes = [(window[0] + 3 * stride[0] // 2, window[1]), (window[0], window[1] + 3 * stride[1] // 2)]
        return [Sample("a picture of {}x{}".format(*size), {source.key: resize(pixels, *size)}) for size in sizes]

    @contextmanager
    def open_ours() -> Iterator[Run]:
        with runner.open() as run:
            yield lambda values: find_task("segmentation").predict("", run, values, unscaled).outputs

    theirs = torch_runner(lambda tensor: [network.slide(tensor, window, stride)], [source.name], [output.name])
    reference = Reference(samples, Runner("MMSegmentation's sliding window", theirs.through(any_size).open), _PART)
    return reference, Candidate("the sliding window", Runner(runner.runtime, open_ours), part=_PART, note=_NOTE)
