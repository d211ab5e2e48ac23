from typing import Any

import click

from onnxport import api
from onnxport.cli.flags import CommandWithOptions
from onnxport.cli.output import Outcome, reporting
from onnxport.options.commands import EvaluateOptions


@click.command("eval", cls=CommandWithOptions, keywords=EvaluateOptions.keywords)
@click.argument("bundle", type=click.Path(readable=False))
@reporting
def command(bundle: str, samples: tuple[str, ...], labels: str | None, **options: Any) -> Outcome:
    """Measure the accuracy of a bundle on labelled samples.

    \b
    onnxport eval out/pets --samples photos/ --labels photos/
    onnxport eval out/streets --samples photos/ --labels masks/
    onnxport eval out/yolo --samples data.yaml
    onnxport eval out/speech --samples clips/ --labels manifest.jsonl
    """
    from onnxport.report.terminal import print_evaluation

    result = api.evaluate(bundle, samples=samples, labels=labels, **options)
    return Outcome(result.model_dump(mode="json"), lambda console: print_evaluation(console, result))
