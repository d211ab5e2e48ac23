"""The typed result in the public header, and answer.c, which fills it. An application has those of both its tasks."""

import re
from pathlib import Path

from onnxport.codegen.c.library import PROGRAM, scalar, string
from onnxport.codegen.c.symbols import PUBLIC_HEADER
from onnxport.codegen.deployment import Deployment
from onnxport.codegen.printing import wrapped
from onnxport.program.application import FINDER, READER, is_joined

_APPLICATION = Path(__file__).with_name("application")
_STREAM = Path(__file__).with_name("stream.h.in")
_RESULT_MARK = "/* The task's result goes here. */"
_STAGES_MARK = "/* The stages' code goes here. */"
_TOP = "/* From the results of the steps to the typed result in the public header, and how `run` prints that. */"


def answer_files(deployment: Deployment) -> dict[str, str]:
    """Return the public header and answer.c, with the gallery's files if there is one."""
    types, code = _halves(_APPLICATION / "answer.c" if deployment.stages else deployment.printer.c)
    stages = [_of_stage(name, stage) for name, stage in deployment.stages.items()]
    declarations = [*(own for own, _ in stages), types]
    code = code.replace(_STAGES_MARK, "\n".join(own for _, own in stages).strip())
    files = {"answer.c": f"{_TOP}\n{code}"}
    if feeding := deployment.feeding:
        declarations.append(_STREAM.read_text("utf-8").strip().replace("@COUNT@", str(feeding.output_count)))
    if deployment.gallery:
        declarations.append((_APPLICATION / "gallery.h").read_text("utf-8").strip())
        files |= {name: (_APPLICATION / name).read_text("utf-8") for name in ("gallery.c", "sha256.h", "identify.c")}
    header = (PROGRAM / PUBLIC_HEADER).read_text("utf-8").replace(_RESULT_MARK, "\n\n".join(declarations))
    return files | {PUBLIC_HEADER: header}


def application_macros(deployment: Deployment) -> dict[str, object]:
    """Return what the files of an application need in bundle.h."""
    if not deployment.stages:
        return {"BUNDLE_IS_APPLICATION": 0}
    finder = deployment.stages[FINDER].task.finder
    macros = {
        "BUNDLE_IS_APPLICATION": 1,
        "ANSWERS_ARE_JOINED": int(is_joined(deployment.program)),
        "STAGE2_CLASS_COUNT": len(deployment.stages[READER].classes),
        "REGION_CORNERS": 2 if finder and finder.form == "boxes" else 4,
    }
    if (gallery := deployment.gallery) is None:
        return dict(macros)
    files = [f"{{{string(name)}, {string(digest)}}}" for name, digest in gallery.files.items()]
    return macros | {
        "EMBEDDING_SIZE": gallery.size,
        "MATCH_THRESHOLD": scalar(gallery.threshold or 0),
        "MATCH_THRESHOLD_LINE": string(f'"match_threshold": {gallery.threshold},'),
        "GALLERY_BUILD": string(gallery.build),
        "GALLERY_FILES": wrapped("{", [*files, "{NULL, NULL}"], "}").replace("\n", " \\\n"),
    }


def _halves(file: Path | None) -> tuple[str, str]:
    """Split a task's file. What comes before its first #include declares the result."""
    types, include, code = (file or PROGRAM / "answer.c").read_text("utf-8").partition("#include")
    return types.strip(), include + code


def _of_stage(name: str, stage: Deployment) -> tuple[str, str]:
    """Return the halves of a stage's file under names of their own, so that both stages fit into one."""
    names = {
        "model_result": f"model_{name}_result",
        "void read_answer": f"static void read_{name}",
        "void print_answer": f"static void print_{name}",
        "RESULT_COUNT": "1",
    }
    if name == READER:
        names |= {
            "model_class_name": "stage2_class_name",
            "print_class": "print_stage2_class",
            "BUNDLE_CLASS_COUNT": "STAGE2_CLASS_COUNT",
            "CLASS_NAMES": "(CLASS_NAMES + BUNDLE_CLASS_COUNT)",
            "RESULT_NAMES": "(RESULT_NAMES + 1)",
        }
    pattern = re.compile(rf"\b({'|'.join(names)})\b")
    types, code = (pattern.sub(lambda match: names[match[0]], half) for half in _halves(stage.printer.c))
    return f"typedef struct model_{name}_result model_{name}_result;\n{types}", code
