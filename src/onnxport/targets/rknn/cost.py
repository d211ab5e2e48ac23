"""What a build costs on the NPU, from the compiler's log."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.records import Cost, LayerCost
from onnxport.passes.macs import count_macs
from onnxport.passes.precision.formats import weight_bytes
from onnxport.targets.rknn.build_log import Figures, figures

CLOCK_MHZ = 1000
_HEAVIEST = 5
_MUCH_LARGER, _NOTICEABLE_BYTES = 2, 2_000_000


@dataclass(frozen=True)
class Compiled:
    """One .rknn, with the graph that it was built from and the log of that build."""

    path: Path
    graph: ir.Model
    log: str


def cost_of(files: Sequence[Compiled], job: Job) -> Cost | None:
    parts = [found for file in files if (found := figures(file.log))]
    if len(parts) < len(files):
        job.warn("The toolkit's log is in a form that onnxport does not know, so the cost on the NPU is left out.")
        return None
    for file, part in zip(files, parts, strict=True):
        _warn_of_growth(file, part, job)
    rows = sorted((row for part in parts for row in part.layers), key=lambda row: -row.cycles)
    cycles, uncounted = sum(row.cycles for row in rows), sum(not row.cycles for row in rows)
    return Cost(
        basis=(
            f"From the log of Rockchip's compiler, for one NPU core. It gives no cycles for {uncounted} of "
            f"{len(rows)} layers, so a board will be slower than the estimate. onnxport counted the "
            "multiply-accumulates in the ONNX graph."
        ),
        file_size=sum(file.path.stat().st_size for file in files),
        weight_memory=sum(part.weight_memory for part in parts),
        working_memory=sum(part.working_memory for part in parts),
        macs=sum(count_macs(file.graph) for file in files),
        cycles=cycles,
        clock_mhz=CLOCK_MHZ,
        estimated_ms=cycles / CLOCK_MHZ / 1000,
        heaviest_layers=[
            LayerCost(name=row.layer.name, operator=row.layer.operator, cycles=row.cycles)
            for row in rows[:_HEAVIEST]
            if row.cycles
        ],
        cpu_operators=dict(Counter(row.layer.operator for row in rows if row.layer.device != "NPU").most_common()),
    )


def _warn_of_growth(file: Compiled, found: Figures, job: Job) -> None:
    """The compiler does some Concat, Slice and Transpose layers with a matrix of its own, which can be huge."""
    size, source = file.path.stat().st_size, weight_bytes(file.graph).total()
    if size < max(_MUCH_LARGER * source, source + _NOTICEABLE_BYTES):
        return
    largest, *others = sorted(found.layers, key=lambda row: -row.constant_bytes)
    named = [largest, *(row for row in others[:2] if 2 * row.constant_bytes > largest.constant_bytes)]
    layers = ", ".join(f"{row.layer.operator} {row.layer.name!r} ({row.constant_bytes / 1e6:.1f} MB)" for row in named)
    job.warn(
        f"{file.path.name} takes {size / 1e6:.1f} MB, and the model's weights only {source / 1e6:.1f} MB. "
        f"The compiler stores the most for {layers}. If that is in a detector's head, --task detection cuts it off. "
        "Otherwise end the graph before it with --outputs."
    )
