"""onnxruntime's quantisers, with a scale for each channel of the weights.

Weights use seven of their eight bits. With all eight, its kernels overflow on x86 processors without VNNI, and a
file that passed on one machine would be wrong on another.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from onnxport.errors import RunError
from onnxport.processing import Tensors
from onnxport.runners.ort import onnxruntime

MATRIX_PRODUCTS = ("Gemm", "MatMul")
LAYERS = ("Conv", "ConvTranspose", *MATRIX_PRODUCTS)


def quantize_static(
    source: Path,
    out: Path,
    feeds: Iterable[Tensors],
    per_tensor: Sequence[str],
    *,
    only: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> None:
    """Only the layers and the activations that fold into them: whatever joins tensors stays in float.

    The weights that `per_tensor` names get one scale.
    """
    remaining = iter({name: np.asarray(value, order="C") for name, value in feed.items()} for feed in feeds)
    with _quantization(out) as quantization:
        one_scale = {"quant_type": quantization.QuantType.QInt8, "symmetric": True, "reduce_range": True}
        quantization.quantize_static(
            source,
            out,
            SimpleNamespace(get_next=lambda: next(remaining, None)),
            op_types_to_quantize=[*LAYERS, "Relu", "Clip"],
            per_channel=True,
            reduce_range=True,
            nodes_to_quantize=list(only),
            nodes_to_exclude=list(exclude),
            use_external_data_format=_has_weights_file(source),
            extra_options={
                "MatMulConstBOnly": True,
                "TensorQuantOverrides": {name: [one_scale] for name in per_tensor},
            },
            calibration_cache_path=source.with_suffix(".ranges.json"),
        )


def quantize_dynamic(source: Path, out: Path) -> None:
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
