"""`onnxport run`: each result in a few numbers and words, and as files."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from onnxport.bundles import open_manifest, quick_candidate, simulator_candidate
from onnxport.core.messages import counted
from onnxport.core.running import Sample
from onnxport.data.reader import Entry, VideoEntry
from onnxport.errors import OnnxportError
from onnxport.formats.npy import write_npy
from onnxport.inference.bundle import Session
from onnxport.inference.folder import ResultFolder
from onnxport.options.commands import RunOptions
from onnxport.processing import Array, Key, Tensors
from onnxport.program.ports import Output
from onnxport.tasks import FALLBACK, likely_tasks, task_with_measure
from onnxport.tasks.drawing import with_caption
from onnxport.tasks.graphs import after_steps
from onnxport.tasks.parts import Task
from onnxport.tasks.regions.results import Regions
from onnxport.tasks.results import Json, Result, ResultFile, Summary, first_few, json_number, number_text

_MAX_VALUES = 4096
_FRAMES_TO_PRINT = 8


@dataclass
class RunReport:
    json: Json
    """What --json prints."""
    lines: list[list[str]]
    """For each result, the same in words."""


def run_inputs(
    folder: Path,
    inputs: Sequence[Path],
    out: Path | None,
    options: RunOptions | None = None,
    *,
    crops: bool = False,
    raw: bool = False,
    simulator: bool = False,
) -> RunReport:
    """Run the bundle in `folder` on each input. With `out`, write the results there, and with `crops` each box too.

    With `raw`, the outputs are written as .npy even where the answer has a better form.
    With `simulator`, a file that no PC can load is always built again, so that the answers are those of the build.
    """
    if (crops or raw) and out is None:
        raise OnnxportError(f"{'--crops' if crops else '--raw'} writes files.", "Name a folder for them with -o.")
    if out and out.exists() and not out.is_dir():
        raise OnnxportError(f"{out} is a file.", "-o takes a folder.")
    for path in [*inputs, *([options.gallery] if options and options.gallery else [])]:
        if out and out.resolve().is_relative_to(path.resolve()):
            raise OnnxportError(f"Results in {out} would be among the inputs in {path}.", "Choose another folder.")
    session = Session(folder, open_manifest(folder), options, simulator_candidate if simulator else quick_candidate)
    results = list[Json]()
    lines = list[list[str]]()
    with closing(session):
        entries = session.entries(inputs)
        writer = ResultFolder(out, [*inputs, *(file for each in entries for file in each.files)]) if out else None
        command = _RunCommand(session, writer, crops, raw)
        for entry in session.with_progress(entries):
            for summary, words in command.run(entry):
                results.append(summary)
                lines.append(words + [f"wrote {file}" for file in summary["files"]])
    printed = {
        "file": session.candidate.file,
        "runtime": session.candidate.runner.runtime,
        "task": session.choice.name,
        "task_assumed": session.choice.assumed,
        **({"match_threshold": session.gallery.threshold} if session.gallery else {}),
        "results": results,
        "warnings": session.job.warnings,
    }
    return RunReport(printed, lines)


@dataclass
class _RunCommand:
    """Runs the inputs of one command, and writes their files if there is a `folder`."""

    session: Session
    folder: ResultFolder | None
    crops: bool
    raw: bool
    first: Tensors = field(default_factory=dict)
    """The outputs for the first input."""

    def run(self, entry: Entry) -> Iterator[tuple[Json, list[str]]]:
        """Yield the --json entry and the lines of each result. A video that is written counts as one result."""
        if not isinstance(entry, VideoEntry):
            yield from map(self._run_sample, self.session.read_all(entry))
        elif self.folder:
            yield self._run_video(entry, self.folder)
        else:
            self.session.job.warn("Only a few frames of each video were run. For every frame, add -o DIR.")
            few = replace(entry, max_frames=_FRAMES_TO_PRINT, share=1)
            yield from map(self._run_sample, self.session.reader.read(few))

    def _run_sample(self, sample: Sample) -> tuple[Json, list[str]]:
        result, summary, lines = self._answer(sample)
        if self.folder is None:
            return summary | {"files": []}, lines
        files = result.files()
        if self._needs_outputs(has_better_form=bool(files) and result.files_hold_answer):
            files = _npy_files(result.outputs) + files
        return summary | {"files": self.folder.write(result.name, files + self._crops(result, sample))}, lines

    def _run_video(self, entry: VideoEntry, folder: ResultFolder) -> tuple[Json, list[str]]:
        """Write a line of JSON for each frame, and the annotated video. Nothing of a frame stays in memory."""
        from onnxport.data.video.writing import writing_video

        answers_path = folder.reserve(entry.name, "frames", ".jsonl")
        video_path = folder.reserve(entry.name, "overlay", ".mp4")
        frame_folder = answers_path.with_suffix("")
        has_frame_files = False
        with (
            folder.drafting(answers_path) as answers_draft,
            folder.drafting(video_path) as video_draft,
            answers_draft.open("w", encoding="utf-8") as answers,
            writing_video(video_draft) as video,
        ):
            for number, sample in enumerate(self.session.read_all(entry)):
                assert sample.seconds is not None
                result, summary, lines = self._answer(sample)
                outputs = self._frame_outputs(result, summary)
                files = _npy_files(outputs) + result.frame_files() + self._crops(result, sample)
                written = folder.write_frame(frame_folder, number, files)
                has_frame_files |= bool(written)
                answers.write(json.dumps({"frame": number} | summary | {"files": written}) + "\n")
                video.add(self._annotated(result, sample, lines), sample.seconds)
        paths = [answers_path, video_path, frame_folder] if has_frame_files else [answers_path, video_path]
        whole = {"input": entry.name, "outputs": {}, "frames": number + 1, "files": [*map(os.fspath, paths)]}
        return whole, [counted(number + 1, "frame")]

    def _answer(self, sample: Sample) -> tuple[Result, Json, list[str]]:
        result = self.session.result(sample)
        self.first = self.first or result.outputs
        return result, *_summary(result, self.first, self.session)

    def _needs_outputs(self, *, has_better_form: bool) -> bool:
        """Whether to write the outputs themselves. Where the task is a guess, its form of the answer may be none."""
        return self.raw or self.session.choice.assumed or not has_better_form

    def _frame_outputs(self, result: Result, summary: Json) -> Tensors:
        """Return the outputs of a frame that go into .npy files. Values that are not needed leave its `summary`."""
        if self.raw:
            return result.outputs
        if self._needs_outputs(has_better_form=result.summary() is not None):
            return {key: value for key, value in result.outputs.items() if "values" not in summary["outputs"][key]}
        for output in summary["outputs"].values():
            output.pop("values", None)
        return {}

    def _annotated(self, result: Result, sample: Sample, lines: list[str]) -> Array:
        """Return the task's picture of a frame, or else the frame with the words that `run` would print."""
        if result.picture is not None:
            return result.picture
        (port,) = self.session.reader.ports
        return with_caption(sample.values[port.key if port.kind == "image" else port.picture_key][0], lines)

    def _crops(self, result: Result, sample: Sample) -> list[ResultFile]:
        if not self.crops:
            return []
        files = result.crops(sample.values, self.session.interface)
        if files is None:
            raise OnnxportError(
                f"--crops needs boxes, and the task of this bundle is {self.session.task.name}.", "Leave it out."
            )
        return files


