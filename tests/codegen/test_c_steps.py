"""Each step's C agrees with its Python, under the address and undefined-behaviour sanitisers.

Hypothesis draws the cases first. They are wired as a bundle's steps are, and compiled together, once.
"""

import inspect
import subprocess
from typing import get_args

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from onnxport.codegen.c.library import PROGRAM, functions
from onnxport.codegen.c.routines import Body
from onnxport.codegen.deployment import Routine
from onnxport.processing import DecodingStep, PortStep, run_calls
from onnxport.processing.segmentation import INFER
from programs import STRICT
from tests.codegen.step_cases import FAMILIES, KINDS, MODELS, Dice

HEAD = """
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include "files.h"
{includes}
typedef struct {{ Workspace work; }} Model;
static Tensor load(Model *model, const char *path, float scale, int zero_point) {{
    Tensor tensor = read_npy(&model->work, path);
    Tensor exact = tensor_new(&model->work, tensor.type, tensor.rank, tensor.shape);
    for (size_t i = 0; i < tensor_bytes(tensor); i++) ((char *)exact.data)[i] = ((char *)tensor.data)[i];
    exact.scale = scale;
    exact.zero_point = zero_point;
    return exact;
}}
"""
MAIN = """
int main(int count, char **arguments) {{
    static void (*const cases[])(void *) = {{{names}}};
    for (size_t i = atoi(arguments[count - 2]); i < (size_t)atoi(arguments[count - 1]); i++) {{
        Model model = {{0}};
        if (!work_try(&model.work, cases[i], &model)) printf("Case %zu: %s\\n", i, model.work.error);
        work_free(&model.work);
    }}
}}
"""


def drawn(kind, count):
    cases = []

    @settings(max_examples=count, phases=[Phase.generate])
    @given(st.lists(st.integers(0, 999), min_size=13, max_size=13))
    def collect(picks):
        cases.append(kind(Dice(picks, len(cases))))

    collect()
    return cases


def model_of(kind, number):
    return MODELS[kind][number % len(MODELS[kind])] if kind in MODELS else None


def as_c(number, case, model, folder):
    loads = []
    for at, (name, value) in enumerate(case.values.items()):
        np.save(folder / f"{number}.input{at}.npy", np.asarray(value, order="C"))
        loads.append('load(model, "{}.input{}.npy", {!r}f, {})'.format(number, at, *case.scales.get(name, (0.0, 0))))
    lines = []
    if model:
        inner = Body(Routine(["x"], model, ["x"]), ["given"])
        lines += [
            "static Tensor infer(void *context, Tensor given) {",
            "Model *model = context;",
            *inner.lines,
            "return x; }",
        ]
    body = Body(Routine([*case.values], case.calls, case.results), loads)
    lines += [f"static void case{number}(void *context) {{", "Model *model = context;", *body.lines]
    lines += [f'write_npy(&model->work, "{number}.result{at}.npy", {name});' for at, name in enumerate(body.results)]
    return "\n".join([f"#define infer infer{number}", *lines, "}", "#undef infer"])


@pytest.fixture(scope="module", params=[12, pytest.param(150, marks=pytest.mark.sweep)])
def compiled(request, tmp_path_factory):
    """The folder of the program, and the cases of each kind by their numbers."""
    folder, cases, parts = tmp_path_factory.mktemp("steps"), {}, []
    for kind in KINDS:
        cases[kind] = dict(enumerate(drawn(kind, request.param), len(parts)))
        parts += [as_c(number, case, model_of(kind, number), folder) for number, case in cases[kind].items()]
    includes = "\n".join(f'#include "steps/{path.name}"' for path in PROGRAM.glob("steps/*.h"))
    main = MAIN.format(names=", ".join(f"case{number}" for number in range(len(parts))))
    (folder / "cases.c").write_text("\n".join([HEAD.format(includes=includes), *parts, main]))
    compiler = ["cc", "-std=c99", "-Wall", "-Wextra", f"-I{PROGRAM}", *STRICT.split()]
    library = [*PROGRAM.glob("steps/*.c"), *(PROGRAM / name for name in ("tensor.c", "workspace.c", "files.c"))]
    # The wiring is only calls, and the sanitisers would make its compilation take most of the time.
    subprocess.run([*compiler, "-fno-sanitize=all", "-c", "cases.c"], cwd=folder, check=True)
    subprocess.run([*compiler, "cases.o", *library, "-lm", "-o", "cases"], cwd=folder, check=True)
    return folder, cases


