"""`check`: the parser's contract, the limits of the library behind it, and the traces of known export mistakes."""

from collections.abc import Iterator
from pathlib import Path

from onnxport.core.records import Finding, Findings
from onnxport.errors import OnnxportError
from onnxport.formats.libspconv import LibspconvFile, read_libspconv, read_tensor
from onnxport.formats.libspconv.contract import EXPORT_AGAIN, attributes_read, finding
from onnxport.formats.sparse import CONVOLUTION

MIN_OUTPUT_BOUND = 200_000
_BASIS = "the source of NVIDIA's parser (libspconv 1.3.2) and the library's known kernels; libspconv did not run"
_CHANNEL_PAIRS = {(4, 16), (5, 16), (8, 16), (16, 16), (16, 32), (32, 32), (32, 64), (64, 64), (64, 128), (128, 128)}
_TRANSPOSES = {"xyz": [0, 1, 4, 2, 3], "zyx": [0, 1, 2, 4, 3]}
_TENSOR_SUFFIXES = (".voxels", ".coors", ".output", ".dense", ".info")


def check_file(path: Path) -> Findings:
    """Check a file against NVIDIA's parser, the library's limits and known export mistakes."""
    file = read_libspconv(path)
    findings = [*file.interpret(file.stated_grid)[1], *missing_kernels(file), *refused_transposes(file)]
    findings += [*_lost_operations(file), *_wrong_format(file), *_old_tensor_files(path.parent)]
    return Findings(target="libspconv", basis=_BASIS, findings=findings, warnings=list(_doubts(file)))


def missing_kernels(file: LibspconvFile) -> Iterator[Finding]:
    """Yield the convolutions for whose channel counts libspconv has no known kernel."""
    shapes = {tensor.name: list(tensor.dims) for tensor in file.proto.graph.initializer}
    known = ", ".join(f"{a}x{b}" for a, b in sorted(_CHANNEL_PAIRS))
    for node in file.proto.graph.node:
        if node.op_type != CONVOLUTION or len(node.input) < 2:
            continue
        shape = shapes.get(node.input[1], [])
        is_kernel = bool(shape) and shape[1:-1] == attributes_read(node).get("kernel_size")
        if is_kernel and (shape[-1], shape[0]) not in _CHANNEL_PAIRS:
            problem = f"libspconv has no known kernel for {shape[-1]}x{shape[0]} channels, and may abort."
            yield finding(node, problem, f"The known pairs are {known}. --to onnx takes any.")


def refused_transposes(file: LibspconvFile) -> Iterator[Finding]:
    """Yield the Transpose nodes that libspconv does not take."""
    nodes = file.proto.graph.node
    formats = {
        name: attributes_read(n).get("format") for n in nodes if n.op_type == "ScatterDense" for name in n.output
    }
    for node in nodes:
        if node.op_type != "Transpose":
            continue
        dims = attributes_read(node).get("dims")
        dense_format = formats.get(node.input[0] if node.input else "")
        if dims and dims != _TRANSPOSES.get(dense_format or ""):
            accepted = " or ".join(f"{each} after {order}" for order, each in _TRANSPOSES.items())
            problem = f"It has dims {dims}, and libspconv takes only {accepted}, directly behind ScatterDense."
            yield finding(node, problem, "Leave it to the application, or use --to onnx.")


def _lost_operations(file: LibspconvFile) -> Iterator[Finding]:
    """Yield the signs of an operation that was not recorded. A tracer that misses `+=` still writes a valid file."""
    graph = file.proto.graph
    producers = {name: node for node in graph.node for name in node.output}
    read = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    remedy = "An in-place add or multiply was probably not recorded. " + EXPORT_AGAIN

    def before(name: str, activations: tuple[str, ...]) -> str:
        """The input of the submanifold convolution that makes `name`, if it has one of these activations."""
        node = producers.get(name)
        if node is None or not node.input:
            return ""
        found = attributes_read(node)
        return node.input[0] if found.get("subm") and found.get("activation") in activations else ""

    for node in graph.node:
        if read.isdisjoint(node.output):
            yield finding(node, "Nothing reads its output.", remedy)
        elif node.op_type == "Relu" and node.input and before(before(node.input[0], ("None", "")), ("ReLU",)):
            yield finding(node, "It ends what looks like a residual block without its Add.", remedy)


def _wrong_format(file: LibspconvFile) -> Iterator[Finding]:
    """Yield each ScatterDense whose grid looks reversed for its format."""
    for node in file.proto.graph.node:
        if node.op_type != "ScatterDense":
            continue
        found = attributes_read(node)
        grid, order = found.get("input_spatial_shape", []), found.get("format")
        if len(grid) == 3 and order in _TRANSPOSES and grid[order.index("z")] > 4 * grid[order.index("x")]:
            yield finding(node, f"Its format is {order}, but the grid {grid} looks like {order[::-1]}.", EXPORT_AGAIN)


def _old_tensor_files(folder: Path) -> Iterator[Finding]:
    for path in sorted(path for path in folder.iterdir() if path.suffix in _TENSOR_SUFFIXES):
        try:
            if read_tensor(path).has_old_code:
                problem = f"{path.name}, beside the model, has the old type codes, and the runtime would misread it."
                yield Finding(problem=problem, remedy="Write it again: an export with --samples does.")
        except OnnxportError:
            continue  # Some other file with that suffix.


def _doubts(file: LibspconvFile) -> Iterator[str]:
    nodes = file.proto.graph.node
    convolutions = [attributes_read(node) for node in nodes if node.op_type == CONVOLUTION]
    if any(each.get("output_bound", 0) < MIN_OUTPUT_BOUND for each in convolutions):
        yield f"An output_bound is missing or below {MIN_OUTPUT_BOUND:,}, and libspconv drops the sites beyond it."
    if any(each.get("kernel_size") == [1, 1, 1] for each in convolutions) and file.proto.producer_name != "onnxport":
        yield (
            "spconv reads a 1x1x1 weight as (in, out) whatever its shape says, and export scripts miss that. "
            "The file cannot show it: compare it with the module, using `onnxport verify`."
        )
    ranges = {"input_dynamic_range", "weight_dynamic_ranges"}
    if any(each.get("precision") == "int8" and not all(map(each.get, ranges)) for each in convolutions):
        yield "An int8 convolution lacks its dynamic ranges, so only an fp16 engine can run the file."
    if convolutions and not file.attributes("ScatterDense", "format"):
        yield "The file has no ScatterDense, so its outputs are sparse. NVIDIA's demos expect a dense map."
    if convolutions and not file.stated_grid:
        yield "The file does not state its grid, so the shapes of its dense outputs were not checked."
