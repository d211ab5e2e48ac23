"""The C program. `program/` holds its sources, the task gives answer.c, and bundle.c and bundle.h are generated."""

from pathlib import Path

from onnxport.codegen.c.bundle import BundleFiles
from onnxport.codegen.c.library import PROGRAM, with_includes
from onnxport.codegen.deployment import Deployment
from onnxport.codegen.printing import GeneratedCode

_EXAMPLES = {"image": "picture.ppm", "points": "cloud.bin", "audio": "speech.wav"}


def c_code(deployment: Deployment) -> GeneratedCode:
    """Return the files of the C program for a deployment."""
    bundle = BundleFiles(deployment)
    runtimes = deployment.distinct_runtimes
    own = {"bundle.c": bundle.source} | {each.source.name: each.source.read_text("utf-8") for each in runtimes}
    same = {path.name: path.read_text("utf-8") for path in sorted(PROGRAM.glob("*.[ch]"))}
    if deployment.printer.c:
        same["answer.c"] = deployment.printer.c.read_text("utf-8")
    blocks = [
        f"# {each.title}\n{each.needs.strip()}\nRUNTIME_FILES += {each.source.name.replace('.cpp', '.o')}"
        for each in runtimes
    ]
    makefile = Path(__file__).with_name("Makefile.in").read_text("utf-8").replace("@RUNTIMES@", "\n\n".join(blocks))
    files = with_includes(own | same) | {"bundle.h": bundle.header, "Makefile": makefile}
    example = " ".join(_EXAMPLES.get(port.kind, "input.npy") for port in deployment.inputs)
    readme = [
        "`bundle.c` holds the constants and the order of the steps. `model.h` shows how to call it from your program.",
        "",
        "    make selftest  # the steps, against the results of onnxport; it needs only a C compiler",
        "    make  # the Makefile says where it looks for the runtime, and takes CC for a cross-compiler",
        f"    ./run BUNDLE {example}  # prints the answer; -o DIR also saves it",
        "    ./run BUNDLE --check DIR  # then, on the PC: onnxport verify BUNDLE --device-outputs DIR",
    ]
    return GeneratedCode("c", deployment, files, list(own)).with_readme(readme)
