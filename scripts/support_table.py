"""Writes docs/kneron-support.md: which MMSegmentation architectures stay on each Kneron chip's NPU.

    python scripts/support_table.py

Each architecture is built from the config that ships with MMSegmentation, with random weights.
"""

from collections import Counter
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxport

PAGE = Path(__file__).parent.parent / "docs" / "kneron-support.md"
CHIPS = ("kl520", "kl530", "kl630", "kl720", "kl730")
SHAPE, SMALL_SHAPE = "512x1024", "256x512"
HEAVY = ("UNet", "UPerNet")
ARCHITECTURES = {
    "STDC": "stdc/stdc1_4xb12-80k_cityscapes-512x1024.py",
    "FCN": "fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py",
    "PSPNet": "pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024.py",
    "DeepLabV3+": "deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py",
    "BiSeNetV1": "bisenetv1/bisenetv1_r18-d32-in1k-pre_4xb4-160k_cityscapes-1024x1024.py",
    "BiSeNetV2": "bisenetv2/bisenetv2_fcn_4xb4-160k_cityscapes-1024x1024.py",
    "Fast-SCNN": "fastscnn/fast_scnn_8xb4-160k_cityscapes-512x1024.py",
    "UNet": "unet/unet-s5-d16_fcn_4xb4-160k_cityscapes-512x1024.py",
    "OCRNet": "ocrnet/ocrnet_hr18s_4xb2-40k_cityscapes-512x1024.py",
    "SegFormer": "segformer/segformer_mit-b0_8xb1-160k_cityscapes-1024x1024.py",
    "LR-ASPP": "mobilenet_v3/mobilenet-v3-d8-s_lraspp_4xb4-320k_cityscapes-512x1024.py",
    "PIDNet": "pidnet/pidnet-s_2xb6-120k_1024x1024-cityscapes.py",
    "DDRNet": "ddrnet/ddrnet_23-slim_in1k-pre_2xb6-120k_cityscapes-1024x1024.py",
    "UPerNet": "upernet/upernet_r18_4xb2-40k_cityscapes-512x1024.py",
}


def config_of(architecture: str) -> Path:
    return Path(find_spec("mmseg").origin).parent / ".mim" / "configs" / ARCHITECTURES[architecture]


def export(architecture: str, out: Path, **options):
    return onnxport.export(config_of(architecture), out=out, random_weights=True, **options)


def row(architecture: str, folder: Path) -> str:
    """PyTorch exports once, and each chip's model is made from that file."""
    shape = SMALL_SHAPE if architecture in HEAVY else SHAPE
    plain = export(architecture, folder / "onnx", to="onnx", shape=shape, verify=False)
    cells = [architecture]
    for chip in CHIPS:
        bundle = onnxport.export(plain.path / "model.onnx", to="kneron", chip=chip, out=folder / chip, verify=False)
        if bundle.verdict == "failed":
            raise SystemExit(f"{architecture} for the {chip}: {bundle.reason}")
        findings = onnxport.check(bundle.path, to="kneron", chip=chip).findings
        counts = Counter({each.node: each.operator for each in findings if each.node}.values())
        notes = [f"{count} {operator}" for operator, count in sorted(counts.items())]
        cells.append(", ".join(notes + ["size"] * any(each.node is None for each in findings)) or "none")
    return "| " + " | ".join(cells) + " |"


def page(rows: list[str]) -> str:
    library = version("onedl-mmsegmentation")
    return f"""# MMSegmentation architectures on Kneron chips

Each cell counts the nodes that `onnxport check` expects **off** the chip's NPU, going by Kneron's documentation. "size"
means that the model may not fit the chip's memory. [Kneron's compiler did not run](limits.md#hardware).

The models have a small backbone, random weights and an input of {SHAPE} ({" and ".join(HEAVY)}: {SMALL_SHAPE}).
Limits on pooling depend on that size.

| Architecture | {" | ".join(chip.upper() for chip in CHIPS)} |
{"|---" * (1 + len(CHIPS))}|
{chr(10).join(rows)}

`python scripts/support_table.py` writes this page, here with onedl-mmsegmentation {library}.
`make sweep` compares each architecture's `onnx` and `kneron` exports with PyTorch.
"""


if __name__ == "__main__":
    rows = []
    for name in ARCHITECTURES:
        with TemporaryDirectory() as scratch:
            rows.append(row(name, Path(scratch)))
        print(rows[-1], flush=True)
    PAGE.write_text(page(rows), encoding="utf-8")
