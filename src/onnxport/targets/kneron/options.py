"""The options of the Kneron target."""

from onnxport.options.general import TaskName
from onnxport.options.targets import ChipOptions, MetaOptions, OpsetOptions, RewriteOptions
from onnxport.targets.kneron.chips import CHIPS


class KneronOptions(RewriteOptions, OpsetOptions, MetaOptions, ChipOptions):
    chips = CHIPS

    task: TaskName = None
    """Only with a named task may the end of the graph become postprocessing."""
