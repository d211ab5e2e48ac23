"""Running an ONNX file in onnxruntime, on the CPU."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from onnxport.core.messages import log
from onnxport.core.running import Run, Runner
from onnxport.errors import RunError
from onnxport.processing import Array, Tensors

NEWEST_IR_VERSION = 13
"""What every onnxruntime that we support reads."""
_WARNINGS, _ERRORS = 2, 3


def onnxruntime() -> ModuleType:
    """Import onnxruntime, with its telemetry off. Its warnings go straight to stderr, so only --verbose has them."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, at import.
    import onnxruntime as module

    module.disable_telemetry_events()
    module.set_default_logger_severity(_WARNINGS if log.isEnabledFor(logging.DEBUG) else _ERRORS)
    return module  # type: ignore[no-any-return]


def ort_runner(path: Path | bytes, *, optimize: bool = False) -> Runner:
    """Return a runner of an ONNX file, or of a serialised model.

    With its optimiser off, onnxruntime computes what the file says and nothing else.
    """
    ort = onnxruntime()

    @contextmanager
    def open_session() -> Iterator[Run]:
        settings = ort.SessionOptions()
        settings.log_severity_level = 4
        settings.enable_cpu_mem_arena = False
        settings.add_session_config_entry("session.disable_prepacking", "1")  # It copies the weights.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimize:
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        with _as_run_error("load"):
            session = ort.InferenceSession(path, settings, ["CPUExecutionProvider"], enable_fallback=0)
        names = [output.name for output in session.get_outputs()]

        def run(values: Tensors) -> Tensors:
            feeds = {name: np.asarray(value, order="C") for name, value in values.items()}
            with _as_run_error("run"):
                return dict(zip(names, map(_as_array, session.run(None, feeds)), strict=True))

        try:
            yield run
        finally:
            session = None  # The caller may still hold `run` while the next model loads.

    return Runner(
        f"onnxruntime {ort.__version__}, optimiser {'on' if optimize else 'off'}", open_session, concurrent=True
    )


def _as_array(value: Any) -> Array:
    """A sequence or a map becomes one flat array, and an empty optional an empty one."""
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)])
    if isinstance(value, list):
        return np.concatenate([_as_array(item).ravel() for item in value]) if value else np.empty(0)
    return np.empty(0) if value is None else np.asarray(value)


@contextmanager
def _as_run_error(verb: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class.
        text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", str(error))
        text = re.sub(r"/\S+\.(cc|h|cpp):\d+ .*?\)( const)? ", "", " ".join(text.split()))
        raise RunError(f'onnxruntime cannot {verb} it: "{text[:500].rstrip(". ")}".') from None
