"""Which figures of a check are about the model's answers."""

from collections.abc import Sequence

from onnxport.core.manifest import Check, OutputMetrics
from onnxport.core.running import END_TO_END
from onnxport.program.ports import Output, scores_of


def answer_metrics(checks: Sequence[Check]) -> list[OutputMetrics]:
    """The measured outputs of the whole model, and not the tensors on the way to labels."""
    whole = [output for check in checks if check.subject in END_TO_END for output in check.outputs if output.measure]
    names = {output.output for output in whole}
    answers = [output for output in whole if Output(name=output.output).labels_key not in names]
    return [output for output in answers if output.output not in map(scores_of, names)]
