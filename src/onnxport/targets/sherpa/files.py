"""The files that sherpa-onnx loads."""

from pathlib import Path

from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.formats.onnx import write_onnx
from onnxport.precision import Precision

TOKENS, HOTWORDS, BLANK = "tokens.txt", "bpe.vocab", "<blk>"


def file_of(graph: str, precision: Precision) -> str:
    return ("model" if graph == "ctc" else graph) + (".onnx" if precision is Precision.FP32 else f".{precision}.onnx")


def side_files(manifest: Manifest) -> list[str]:
    """Every file that a recogniser may load."""
    graphs = [str(manifest.target.file), *manifest.companions]
    return [*graphs, *map(_weights_of, graphs), TOKENS, HOTWORDS]


def _weights_of(graph_file: str) -> str:
    return f"{Path(graph_file).stem}.weights"


def write_graphs(model: Model, folder: Path, precision: Precision) -> list[Path]:
    """Returns the files that hold the weights of graphs too large to hold their own."""
    weight_files = []
    for name, graph in model.graphs.items():
        path = folder / file_of(name, precision)
        weight_files += write_onnx(graph, path, weights_name=_weights_of(path.name), hashed=True)[1:]
    return weight_files
