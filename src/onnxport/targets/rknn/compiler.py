"""One graph through the toolkit, and what its log says of the board: where layers run, and the compiler's errors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import mkdtemp

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.messages import counted, log
from onnxport.core.model import Model
from onnxport.core.names import source_name
from onnxport.core.records import Finding, finding_sentences
from onnxport.errors import RunError
from onnxport.formats.onnx import write_onnx
from onnxport.passes.graph import node_text
from onnxport.passes.precision.formats import quantized_operators
from onnxport.processing import Array
from onnxport.runners.worker import WorkerTimedOut
from onnxport.targets.rknn.build_log import (
    SPLITTING_RULE,
    Compiled,
    CompilerError,
    Layer,
    compiler_errors,
    layers,
    split_convolution,
)
from onnxport.targets.rknn.chips import CPU_LIST_VERSION, cpu_operators
from onnxport.targets.rknn.details import (
    Details,
    Quantizer,
    device_interface,
    noise_dataset,
    normalization_config,
    onnx_file,
    qdq_file,
    toolkit_settings,
)
from onnxport.targets.rknn.options import RknnOptions
from onnxport.targets.rknn.qdq import avoid_zero_points_of_zero, harmful_rules, optimization_level
from onnxport.targets.rknn.toolkit import Toolkit, tensor_names
from onnxport.targets.shared.bisection import first_failing_node, remedy_for, with_node

_ON_A_BOARD = "To find out, run it on a board: `onnxport verify BUNDLE --on ssh://USER@HOST --samples PATH`."


class Compiler:
    """Builds one graph. It keeps one toolkit process for all its builds."""

    def __init__(self, model: Model, options: RknnOptions, job: Job) -> None:
        self.model, self._job, self._chip = model, job, str(options.chip)
        self.device = device_interface(model.interface())
        self._settings = toolkit_settings(options.toolkit_option)
        self._explained: dict[bool, RunError] = {}
        self._causes: dict[bool, tuple[ir.Node, list[str] | None] | None] = {}
        self._known_failures: dict[tuple[str, ...], RunError] = {}
        """By number formats: a node that stopped one scheme stops the next one too."""

    @cached_property
    def toolkit(self) -> Toolkit:
        log.info("Starting rknn-toolkit2")
        toolkit = Toolkit(self._job)
        toolkit.require_settings(self._chip, self._settings)
        return toolkit

    def compile(
        self,
        path: Path,
        dataset: Iterable[Sequence[Array]] | None = None,
        quantizer: Quantizer | None = None,
        qdq: ir.Model | None = None,
    ) -> tuple[Details, Compiled]:
        """Write the .rknn file `path`, and its ONNX file beside it.

        With a `dataset` to calibrate on, the toolkit quantises it. With a `qdq` graph, that is written too, and built.
        """
        formats = quantizer.formats if quantizer else ()
        if formats in self._known_failures:
            raise self._known_failures[formats]
        toolkit, source = self.toolkit, path.with_name(onnx_file(path.name))
        write_onnx(self.model.onnx, source)
        details = Details(chip=self._chip, toolkit_options=self._settings, **normalization_config(self.device))
        details.source_scales = bool(quantized_operators(self.model.onnx))
        if qdq:
            details.qdq, source = qdq_file(path.name), path.with_name(qdq_file(path.name))
            details.qdq_rules_off = harmful_rules(qdq)
            details.qdq_optimization_level = optimization_level(qdq)
            avoid_zero_points_of_zero(qdq)
            write_onnx(qdq, source)
        is_quantized = dataset is not None or qdq is not None
        log.info("Building for the %s", self._chip)
        try:
            details.disabled_rules = toolkit.build(source, path, details.config(), dataset, quantizer)
        except WorkerTimedOut as error:  # Each step of a bisection could take as long.
            raise _with_slow_node(error, toolkit.last_log, self.model.onnx.graph) from None
        except RunError as error:
            log.info("The build failed. %s", error.message)
            if qdq:  # The toolkit's own calibration comes next, and names the node if it fails too.
                raise
            explained = self._explain(error, is_quantized)
            if explained is not error:
                self._known_failures[formats] = explained
            raise explained from None
        if rules := ", ".join(details.disabled_rules):
            self._job.record("toolkit-rules", f"built without the toolkit's rewrite {rules}, which raised an error")
        self._check_tensor_order(path)
        build_log = toolkit.last_log
        placed = [layer.with_source_name(self.model.onnx.graph) for layer in layers(build_log)]
        details.layers = len(placed)
        details.cpu_operators = [layer for layer in placed if layer.device != "NPU"]
        details.compiler_errors = self._with_first_node(compiler_errors(build_log), is_quantized)
        if is_quantized:
            details.float_layers = [layer for layer in placed if layer.dtype.startswith("FLOAT")]
        return details, Compiled(path, self.model.onnx, build_log)

    def _explain(self, error: RunError, quantized: bool) -> RunError:
        """Return the error with the node that causes it, or as it is if no node is found."""
        if quantized in self._explained:
            return self._explained[quantized]
        found = with_node(error, self.model, partial(self._build_part, Toolkit(self._job), quantized))
        if found is not error:
            self._explained[quantized] = found
        return found

    def _with_first_node(self, errors: list[CompilerError], quantized: bool) -> list[CompilerError]:
        """Add to the first error the node that causes it.

        The log names no layer, so beginnings of the graph are built until one has errors.
        """
        if errors and quantized not in self._causes:
            toolkit = Toolkit(self._job)

            def build_cleanly(part: ir.Model) -> None:
                with suppress(RunError):  # A part that does not build at all says nothing about these errors.
                    self._build_part(toolkit, quantized, part)
                if compiler_errors(toolkit.last_log):
                    raise RunError("The compiler logged errors.")

            self._causes[quantized] = first_failing_node(self.model, build_cleanly)
        if not errors or (cause := self._causes[quantized]) is None:
            return errors
        return [replace(errors[0], node=node_text(cause[0]), remedy=remedy_for(cause[1])), *errors[1:]]

    def _build_part(self, toolkit: Toolkit, quantized: bool, part: ir.Model) -> None:
        path = Path(mkdtemp(dir=self._job.scratch), "part.onnx")
        config = {**self._settings, "target_platform": self._chip}
        write_onnx(part, path)
        toolkit.build(path, path.with_suffix(".rknn"), config, noise_dataset(Model.of(part)) if quantized else None)

    def _check_tensor_order(self, path: Path) -> None:
        """Raise unless the file has the model's inputs and outputs, in order.

        The device binds tensors by position, and the simulator does not read the file.
        """
        expected = ([port.name for port in self.device.inputs], [port.name for port in self.device.outputs])
        found = tensor_names(path)
        if found is None or found == expected:
            return
        dropped = ", ".join(name for name in expected[0] if name not in found[0])
        raise RunError(
            f"{path.name} has the inputs and outputs {found}, and the model has {expected}.",
            f"The toolkit found no use for {dropped}. Make that input a constant in the model." if dropped else "",
            log=self.toolkit.worker.log,
        )


def _with_slow_node(error: RunError, build_log: str, graph: ir.Graph) -> RunError:
    if (node := split_convolution(build_log)) is None:
        return error
    return RunError(
        f"{error.message} It had cut Conv {source_name(node, graph) or node!r} into slices, "
        "because its kernel is too large for the NPU.",
        "If such layers compute a spectrogram, do that on the CPU and start the graph after them with --inputs. "
        f"To build them as they are, add --toolkit-option disable_rules={SPLITTING_RULE}, and test on a board.",
        log=error.log,
    )


def findings_of(details: Details) -> list[Finding]:
    """List the compiler's errors, and the layers that do not run on the NPU."""
    placements = [_placement(layer, details.chip) for layer in details.cpu_operators]
    return [*map(_error_finding, details.compiler_errors), *placements]