def in_python(case, model):
    values = dict(case.values)
    for name, (scale, zero_point) in case.scales.items():
        values[name] = (values[name].astype(np.float32) - zero_point) * np.float32(scale)
    values[INFER] = lambda x: run_calls(model, {"x": x})["x"]
    with np.errstate(all="ignore"):
        known = run_calls(case.calls, values)
    return [known[name] for name in case.results]


def with_ties_in_order(found, expected):
    """expf and NumPy's exp can round two equal scores apart. Only such boxes may change places."""
    ties = np.cumsum(np.diff(expected[:, 4], prepend=2) < -2e-7)
    found = found.copy()
    for tie in np.flatnonzero(np.bincount(ties) > 1):
        rows = ties == tie
        found[rows] = found[rows][np.abs(expected[rows][:, None] - found[rows]).max(2).argmin(1)]
    return found


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_c_gives_what_python_gives(compiled, kind):
    folder, cases = compiled[0], compiled[1][kind]
    command = ["./cases", str(min(cases)), str(max(cases) + 1)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    for number, case in cases.items():
        for at, expected in enumerate(in_python(case, model_of(kind, number))):
            found, where = (
                np.load(folder / f"{number}.result{at}.npy"),
                f"Case {number}, {case.results[at]}: {case.calls}",
            )
            if expected.dtype.kind == "U":
                assert found.tobytes().decode() == expected.item(), where
                continue
            assert found.shape == expected.shape, where
            if kind in FAMILIES:
                found = with_ties_in_order(found, expected)
            if expected.dtype.kind != "f" or kind.__name__ in ("casts", "resampling"):
                np.testing.assert_array_equal(found, expected, err_msg=where)
            else:  # A corner near 0 is the difference of two float32 values of up to a few hundred.
                np.testing.assert_allclose(found, expected, 1e-5, 1e-4 if kind in FAMILIES else 1e-5, err_msg=where)


def all_calls(cases):
    models = [call for each in MODELS.values() for model in each for call in model]
    return [call for each in cases.values() for case in each.values() for call in case.calls] + models


def test_every_function_in_c_has_cases(compiled):
    assert {call.function.__name__ for call in all_calls(compiled[1])} == set(functions())


def test_c_takes_every_argument_that_python_takes(compiled):
    """The wiring goes by name, so a new setting of a step would be dropped without a word."""
    dropped = {
        (function.__name__, name)
        for function in {call.function for call in all_calls(compiled[1])}
        for name in inspect.signature(function).parameters.keys() - functions()[function.__name__].parameters.keys()
    }
    # C reads these from the tensors.
    sizes = {(head, "size") for head in ("yolov8_head", "pose_head", "oriented_head")}
    assert dropped == {("stretch_placement", "pixels"), *sizes}


def test_only_the_tokeniser_has_no_c():
    def members(union):
        return [each for part in get_args(union) for each in members(part)] or [union]

    steps = [step for union in (PortStep, DecodingStep) for step in members(get_args(union)[0])]
    source = inspect.getsource(inspect.getmodule(Dice))
    assert [step.__name__ for step in steps if step.__name__ not in source] == ["Tokenize"]


def test_the_cases_reach_no_boxes_and_thousands(compiled):
    for name in ("boxes", "rotated_boxes"):
        (cases,) = [each.values() for kind, each in compiled[1].items() if kind.__name__ == name]
        counts = [len(case.values["candidates"]) for case in cases]
        assert (min(counts), max(counts) >= 2000) == (0, True)
