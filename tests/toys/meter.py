"""A toy source of two networks: one finds the rows that start above zero, and one keeps a running level over those.

Its file holds the word `meter` and the share of the level that is kept from row to row.
"""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport.core.model import Model, ModelKind
from onnxport.core.running import Reference, Runner
from onnxport.core.source import ImportedModel, Source
from onnxport.data.kinds import reader_for
from onnxport.options.dense import SourceOptions
from onnxport.processing import Normalize
from onnxport.program import ForEach, Program, State
from onnxport.tasks.choice import only_task

FINDER = """finder (float[6,4] rows) => (float[K,1,4] regions) {
    zero = Constant<value_int = 0>()   one = Constant<value_ints = [1]>()   limit = Constant<value_float = 0.0>()
    firsts = Gather<axis = 1>(rows, zero)   wanted = Greater(firsts, limit)
    found = Compress<axis = 0>(rows, wanted)   regions = Unsqueeze(found, one)
}"""
LEVEL = """level (float[1,4] region, float[1,4] memory) => (float[1,4] level, float[1,4] next_memory) {
    keep = Constant<value_float = %f>()
    kept = Mul(memory, keep)   next_memory = Add(kept, region)   level = Tanh(next_memory)
}"""


def in_numpy(rows, keep):
    memory, levels = np.zeros((1, 4), np.float32), []
    for row in rows[rows[:, 0] > 0]:
        memory = memory * keep + row / 4
        levels.append(np.tanh(memory))
    return {"level": np.array(levels, np.float32).reshape(-1, 1, 4), "next_memory": memory}


def load(path, options, job):
    keep = float(path.read_text().split()[1])
    finder, level = (
        Model.of(ir.from_onnx_text(f'<ir_version: 8, opset_import: ["": 17]> {text}'))
        for text in (FINDER, LEVEL % keep)
    )
    level.inputs[0].preprocess = [Normalize(mean=[0], std=[4])]
    loop = ForEach(over={"region": "regions"}, body=["level"], state=[State(input="memory", output="next_memory")])
    program = Program(networks={"finder": finder.interface(), "level": level.interface()}, body=["finder", loop])
    model = Model({"finder": finder.onnx, "level": level.onnx}, program, ModelKind.DENSE_PROGRAM)
    runner = Runner("NumPy", lambda: nullcontext(lambda values: in_numpy(values["rows"], keep)))
    reference = Reference(reader_for(program.interface.inputs, job).samples, runner, interface=program.interface)
    return ImportedModel(model, only_task("tensors", options), [reference], [path])


SOURCE = Source(
    name="meter",
    gives=ModelKind.DENSE_PROGRAM,
    options=SourceOptions,
    recognises=lambda given: isinstance(given, Path) and given.is_file() and given.read_bytes().startswith(b"meter "),
    load=load,
    inspect=lambda path, job: {},
    checked_against="NumPy",
)
