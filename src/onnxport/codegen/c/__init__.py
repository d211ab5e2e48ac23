"""The C program. `program/` holds its sources, the task gives answer.c, and bundle.c and bundle.h are generated."""

from collections.abc import Collection
from pathlib import Path

from onnxport.codegen.c.answers import answer_files
from onnxport.codegen.c.bundle import BundleFiles
from onnxport.codegen.c.library import PROGRAM, with_includes
from onnxport.codegen.c.one_pass import takes_frames
from onnxport.codegen.c.symbols import DEFAULT_PREFIX, with_prefix
from onnxport.codegen.deployment import Deployment
from onnxport.codegen.printing import GeneratedCode

_EXAMPLES = {"image": "picture.ppm", "points": "cloud.bin", "audio": "speech.wav"}
_IDENTIFY = {
    "Makefile": """
.PHONY: identify
all: identify
identify: $(RUNTIME_FILES)
\t$(CC) $(FLAGS) $(RUNTIME_FLAGS) identify.c context.c $(ANSWERS) $(STEPS) $(RUNTIME_FILES) \\
\t\t-o $@ $(LDFLAGS) $(RUNTIME_LIBS) -lm
""",
    "CMakeLists.txt": """
add_executable(${LIBRARY}_identify EXCLUDE_FROM_ALL identify.c)
target_include_directories(${LIBRARY}_identify BEFORE PRIVATE .)
target_link_libraries(${LIBRARY}_identify PRIVATE ${LIBRARY})
""",
}


def c_code(deployment: Deployment, prefix: str = DEFAULT_PREFIX) -> GeneratedCode:
    """Return the files of the C program for a deployment. `prefix` starts the names of its library."""
    bundle = BundleFiles(deployment)
    own = {"bundle.c": bundle.source}
    own |= {each.source.name: each.source.read_text("utf-8") for each in deployment.distinct_runtimes}
    same = {path.name: path.read_text("utf-8") for path in sorted(PROGRAM.glob("*.[ch]"))}
    selftest = same.pop("selftest.c")  # It includes the steps for frames only where bundle.c does.
    files = with_includes(own | same | answer_files(deployment)) | {"bundle.h": bundle.header, "selftest.c": selftest}
    files = with_prefix(files, prefix) | _build_files(deployment, files, prefix)
    example = " ".join(_EXAMPLES.get(port.kind, "input.npy") for port in deployment.inputs)
    call = f"{prefix}_process" if takes_frames(deployment) else f"{prefix}_process_tensors"
    readme = [
        f"`bundle.c` holds the constants and the order of the steps. Your program calls `{call}`, from "
        f"`include/{prefix}.h`. Link it with CMake's `add_subdirectory`, or with the result of `make library`.",
        "",
        "    make selftest  # the steps, against the results of onnxport; it needs only a C compiler",
        "    make  # the Makefile says where it looks for the runtime, and takes CC for a cross-compiler",
        f"    ./run BUNDLE {example}  # prints the answer; -o DIR also saves it",
    ]
    if not deployment.stages:
        readme.append("    ./run BUNDLE --check DIR  # then, on the PC: onnxport verify BUNDLE --device-outputs DIR")
    if deployment.gallery:
        readme.append(f"    ./identify BUNDLE GALLERY --enrol NAME {example}  # adds it to the file GALLERY")
        readme.append(f"    ./identify BUNDLE GALLERY {example}  # names each region")
    if deployment.feeding:
        readme += [
            "",
            f"For a live stream, give `{prefix}_feed` each piece as it comes. `{prefix}_reset` starts a new one.",
        ]
    return GeneratedCode("c", deployment, files, list(own)).with_readme(readme)


def _build_files(deployment: Deployment, sources: Collection[str], prefix: str) -> dict[str, str]:
    steps = sorted(name for name in sources if name.startswith("steps/") and name.endswith(".c"))
    fields = {
        "PREFIX": prefix,
        "STEPS": " ".join(["bundle.c", "model.c", "tensor.c", "workspace.c", "files.c", *steps]),
        "ANSWERS": "answer.c gallery.c" if deployment.gallery else "answer.c",
        # The model.h beside the sources has `model_open` too.
        "INCLUDE": "." if prefix == DEFAULT_PREFIX else "include",
    }
    blocks: dict[str, list[str]] = {"Makefile": [], "CMakeLists.txt": []}
    for runtime in deployment.distinct_runtimes:
        title, source = f"# {runtime.title}", runtime.source.name
        blocks["Makefile"].append(f"{title}\n{runtime.needs.strip()}\nRUNTIME_FILES += {source.replace('.cpp', '.o')}")
        blocks["CMakeLists.txt"].append(
            f"{title}\n{runtime.cmake.strip()}\ntarget_sources(${{LIBRARY}} PRIVATE {source})"
        )
    files = {}
    for name, runtimes in blocks.items():
        text = Path(__file__).with_name(f"{name}.in").read_text("utf-8")
        for field, value in (fields | {"RUNTIMES": "\n\n".join(runtimes)}).items():
            text = text.replace(f"@{field}@", value)
        files[name] = text + _IDENTIFY[name] if deployment.gallery else text
    return files
