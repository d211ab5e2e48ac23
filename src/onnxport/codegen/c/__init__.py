"""The C program. `program/` holds its sources, and only bundle.c and bundle.h are generated."""

from pathlib import Path

from onnxport.codegen.c.bundle import BundleFiles
from onnxport.codegen.c.library import PROGRAM, with_includes
from onnxport.codegen.flow import Flow
from onnxport.codegen.program import Program

_EXAMPLES = {"image": "picture.ppm", "points": "cloud.bin", "audio": "speech.wav"}


def c_program(flow: Flow) -> Program:
    bundle = BundleFiles(flow)
    own = {"bundle.c": bundle.source} | {each.source.name: each.source.read_text("utf-8") for each in flow.runtimes}
    same = {path.name: path.read_text("utf-8") for path in sorted(PROGRAM.glob("*.[ch]"))}
    blocks = [
        f"# {each.title}\n{each.needs.strip()}\nRUNTIME_FILES += {each.source.name.replace('.cpp', '.o')}"
        for each in flow.runtimes
    ]
    makefile = Path(__file__).with_name("Makefile.in").read_text("utf-8").replace("@RUNTIMES@", "\n\n".join(blocks))
    files = with_includes(own | same) | {"bundle.h": bundle.header, "Makefile": makefile}
    example = " ".join(_EXAMPLES.get(port.kind, "input.npy") for port in flow.inputs)
    readme = [
        "`bundle.c` holds the constants and the order of the steps. `model.h` shows how to call it from your program.",
        "",
        "    make selftest  # the steps, against the results of onnxport; it needs only a C compiler",
        "    make  # the Makefile says where it looks for the runtime, and takes CC for a cross-compiler",
        f"    ./run BUNDLE {example}  # prints the answer; -o DIR also saves it",
        "    ./run BUNDLE --check DIR  # then, on the PC: onnxport verify BUNDLE --device-outputs DIR",
    ]
    return Program("c", flow, files, list(own)).with_readme(readme)
