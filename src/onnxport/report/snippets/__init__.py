"""Code that runs a bundle in the target's own runtime, written from the manifest and free of onnxport."""

from dataclasses import dataclass

from onnxport.core.manifest import Manifest
from onnxport.report.snippets import runtimes

_LITE_CHIPS = ("rk3562", "rk3566", "rk3568", "rk3576", "rk3588", "rv1126b")


@dataclass(frozen=True)
class Snippet:
    title: str
    code: str
    note: str = ""


def snippets_for(manifest: Manifest) -> list[Snippet]:
    """The first is the one to start from. A failed export has no file to run."""
    file, target = manifest.target.file, manifest.target.name
    if manifest.verdict == "failed" or not file:
        return []
    if target == "sherpa-onnx":
        return [Snippet("In sherpa-onnx", runtimes.in_sherpa(manifest))]
    if target == "libspconv":
        return [
            Snippet("From points to voxels", runtimes.inputs_only(manifest)),
            Snippet(
                "In libspconv (C++)",
                runtimes.in_libspconv(manifest),
                "This needs an NVIDIA GPU, and has not run. Its calls follow NVIDIA's sample programs.",
            ),
        ]
    if target == "rknn":
        note = "This needs a board, and has not run on one."
        if getattr(manifest.target, "chip", None) not in _LITE_CHIPS:
            note += " For this chip, take the same steps around Rockchip's C API."
        return [
            Snippet("On the board, in rknn-toolkit-lite2", runtimes.in_rknn_lite(manifest), note),
            *(
                Snippet(f"On a PC: {name} in onnxruntime", runtimes.in_onnxruntime(manifest, name))
                for name in manifest.companions
            ),
        ]
    return [Snippet("In onnxruntime", runtimes.in_onnxruntime(manifest, file))]
