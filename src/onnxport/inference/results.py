"""`onnxport run`: each result in a few numbers and words, and as files."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxport.bundles import open_manifest, quick_candidate, simulator_candidate
from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.formats.files import record_file
from onnxport.formats.npy import write_npy
from onnxport.inference.bundle import Session
from onnxport.options.commands import RunOptions
from onnxport.processing import Array, Key, Tensors
from onnxport.program.ports import Output
from onnxport.tasks import FALLBACK, likely_tasks, task_with_measure
from onnxport.tasks.graphs import after_steps
from onnxport.tasks.parts import Task
from onnxport.tasks.results import Json, Result, ResultFile, Summary, first_few, json_number, number_text

_MAX_VALUES = 4096

_RECORD = ".onnxport-run"
"""A line for each file that a run wrote: its SHA-256 and its name."""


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
    simulator: bool = False,
) -> RunReport:
    """Run the bundle in `folder` on each input. With `out`, write the results there, and with `crops` each box too.

    With `simulator`, a file that no PC can load is always built again, so that the answers are those of the build.
    """
    if crops and out is None:
        raise OnnxportError("--crops writes files.", "Name a folder for them with -o.")
    if out and out.exists() and not out.is_dir():
        raise OnnxportError(f"{out} is a file.", "-o takes a folder.")
    for path in inputs:
        if out and out.resolve().is_relative_to(path.resolve()):
            raise OnnxportError(f"Results in {out} would be among the inputs in {path}.", "Choose another folder.")
    session = Session(folder, open_manifest(folder), options, simulator_candidate if simulator else quick_candidate)
    writer = ResultFolder(out, inputs) if out else None
    results = list[Json]()
    lines = list[list[str]]()
    first = Tensors()
    try:
        for sample in session.samples(inputs):
            result = session.result(sample)
            first = first or result.outputs
            entry, words = _summary(result, first, session)
            cut_out = _crops(result, sample, session) if crops else []
            files = writer.write(result, result.files() + cut_out) if writer else []
            results.append(entry | {"files": files})
            lines.append(words + [f"wrote {file}" for file in files])
    finally:
        session.close()
    printed = {
        "file": session.candidate.file,
        "runtime": session.candidate.runner.runtime,
        "task": session.choice.name,
        "task_assumed": session.choice.assumed,
        "results": results,
        "warnings": session.job.warnings,
    }
    return RunReport(printed, lines)


def _crops(result: Result, sample: Sample, session: Session) -> list[ResultFile]:
    files = result.crops(sample.values, session.interface)
    if files is None:
        raise OnnxportError(
            f"--crops needs boxes, and the task of this bundle is {session.task.name}.", "Leave it out."
        )
    return files


def _summary(result: Result, first: Tensors, session: Session) -> tuple[Json, list[str]]:
    """Return a result's entry for --json, and its lines. `first` holds the outputs for the first input."""
    entry: Json = {"input": result.name, "outputs": {}}
    lines = []
    if whole := result.summary():
        entry |= whole.json
        lines += whole.text.split("\n")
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


class ResultFolder:
    """The folder of `run -o`. A file is replaced only if an earlier run wrote it, and it has not changed since.

    Each file is named after its input and its output. No two get one name, and none gets that of an input.
    """

    def __init__(self, folder: Path, inputs: Sequence[Path]) -> None:
        self._folder = folder
        self._record = folder / _RECORD
        self._taken = {str(path.resolve()).casefold() for path in inputs}
        self._written = set(self._record.read_bytes().splitlines()) if self._record.exists() else set()

    def write(self, result: Result, files: list[ResultFile]) -> list[str]:
        """Write the result's outputs and `files`, and return their paths. If one name is not ours, write nothing."""
        stem = re.sub(r"\.\w+(?=\[\d+]$|$)", "", result.name.rpartition("/")[2])
        arrays = {key: value.astype(str) if value.dtype == object else value for key, value in result.outputs.items()}
        outputs = [ResultFile(str(key), ".npy", partial(write_npy, array=value)) for key, value in arrays.items()]
        by_path = {self._free_path(stem, file): file for file in [*outputs, *files]}
        for path in by_path:
            self._require_ours(path)
        for path, file in by_path.items():
            self._write_whole(path, file)
        return [os.fspath(path) for path in by_path]

    def _free_path(self, stem: str, file: ResultFile) -> Path:
        name = ".".join(re.sub(r"[^\w.+-]+", "_", text).strip("._")[:100] for text in (stem, file.part))
        number = 1
        folder = self._folder / file.folder
        path = folder / f"{name}{file.suffix}"
        while (key := str(path.resolve()).casefold()) in self._taken:
            number += 1
            path = folder / f"{name}.{number}{file.suffix}"
        self._taken.add(key)
        return path

    def _require_ours(self, path: Path) -> None:
        if not os.path.lexists(path):
            return
        if path.is_symlink() or not path.is_file() or self._line(path, path) not in self._written:
            raise OnnxportError(
                f"{path} exists, and `onnxport run` did not write it or it has changed since. It was not replaced.",
                "Give -o another folder, or move the file away.",
            )

    def _write_whole(self, path: Path, file: ResultFile) -> None:
        """Write a file and record it before it takes its name, so that the next run accepts what a cut one leaves."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".onnxport-", dir=path.parent) as work:
            draft = Path(work, path.name)
            file.write(draft)
            line = self._line(path, draft)
            if line not in self._written:
                with self._record.open("ab") as record:
                    record.write(b"\n" + line)  # A full disk may have cut the last line short.
                self._written.add(line)
            draft.replace(path)

    def _line(self, path: Path, content: Path) -> bytes:
        return os.fsencode(f"{record_file(content).sha256}  {path.relative_to(self._folder).as_posix()}")
