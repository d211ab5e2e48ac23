"""Real NeMo, in a worker.

Restoring a .nemo lets its config name any class to make, and its checkpoint is a pickle. So NeMo never gets the
archive: it gets a config in which every class is one of those below, and tensors from torch's restricted loader.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

import numpy as np

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.running import Run, Runner
from onnxport.errors import OnnxportError, RunError
from onnxport.runners.worker import Worker
from onnxport.sources.nemo.network import Network, class_of

_SCRIPT = Path(__file__).with_name("nemo_script.py")
_ASR, _ADAPTERS = "nemo.collections.asr.modules", "nemo.collections.asr.parts.submodules.adapters"
_TRUSTED = {
    name: f"{module}.{name}"
    for module, names in {
        _ASR: ("AudioToMelSpectrogramPreprocessor", "RNNTDecoder", "RNNTJoint", "ConvASRDecoder"),
        f"{_ASR}.conformer_encoder": ("ConformerEncoder", "ConformerEncoderAdapter"),
        f"{_ASR}.conv_asr": ("ConvASREncoder", "ConvASREncoderAdapter"),
        "nemo.collections.common.parts.adapter_modules": ("LinearAdapter",),
        "nemo.core.classes.mixins.adapter_mixin_strategies": ("ResidualAddAdapterStrategy",),
        f"{_ADAPTERS}.multi_head_attention_adapter_module": (
            *("MultiHeadAttentionAdapter", "RelPositionMultiHeadAttentionAdapter", "MHAResidualAddAdapterStrategy"),
        ),
    }.items()
    for name in names
}
_OWN_MODULE = re.compile(rf"{re.escape(_ASR)}\.([a-z_\d]+\.)?[A-Z]\w*")
_NAMES_CODE = ("cls", "target")
"""Older spellings of `_target_`, which NeMo still follows."""


def installed_version() -> str | None:
    try:
        return version("nemo-toolkit") if find_spec("nemo") and find_spec("torch") else None
    except PackageNotFoundError:
        return None


def refuse_unsupported(network: Network) -> None:
    """Raise for a module of NeMo's that onnxport would not hand to it.

    This comes before anyone is told to install NeMo for that model.
    """
    for part, section in network.config.items():
        if _OWN_MODULE.fullmatch(str(section.get("_target_"))) and class_of(section) not in _TRUSTED:
            raise _unsupported(part, class_of(section), network.archive.name)


def harmless(value: Any, where: str, file: str) -> Any:
    """A copy of a config with only plain values and trusted classes in it."""
    if isinstance(value, dict):
        copy = {}
        for key, each in value.items():
            if key == "_target_" and class_of(value) in _TRUSTED and str(each).startswith("nemo."):
                copy[key] = _TRUSTED[class_of(value)]
            elif not isinstance(key, str) or key.startswith("_") or key in _NAMES_CODE:
                raise _untrusted(f"{where}{key}", each, file)
            elif key != "vocabulary":  # NeMo is given numbers instead, as a piece may look like an interpolation.
                copy[key] = harmless(each, f"{where}{key}.", file)
        return copy
    if isinstance(value, list):
        return [harmless(each, where, file) for each in value]
    if not isinstance(value, str | int | float | None) or "${" in str(value):
        raise _untrusted(where.rstrip("."), value, file)
    return value


def _unsupported(part: str, name: str, file: str) -> OnnxportError:
    cause = ": torch cannot export its LSTMs, which have projections" if name == "RNNEncoder" else ""
    return OnnxportError(
        f"{file} has NeMo's {name} as its {part}, and onnxport does not support that module{cause}.",
        "It exports Conformer, FastConformer, Citrinet, QuartzNet and Jasper models.",
    )


def _untrusted(key: str, value: Any, file: str) -> OnnxportError:
    return OnnxportError(
        f"{file} has {key} = {str(value)[:100]}, which could make NeMo run code that the file chooses.",
        "onnxport gives NeMo only plain settings for its own speech modules.",
    )


class Nemo:
    """Starts NeMo when it is first needed, which takes many seconds."""

    def __init__(self, network: Network, job: Job, nemo_version: str) -> None:
        self._network, self._job = network, job
        self._worker: Worker | None = None
        self._running = job.resources.enter_context(ExitStack())
        self._name = f"NeMo {nemo_version}"
        self._version = nemo_version
        self.versions: dict[str, str] = {}
        """Filled in once NeMo has had a part in the export."""
        self.has_exported = False

    @classmethod
    def if_installed(cls, network: Network, job: Job) -> Self | None:
        nemo_version = installed_version()
        return cls(network, job, nemo_version) if nemo_version and network.archive.checkpoint else None

    def call(self, function: str, /, **arguments: Any) -> Any:
        return self._started().call(function, **arguments)

    def runner(self, function: str, *, last: bool = False) -> Runner:
        """Return a runner for a function of nemo_script.py.

        After the `last` one, NeMo's copy of the weights makes room for the candidates'.
        """

        @contextmanager
        def open_nemo() -> Iterator[Run]:
            self._started()
            yield lambda values: self.call(function, **{str(name): value for name, value in values.items()})
            if last:
                self._running.close()
                self._worker = None

        return Runner(self._name, open_nemo)

    def export(self, graph: str) -> Path:
        """Export one graph with NeMo's own exporter, and return its file."""
        path = Path(mkdtemp(dir=self._started().folder)) / f"{graph}.onnx"
        log.info("Exporting the %s with %s", graph, self._name)
        try:
            self.call("export", graph=graph, path=str(path))
        except RunError as error:
            raise OnnxportError(
                f"NeMo cannot export the {graph} of {self._network.archive.name}. {error.message[:400]}", error.hint
            ) from None
        self.has_exported = True
        return path

    def _started(self) -> Worker:
        if self._worker:
            return self._worker
        network, archive = self._network, self._network.archive
        assert archive.checkpoint
        config = harmless(network.config, "", archive.name)
        log.info("Loading the model in %s", self._name)
        worker = Worker(self._name, _SCRIPT, Path(mkdtemp(dir=self._job.scratch)).absolute(), "nemo.log")
        self._running.enter_context(worker)
        try:
            worker.call(
                "load",
                config=config,
                checkpoint=[str(archive.checkpoint.path), archive.checkpoint.offset],
                prefixes=network.prefixes,
                pieces=network.vocabulary.pieces,
                tokenizer=np.frombuffer(archive.tokenizer, np.uint8) if archive.tokenizer else archive.tokenizer,
                durations=network.speech.durations,
                width=network.width,
                context=network.context,
            )
        except RunError as error:
            raise OnnxportError(
                f"{self._name} cannot load {archive.name}. {error.message[:400]}",
                error.hint or f"It was saved by NeMo {archive.nemo_version or 'of an unknown version'}.",
            ) from None
        self.versions |= {"nemo-toolkit": self._version, "torch": version("torch")}
        self._worker = worker
        return worker