def _npy_files(outputs: Tensors) -> list[ResultFile]:
    arrays = {key: value.astype(str) if value.dtype == object else value for key, value in outputs.items()}
    return [ResultFile(str(key), ".npy", partial(write_npy, array=value)) for key, value in arrays.items()]


def _summary(result: Result, first: Tensors, session: Session) -> tuple[Json, list[str]]:
    """Return a result's entry for --json, and its lines. `first` holds the outputs for the first input."""
    entry: Json = {"input": result.name, "outputs": {}}
    if result.seconds is not None:
        entry["seconds"] = round(result.seconds, 6)
    lines = []
    if whole := result.summary():
        entry |= whole.json
        lines += whole.text.split("\n")
    if isinstance(result, Regions):  # Its summary holds all of the outputs.
        return entry, lines
    ports: dict[Key, Output] = {port.key: port for port in session.interface.outputs}
    for key, value in result.outputs.items():
        summary = _summarize_tensor(value)
        readings = [
            task.result.summarize_output(value, ports[key], first[key])
            for task in _possible_tasks(ports[key], value, session)
        ]
        # Where the task is a guess, --json has the keys of the other task too.
        entry["outputs"][key] = summary.json | {k: v for each in readings if each for k, v in each.json.items()}
        if not session.interface.postprocess:  # Otherwise they are only the way to the answer.
            line = f"{key}: {summary.text}"
            if readings and readings[0]:
                line += f"; {readings[0].text}"
            lines.append(line)
    return entry, lines


def _possible_tasks(port: Output, value: Array, session: Session) -> list[Task]:
    """Return the tasks that the output may belong to, starting with the one that the export compared it as."""
    is_known = not session.choice.assumed and session.choice.name != FALLBACK
    if is_known and (session.interface.postprocess or after_steps(port) == session.task.head.answer(session.interface)):
        return [session.task]
    marked = task_with_measure(port.task) if port.task else None
    return [marked] if marked else likely_tasks(value.shape, value.dtype.name)


def _summarize_tensor(value: Array) -> Summary:
    """Summarise a tensor: its type, its shape, its range and, if it is small, its values."""
    entry: Json = {"dtype": value.dtype.name, "shape": list(value.shape)}
    text = f"{value.dtype.name} {list(value.shape)}"
    if not value.size or value.dtype.kind not in "fiub":
        return Summary(entry, text)
    entry |= {"min": json_number(value.min()), "max": json_number(value.max())}
    if value.size > _MAX_VALUES:
        return Summary(entry, f"{text}, from {number_text(entry['min'])} to {number_text(entry['max'])}")
    entry["values"] = [json_number(v) if isinstance(v, float) else v for v in value.ravel().tolist()]
    return Summary(entry, f"{text} = {first_few([*map(number_text, entry['values'][:6])])}")
