"""sherpa-onnx, for speech recognisers. Generated code loads and feeds a bundle in the way that was checked."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from onnxport.core.board import Library
from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import TRANSCRIPTS, Manifest
from onnxport.core.messages import install_extra
from onnxport.core.model import Model, ModelKind
from onnxport.core.running import Candidate
from onnxport.core.target import Artifacts, QuantizationPlan, Runtime, RuntimesByLanguage, Target
from onnxport.errors import OnnxportError
from onnxport.precision import Precision
from onnxport.targets.sherpa.bundle import (
    Details,
    installed_version,
    transcript_candidate,
    why_it_cannot_run,
    write_bundle,
)
from onnxport.targets.sherpa.family import HOTWORDS, TOKENS, weights_file
from onnxport.targets.sherpa.metadata import CHECK_LIMITS, set_metadata
from onnxport.targets.sherpa.nemo import PLACE_DURATIONS
from onnxport.targets.sherpa.options import SherpaOptions
from onnxport.targets.sherpa.quantization import nemo_plan, whisper_plan

_MAKEFILE = """
# A release of sherpa-onnx with its shared libraries. The folder of its Python package has them too.
SHERPA_ONNX ?= /usr/local
RUNTIME_FLAGS += -isystem $(SHERPA_ONNX)/include
RUNTIME_LIBS += -L$(SHERPA_ONNX)/lib -Wl,-rpath,$(abspath $(SHERPA_ONNX))/lib -lsherpa-onnx-c-api
"""
_LIBRARY = Library("sherpa-onnx-c-api", ("sherpa-onnx/c-api/c-api.h",), "SHERPA_ONNX")
_CMAKE = "link_runtime(SHERPA_ONNX HEADER sherpa-onnx/c-api/c-api.h NAMES sherpa-onnx-c-api FOLDERS include lib)"


def _in_python(manifest: Manifest, file: str) -> Runtime:
    family = manifest.target.details(Details).family
    constructor, oldest = family.constructor(manifest.target.precision), family.min_version().version
    settings = {
        "constructor": constructor.name,
        "files": constructor.files,
        "settings": constructor.settings,
        "rate": family.recognizer.inputs[0].sample_rate,
        "feed": family.feeding(),
    }
    source, title = Path(__file__).with_name("sherpa_network.py"), f"sherpa-onnx {oldest} or newer"
    return Runtime(
        source,
        title,
        f'"sherpa-onnx>={oldest}"',
        settings,
        interface=family.recognizer,
        part=TRANSCRIPTS,
        module="sherpa_onnx",
    )


def _in_c(manifest: Manifest, file: str) -> Runtime:
    runtime, family = _in_python(manifest, file), manifest.target.details(Details).family
    constructor = family.constructor(manifest.target.precision)
    settings = {"streaming": constructor.name.startswith("Online"), "rate": runtime.settings["rate"]}
    settings |= constructor.files | constructor.settings | family.feeding().keywords
    return replace(
        runtime,
        source=runtime.source.with_suffix(".c"),
        needs=_MAKEFILE,
        cmake=_CMAKE,
        library=_LIBRARY,
        settings=settings,
    )


CODE: RuntimesByLanguage = {"python": _in_python, "c": _in_c}


class Sherpa(Target[SherpaOptions]):
    name = "sherpa-onnx"
    options = SherpaOptions
    accepts = (ModelKind.SPEECH,)
    calibrates = False
    checked_in = "onnxruntime and sherpa-onnx"
    caveats = ("Your device. The files ran only on the CPU of the computer that exported them.",)
    code = CODE
    libraries = (_LIBRARY.name,)

    def missing(self) -> list[Missing]:
        if installed_version():
            return []
        return [Missing("sherpa-onnx", install_extra("sherpa"), only_for_checks=True)]

    def passes(self, options: SherpaOptions, job: Job) -> Iterable[Pass]:
        return (CHECK_LIMITS, PLACE_DURATIONS, set_metadata(options.meta))

    def compile(self, model: Model, options: SherpaOptions, job: Job, folder: Path) -> Artifacts:
        return write_bundle(model, job, folder)

    def quantization_plan(self, model: Model, options: SherpaOptions, job: Job) -> QuantizationPlan:
        details = Details.of(model)
        if job.verifies and (options.asks_for_threshold or not options.asks_for(Precision.FP16)):
            if not job.data.samples:
                raise OnnxportError(
                    "The threshold of a speech model applies to its transcripts.", "Give recordings with --samples."
                )
            if cause := why_it_cannot_run(details.family):
                raise OnnxportError(
                    f"The threshold of a speech model is judged in sherpa-onnx. {cause}",
                    f"Run: {install_extra('sherpa')}",
                )
        return nemo_plan(model, details.speech, job) if details.speech else whisper_plan(model, job)

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        family = manifest.target.details(Details).family
        precision = manifest.target.precision
        candidates = family.candidates(folder, precision, job.scratch)
        if installed_version():
            return [*candidates, transcript_candidate(folder, family, precision, job)]
        job.warn(f"sherpa-onnx is not installed, so it did not load the bundle. Run: {install_extra('sherpa')}")
        return candidates

    def side_files(self, manifest: Manifest) -> list[str]:
        graphs = [str(manifest.target.file), *manifest.companions]
        return [*graphs, *map(weights_file, graphs), TOKENS, HOTWORDS]


TARGET = Sherpa()
