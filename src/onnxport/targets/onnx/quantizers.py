"""int8 without calibration: onnxruntime's dynamic quantiser."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from onnxport.errors import RunError
from onnxport.runners.ort import onnxruntime

MATRIX_PRODUCTS = ("Gemm", "MatMul")


def quantize_dynamic(source: Path, out: Path) -> None:
    """Quantise the matrix products of the file `source` into `out`, with scales that are found at run time."""
    with _quantization(out) as quantization:
        quantization.quantize_dynamic(
            source,
            out,
            list(MATRIX_PRODUCTS),
            per_channel=True,
            reduce_range=True,
            use_external_data_format=_has_weights_file(source),
        )


def _has_weights_file(model: Path) -> bool:
    return model.with_name(f"{model.name}.data").exists()


@contextmanager
def _quantization(out: Path) -> Iterator[ModuleType]:
    """Give the module onnxruntime.quantization for writing `out`, and turn its failures into `RunError`."""
    onnxruntime()
    out.with_name(f"{out.name}.data").unlink(missing_ok=True)  # onnx would append to it.
    # It gives its advice through the root logger, which would then set itself up to print.
    silent = logging.NullHandler()
    logging.root.addHandler(silent)
    try:
        yield import_module("onnxruntime.quantization")
    except OSError:
        raise
    except Exception as error:
        raise RunError(f"onnxruntime cannot quantise the model: {' '.join(str(error).split())[:300]!r}.") from None
    finally:
        logging.root.removeHandler(silent)
