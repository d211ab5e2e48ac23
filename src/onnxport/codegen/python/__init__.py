"""The Python program. `program/` holds the files that are the same for every bundle."""

from pathlib import Path

from onnxport.codegen.deployment import Deployment
from onnxport.codegen.printing import GeneratedCode
from onnxport.codegen.python.model import ModelFile
from onnxport.codegen.python.steps import steps_file

_EXAMPLES = {"image": "picture.jpg", "points": "cloud.bin", "audio": "speech.wav", "text": '"A text."'}
_MAKEFILE = "PYTHON ?= python3\n\n.PHONY: selftest\nselftest:\n\t$(PYTHON) selftest.py\n"


def python_code(deployment: Deployment) -> GeneratedCode:
    """Return the files of the Python program for a deployment."""
    model = ModelFile(deployment)
    runtimes = deployment.distinct_runtimes
    own = {"model.py": model.text, "steps.py": steps_file(model.functions)}
    own |= {each.source.name: each.source.read_text(encoding="utf-8") for each in runtimes}
    same = sorted(Path(__file__).with_name("program").glob("*.py"))
    files = own | {path.name: path.read_text(encoding="utf-8") for path in same} | {"Makefile": _MAKEFILE}
    packages = ["numpy", "pillow", *(each.needs for each in runtimes)]
    if model.has_tokenizer:
        packages.append("'tokenizers<1'")
    if any(port.kind == "audio" for port in deployment.inputs):
        packages += ["soundfile", "soxr"]
    example = " ".join(_EXAMPLES.get(port.kind, "input.npy") for port in deployment.inputs)
    readme = [
        "`model.py` holds the constants and the order of the steps. Use its `Model` as `main.py` does.",
        "",
        f"    pip install {' '.join(filter(None, packages))}",
        "    python selftest.py  # the steps, against the results of onnxport",
        f"    python main.py BUNDLE {example}  # prints the answer; -o DIR also saves it",
    ]
    if not deployment.stages:
        readme.append(
            "    python main.py BUNDLE --check DIR  # then, on the PC: onnxport verify BUNDLE --device-outputs DIR"
        )
    if deployment.feeding:
        readme += ["", "For a live stream, give `Model.feed` each piece as it comes. `Model.reset` starts a new one."]
    return GeneratedCode("python", deployment, files, list(own)).with_readme(readme)
