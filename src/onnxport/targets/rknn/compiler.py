"""One graph through the toolkit, with what its log says of the result."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import mkdtemp

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.errors import RunError
from onnxport.formats.onnx import write_onnx
from onnxport.passes.graph import node_text
from onnxport.passes.precision.formats import quantized_operators
from onnxport.processing import Array
from onnxport.runners.worker import WorkerTimedOut
from onnxport.targets.rknn.build_log import SPLITTING_RULE, CompilerError, compiler_errors, layers, split_convolution
from onnxport.targets.rknn.cost import Compiled
from onnxport.targets.rknn.details import Details, Quantizer, onnx_file
from onnxport.targets.rknn.inputs import device_interface, noise_dataset, normalization_config
from onnxport.targets.rknn.options import RknnOptions
from onnxport.targets.rknn.settings import toolkit_settings
from onnxport.targets.rknn.toolkit import Toolkit, tensor_names
from onnxport.targets.shared.bisection import first_failing_node, remedy_for, with_node


class Compiler:
    """Keeps one toolkit process for all the builds of its graph."""

    def __init__(self, model: Model, options: RknnOptions, job: Job) -> None:
        self.model, self._job, self._chip = model, job, str(options.chip)
        self.device = device_interface(model.interface())
        self._settings = toolkit_settings(options.toolkit_option)
        self._explained: dict[bool, RunError] = {}
        self._causes: dict[bool, tuple[ir.Node, list[str] | None] | None] = {}
        self._hopeless: dict[tuple[str, ...], RunError] = {}
        """By number formats: a node that stopped one scheme stops the next one too."""

    @cached_property
    def toolkit(self) -> Toolkit:
        log.info("Starting rknn-toolkit2")
        toolkit = Toolkit(self._job)
        toolkit.require_settings(self._chip, self._settings)
        return toolkit

    def compile(
        self, path: Path, dataset: Iterable[Sequence[Array]] | None = None, quantizer: Quantizer | None = None
    ) -> tuple[Details, Compiled]:
        """Writes the .rknn, and its ONNX file beside it."""
        formats = quantizer.formats if quantizer else ()
        if formats in self._hopeless:
            raise self._hopeless[formats]
        toolkit, source = self.toolkit, path.with_name(onnx_file(path.name))
        write_onnx(self.model.onnx, source)
        details = Details(chip=self._chip, toolkit_options=self._settings, **normalization_config(self.device))
        details.source_scales = bool(quantized_operators(self.model.onnx))
        log.info("Building for the %s", self._chip)
        try:
            details.disabled_rules = toolkit.build(source, path, details.config(), dataset, quantizer)
        except WorkerTimedOut as error:  # Each step of a bisection could take as long.
            raise _with_slow_node(error, toolkit.last_log) from None
        except RunError as error:
            log.info("The build failed. %s", error.message)
            if (explained := self._explain(error, dataset is not None)) is not error:
                self._hopeless[formats] = explained
            raise explained from None
        if rules := ", ".join(details.disabled_rules):
            self._job.record("toolkit-rules", f"built without the toolkit's rewrite {rules}, which raised an error")
        self._check_tensor_order(path)
        build_log = toolkit.last_log
        placed = layers(build_log)
        details.layers, details.cpu_operators = len(placed), [layer for layer in placed if layer.device != "NPU"]
        details.compiler_errors = self._located(compiler_errors(build_log), dataset is not None)
        return details, Compiled(path, self.model.onnx, build_log)

    def _explain(self, error: RunError, quantized: bool) -> RunError:
        if quantized in self._explained:
            return self._explained[quantized]
        found = with_node(error, self.model, partial(self._build_part, Toolkit(self._job), quantized))
        return found if found is error else self._explained.setdefault(quantized, found)

    def _located(self, errors: list[CompilerError], quantized: bool) -> list[CompilerError]:
        """The log names no layer, so beginnings of the graph are built until one has errors."""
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
        path, config = (
            Path(mkdtemp(dir=self._job.scratch), "part.onnx"),
            {**self._settings, "target_platform": self._chip},
        )
        write_onnx(part, path)
        toolkit.build(path, path.with_suffix(".rknn"), config, noise_dataset(Model.of(part)) if quantized else None)

    def _check_tensor_order(self, path: Path) -> None:
        """The device binds tensors by position, and the simulator does not read the file."""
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


def _with_slow_node(error: RunError, build_log: str) -> RunError:
    if (node := split_convolution(build_log)) is None:
        return error
    return RunError(
        f"{error.message} It had cut Conv {node!r} into slices, because its kernel is too large for the NPU.",
        "If such layers compute a spectrogram, do that on the CPU and start the graph after them with --inputs. "
        f"To build them as they are, add --toolkit-option disable_rules={SPLITTING_RULE}, and test on a board.",
        log=error.log,
    )
