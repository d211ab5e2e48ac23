"""`onnxport run`: each result in a few figures and words, and as files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxport.bundles import open_manifest
from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.inference.result_folder import ResultFolder
from onnxport.inference.session import Session
from onnxport.options.commands import RunOptions
from onnxport.processing import Array, Key, Tensors
from onnxport.program.ports import Output
from onnxport.tasks import FALLBACK, likely_tasks, task_with_measure
from onnxport.tasks.graphs import after_steps
from onnxport.tasks.parts import Task
from onnxport.tasks.results import Json, Result, ResultFile, Summary, first_few, json_number, number_text

_MOST_VALUES = 4096


@dataclass
class RunReport:
    json: Json
    """What --json prints."""
    lines: list[list[str]]
    """For each result, the same in words."""


def run_inputs(
    folder: Path, inputs: Sequence[Path], out: Path | None, options: RunOptions | None = None, *, crops: bool = False
) -> RunReport:
    if crops and out is None:
        raise OnnxportError("--crops writes files.", "Name a folder for them with -o.")
    if out and out.exists() and not out.is_dir():
        raise OnnxportError(f"{out} is a file.", "-o takes a folder.")
    for path in inputs:
        if out and out.resolve().is_relative_to(path.resolve()):
            raise OnnxportError(f"Results in {out} would be among the inputs in {path}.", "Choose another folder.")
    session, writer = Session(folder, open_manifest(folder), options), ResultFolder(out, inputs) if out else None
    results, lines, first = list[Json](), list[list[str]](), Tensors()
    try:
        for sample in session.samples(inputs):
            result = session.result(sample)
            first = first or result.outputs
            figures, words = _summary(result, first, session)
            cut_out = _crops(result, sample, session) if crops else []
            files = writer.write(result, result.files() + cut_out) if writer else []
            results.append(figures | {"files": files})
            lines.append(words + [f"wrote {file}" for file in files])
    finally:
        session.close()
    figures = {"file": session.candidate.file, "runtime": session.candidate.runner.runtime}
    task = {"task": session.choice.name, "task_assumed": session.choice.assumed}
    return RunReport(figures | task | {"results": results, "warnings": session.job.warnings}, lines)


def _crops(result: Result, sample: Sample, session: Session) -> list[ResultFile]:
    files = result.crops(sample.values, session.interface)
    if files is None:
        raise OnnxportError(
            f"--crops needs boxes, and the task of this bundle is {session.task.name}.", "Leave it out."
        )
    return files


def _summary(result: Result, first: Tensors, session: Session) -> tuple[Json, list[str]]:
    figures: Json = {"input": result.name, "outputs": {}}
    lines = []
    if whole := result.summary():
        figures |= whole.json
        lines += whole.text.split("\n")
    ports: dict[Key, Output] = {port.key: port for port in session.interface.outputs}
    for key, value in result.outputs.items():
        summary = _values(value)
        readings = [
            task.result.summarize_output(value, ports[key], first[key])
            for task in _readings(ports[key], value, session)
        ]
        # Where the task is a guess, --json has the figures of the other reading too.
        figures["outputs"][key] = summary.json | {k: v for each in readings if each for k, v in each.json.items()}
        if not session.interface.postprocess:  # Otherwise they are only the way to the answer.
            lines.append(f"{key}: {summary.text}" + (f"; {readings[0].text}" if readings and readings[0] else ""))
    return figures, lines


def _readings(port: Output, value: Array, session: Session) -> list[Task]:
    """The tasks that the output may belong to, with the one by which the export judged it first."""
    is_known = not session.choice.assumed and session.choice.name != FALLBACK
    if is_known and (session.interface.postprocess or after_steps(port) == session.task.head.answer(session.interface)):
        return [session.task]
    marked = task_with_measure(port.task) if port.task else None
    return [marked] if marked else likely_tasks(value.shape, value.dtype.name)


def _values(value: Array) -> Summary:
    figures: Json = {"dtype": value.dtype.name, "shape": list(value.shape)}
    text = f"{value.dtype.name} {list(value.shape)}"
    if not value.size or value.dtype.kind not in "fiub":
        return Summary(figures, text)
    figures |= {"min": json_number(value.min()), "max": json_number(value.max())}
    if value.size > _MOST_VALUES:
        return Summary(figures, f"{text}, from {number_text(figures['min'])} to {number_text(figures['max'])}")
    figures["values"] = [json_number(v) if isinstance(v, float) else v for v in value.ravel().tolist()]
    return Summary(figures, f"{text} = {first_few([*map(number_text, figures['values'][:6])])}")
