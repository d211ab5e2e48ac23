"""`verify BUNDLE --on BOARD`: look at the board, get the program there, compare, time, and keep the evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.board.building import MODEL_FOLDER, Builder, CannotInstall, Way
from onnxport.board.comparing import ApplicationCheck, ModelCheck, read_samples
from onnxport.board.evidence import keep_evidence
from onnxport.board.facts import look_at
from onnxport.board.serving import BoardProgram, DidNotStart
from onnxport.board.whole_program import StepsDiffer, compare_steps, measure_time, require_steady_answers
from onnxport.bundles import device_files, open_manifest
from onnxport.codegen.deployment import Deployment
from onnxport.codegen.languages import generate_application_code, generate_code
from onnxport.codegen.printing import GeneratedCode
from onnxport.core.board import Board, BoardResult
from onnxport.core.job import Job, temporary_job
from onnxport.core.manifest import Manifest, VerificationResult
from onnxport.core.messages import with_progress
from onnxport.core.running import Sample, evenly
from onnxport.core.target import Language, Target
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.bundle import INDEX, changed_files
from onnxport.formats.files import record_file
from onnxport.inference.project import as_photo, selftest_inputs
from onnxport.options.commands import BoardOptions
from onnxport.options.general import DataOptions
from onnxport.processing import Tensors
from onnxport.program.application import STAGES
from onnxport.routes import find_target, name_of
from onnxport.runners.address import parse_address
from onnxport.runners.shell import Shell, last_lines, open_shell
from onnxport.verification.device import changes_text, named_precision

_ROOM_FOR_THE_PROGRAM = 2 << 20
_MAX_WHOLE_RUNS = 8
_BETWEEN_REASONS = "\n  "


def verify_on_board(folder: Any, on: str, options: BoardOptions) -> VerificationResult:
    """Run a bundle on the board at the address `on`, and return a `BoardResult`.

    A program that crashes or hangs is `failed`. What says nothing of the bundle, such as a lost connection, raises.
    """
    address = parse_address(on)
    if not isinstance(folder, Path):
        raise OnnxportError(f"--on takes a bundle, and {name_of(folder)} is none.", "Make one with `onnxport export`.")
    manifest = open_manifest(folder)
    if changed := changed_files(folder, manifest):
        return VerificationResult(verdict="failed", reason=changes_text(changed))
    with temporary_job(options.select(DataOptions)) as job:
        check = _Check(folder, manifest, options, job)
        check.require_options()
        with open_shell(address, options.timeout, job.warn) as shell:
            result = check.run(shell)
        result.warnings = job.warnings
        keep_evidence(folder, manifest, result, job)
        return result


@dataclass
class _Check:
    folder: Path
    manifest: Manifest
    options: BoardOptions
    job: Job

    @cached_property
    def parts(self) -> dict[str, Manifest]:
        """The manifest of each model, by its folder within the bundle."""
        if self.manifest.application:
            return {name: open_manifest(self.folder / name) for name in STAGES}
        return {"": self.manifest}

    @cached_property
    def targets(self) -> dict[str, Target[Any]]:
        return {name: find_target(part.target.name) for name, part in self.parts.items()}

    def require_options(self) -> None:
        options = self.options
        is_float = not any(target.is_quantized_later for target in self.targets.values())
        precision = named_precision(options) or (self.manifest.target.precision if is_float else None)
        if options.min_agreement and precision == "fp32" and not self.manifest.application:
            raise OnnxportError("--min-agreement has no effect in fp32.", "Name the board's format with --precision.")
        if options.labels and not options.samples:
            raise OnnxportError("--labels needs --samples.", "Stored samples have no names, so give the files too.")
        if not options.samples and any(INDEX not in part.files for part in self.parts.values()):
            raise OnnxportError(
                f"{self.folder} holds no stored samples to run.", "Give --samples, or export it with --save-samples."
            )
        for path in [*options.samples, *filter(None, [options.labels])]:
            if not path.exists():
                raise OnnxportError(f"{path} does not exist.", "Check the path.")

    def run(self, shell: Shell) -> BoardResult:
        board = look_at(shell, {target.name: target for target in self.targets.values()}.values())
        for name, target in self.targets.items():
            target.require_board(board, self.parts[name], shell.address.copy_command)
        languages: list[Language] = [self.options.language] if self.options.language else ["c", "python"]
        ways = Builder(shell, board, self.job).ways(self._code, languages)
        files = self._files(ways[0].code.deployment)
        models, application = self._references()

        shell.make_folder(sum((self.folder / name).stat().st_size for name in files) + _ROOM_FOR_THE_PROGRAM)
        for name in with_progress("Copying the model to the board", files):
            shell.upload(f"{MODEL_FOLDER}/{name}", self.folder / name)
        program, way = self._start(shell, ways, board)
        result = BoardResult(
            verdict="passed",
            board=board,
            program=f"{way.title}, with {way.runtime}",
            files={name: self.manifest.files.get(name) or record_file(self.folder / name) for name in files},
            checked_at=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        try:
            self._compare_networks(program, models, application, result)
            if result.verdict != "failed":
                self._run_whole_program(program, models[0], result)
        except RunError as error:
            reason = f"On the board: {error.message} {error.hint}".strip()
            result.take_worse_verdict(VerificationResult(verdict="failed", reason=reason))
        except StepsDiffer as error:
            result.verdict, result.reason, result.mistakes = "failed", str(error), error.mistakes
        self._add_what_the_export_left_open(result)
        return result

    def _code(self, language: Language) -> GeneratedCode:
        if not self.manifest.application:
            return generate_code(self.manifest, self.targets[""], language)
        stages = {name: (part, self.targets[name]) for name, part in self.parts.items()}
        return generate_application_code(self.manifest, stages, language, "model")

    def _files(self, deployment: Deployment) -> list[str]:
        """Return the paths in the bundle of all that the program loads."""
        files = list(deployment.networks)
        for name, part in self.parts.items():
            if not self.targets[name].is_quantized_later:
                files += [f"{name}/{file}".lstrip("/") for file in device_files(part)]
        for file, runtime in deployment.runtimes.items():
            if not (self.folder / file).is_file():
                raise OnnxportError(f"{self.folder / file} does not exist.", runtime.note)
        return list(dict.fromkeys(files))

    def _references(self) -> tuple[list[ModelCheck], ApplicationCheck | None]:
        """Read the samples and run them here, so that a bad one shows before anything is copied."""
        folder, options, job = self.folder, self.options, self.job
        if not options.samples:
            return [ModelCheck.of(folder / name, part, options, job) for name, part in self.parts.items()], None
        if self.manifest.application:
            application = ApplicationCheck.of(folder, self.manifest, self.parts, options, job)
            return application.stages, application
        samples, truth = read_samples(folder, self.manifest, job)
        return [ModelCheck.of(folder, self.manifest, options, job, samples, truth)], None

    def _start(self, shell: Shell, ways: Sequence[Way], board: Board) -> tuple[BoardProgram, Way]:
        """Take the first way that gives a program which starts."""
        causes: list[str] = []
        for way in ways:
            runtime = f"{way.runtime} on {board.address}"
            program = BoardProgram(shell, way.code.deployment, way.code.language, runtime)
            try:
                program.start(way.install())
            except CannotInstall as error:
                causes.append(f"{way.title}: {error}")
            except DidNotStart as error:
                causes.append(f"{way.title}: it does not start.{last_lines(str(error))}")
            else:
                for cause in causes:
                    self.job.warn(f"The first choice of program did not work. {cause}")
                return program, way
        raise OnnxportError("No program could be started on the board.", _BETWEEN_REASONS.join(causes))

    def _compare_networks(
        self, program: BoardProgram, models: list[ModelCheck], application: ApplicationCheck | None, result: BoardResult
    ) -> None:
        deployment = program.deployment
        runners = [program.runner(stage) for stage in deployment.stages.values() or [deployment]]
        for name, model, runner in zip(self.parts, models, runners, strict=True):
            found = model.judge(runner)
            if name:
                found.reason = found.reason and f"In {name}: {found.reason}"
                for check in found.checks:
                    check.file = f"{name}/{check.file}"
            if application and _lacks_only_samples(found):
                result.checks += found.checks  # The final answer decides, as in the export.
            else:
                result.include(found)
            result.accuracy = found.accuracy
            if found.verdict == "failed":
                if any(check.verdict == "failed" and check.outputs for check in found.checks):
                    result.mistakes, cause = model.diagnose(runner)
                    result.reason = f"{result.reason}{_BETWEEN_REASONS}{cause}".strip()
                return
        if application:
            final = application.judge(runners)
            result.include(final)
            result.accuracy = final.accuracy

    def _run_whole_program(self, program: BoardProgram, first: ModelCheck, result: BoardResult) -> None:
        deployment = program.deployment
        stages = deployment.stages or {"": deployment}
        manifests = {file: self.parts[name] for name, stage in stages.items() for file in stage.networks}
        finder = next(iter(stages.values()))

        def for_the_program(values: Tensors, *, is_stored: bool = False) -> Tensors:
            given = Tensors()
            for port, own in zip(deployment.inputs, finder.inputs, strict=True):
                value = values[own.key]
                if own.kind == "image" and is_stored:  # It has the model's size, so the resize would have no work.
                    value = as_photo(value, own)
                elif own.kind == "image":
                    value = np.rint(np.broadcast_to(value[:1], (1, *value.shape[1:3], 3))).clip(0, 255).astype(np.uint8)
                given[port.key] = value
            return given

        # Stored voxels and tokens are past the program's first steps.
        usable = [each for each in first.samples if not each.extreme]
        samples = [
            replace(each, content=for_the_program(values, is_stored=first.stored is not None))
            for each in evenly([each for each in usable if not each.generated] or usable, _MAX_WHOLE_RUNS)
            if all(port.key in (values := each.values) for port in finder.inputs)
        ]
        generated = []
        if not samples or finder.inputs[0].kind == "image":  # Grey samples would hide a swap of the colours.
            values = for_the_program(selftest_inputs(first.manifest, finder, self.job.without_samples()))
            generated = [Sample("a generated input", values, generated=True)]
        compare_steps(program, samples + generated, manifests)
        result.step_samples = len(samples + generated)
        result.timing = measure_time(program, samples or generated, manifests)
        require_steady_answers(program)

    def _add_what_the_export_left_open(self, result: BoardResult) -> None:
        """A board that agrees with a bundle settles doubts about boards. It cannot make up for anything else."""
        manifest = self.manifest
        settled = {*manifest.board_doubts, *self.job.board_doubts}
        reasons = (manifest.reason or "").split(_BETWEEN_REASONS) if manifest.verdict != "passed" else []
        if result.verdict == "passed":
            result.settled = [reason for reason in reasons if reason in settled]
        doubts = [doubt for doubt in [*manifest.doubts, *self.job.doubts] if doubt not in settled]
        if others := [reason for reason in reasons if reason not in settled and reason not in doubts]:
            reason = f"The board agrees with the bundle, but the export was {manifest.verdict}: {' '.join(others)}"
            result.take_worse_verdict(VerificationResult(verdict=manifest.verdict, reason=reason))
        result.doubt(doubts)


def _lacks_only_samples(found: VerificationResult) -> bool:
    outputs = [output for check in found.checks for output in check.outputs if output.verdict != "passed"]
    return found.verdict == "inconclusive" and bool(outputs) and all(output.too_few_samples for output in outputs)