def report_findings(details: Details, job: Job) -> None:
    """Warn of what only slows the board down, and note a doubt for what may stop it or change its answers."""
    raise_doubts(details, job)
    if not details.layers:
        job.doubt_on_board(
            f"The toolkit printed no layer table, so the board may lack some of the operators. {_ON_A_BOARD}"
        )
    counts = Counter(layer.operator for layer in details.cpu_operators)
    if counts:
        job.warn(
            "These operators run on the CPU, not the NPU: " + ", ".join(f"{n} {op}" for op, n in counts.items()) + "."
        )


def raise_doubts(details: Details, job: Job) -> None:
    """Note a doubt for the compiler's errors, and for the operators that the board's runtime lacks."""
    lacking = [_placement(layer, details.chip) for layer in details.cpu_operators if _is_lacking(layer, details.chip)]
    for reason in finding_sentences([*map(_error_finding, details.compiler_errors), *lacking]):
        job.doubt_on_board(reason)


def _is_lacking(layer: Layer, chip: str) -> bool:
    return layer.device == "CPU" and layer.operator not in cpu_operators(chip)


def _placement(layer: Layer, chip: str) -> Finding:
    problem = f"It runs on the {layer.device}."
    remedy = "If it is near the end, cut it off with `onnxport export --outputs`."
    if _is_lacking(layer, chip):
        problem += (
            f" Rockchip's list of CPU operators for the {chip} (runtime {CPU_LIST_VERSION}) lacks it, "
            f'so the board may refuse it with "Unsupport CPU op".'
        )
        remedy += f" Otherwise replace it in the model. {_ON_A_BOARD}"
    return Finding(node=layer.name, operator=layer.operator, problem=problem, remedy=remedy)


def _error_finding(error: CompilerError) -> Finding:
    where = f", first at {error.node}," if error.node else ""
    problem = (
        f"Rockchip's compiler logged {counted(error.count, 'error')}{where} "
        f'but still built the model: "{error.message}". '
        f"The simulator does not show them, and the board may give wrong answers."
    )
    remedy = f"{_ON_A_BOARD} {error.remedy or ''}".strip()
    if "REGTASK" in error.message:
        problem += " A size, kernel or stride is too large for a register of the NPU."
        remedy = f"If that is in a detector's head, --task detection cuts it off. {remedy}"
    return Finding(problem=problem, remedy=remedy)
