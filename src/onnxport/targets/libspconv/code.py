"""The code in the report: the voxels in Python, and the engine in C++."""

import json

from onnxport.codegen.flow import add_inputs
from onnxport.codegen.script import Script, literal
from onnxport.core.manifest import Manifest
from onnxport.core.target import Snippet
from onnxport.data.points import voxelize_step
from onnxport.targets.libspconv.build import Details
from onnxport.targets.onnx_file import onnxruntime_code


def snippets(manifest: Manifest) -> list[Snippet]:
    script = Script()
    for port, name in add_inputs(script, manifest.ends).items():
        script.add(f"{name}.tofile({literal(f'{port}.raw')})")
    note = "This needs an NVIDIA GPU, and has not run. Its calls follow NVIDIA's sample programs."
    return [
        Snippet("From points to voxels", str(script)),
        Snippet("In libspconv (C++)", _engine(manifest), note, "cpp"),
        *(Snippet("From the map to boxes, in onnxruntime", _head(manifest, file)) for file in manifest.stages[1:]),
    ]


def _head(manifest: Manifest, file: str) -> str:
    """It starts from the engine's output, saved as .npy."""
    head = manifest.interface_of(file).model_copy(deep=True)
    head.inputs[0].preprocess[:0] = manifest.outputs[0].postprocess
    return onnxruntime_code(manifest, {file: head})


def _engine(manifest: Manifest) -> str:
    grid, step = ", ".join(map(str, manifest.target.details(Details).grid)), voxelize_step(manifest.inputs)
    assert step is not None
    file, precision = json.dumps(manifest.target.file), "Int8" if manifest.target.precision == "int8" else "Float16"
    lines = [
        '#include "onnx-parser.hpp"',
        '#include "spconv/engine.hpp"',
        "",
        f"auto engine = spconv::load_engine_from_onnx({file}, spconv::Precision::{precision});",
        "",
        "// features and coords point to the two arrays from above, in GPU memory. They have `count` rows.",
        f"engine->input(0)->features().reference(features, {{count, {step.channels}}}, spconv::DataType::Float16);",
        "engine->input(0)->indices().reference(coords, {count, 4}, spconv::DataType::Int32);",
        f"engine->input(0)->set_grid_size({{{grid}}});",
        "engine->forward(stream);",
        "",
        "auto& result = engine->output(0)->features();  // float16, in GPU memory",
        *(f"// Then {step.describe()}." for port in manifest.outputs[:1] for step in port.postprocess),
    ]
    return "\n".join(lines) + "\n"
