"""The cost of a build on its chip, in words."""

from collections.abc import Sequence

from onnxport.core.cost import Cost
from onnxport.core.findings import ChipResult
from onnxport.report.wording import size_text


def _count_text(count: int) -> str:
    scale, unit = (1e9, "G") if count >= 1e9 else (1e6, "M")
    return f"{count / scale:.2f} {unit}" if count >= 1e5 else f"{count:,}"


def cost_figures(cost: Cost) -> dict[str, str]:
    sizes = {"File size": cost.file_size, "Weight memory": cost.weight_memory, "Working memory": cost.working_memory}
    counts = {"Multiply-accumulates": cost.macs, "Cycles": cost.cycles}
    figures = {title: size_text(size) for title, size in sizes.items() if size is not None}
    figures |= {title: _count_text(count) for title, count in counts.items() if count is not None}
    if cost.clock_mhz and cost.estimated_ms is not None:
        figures[f"Estimated time at {cost.clock_mhz / 1000:g} GHz"] = (
            f"{cost.estimated_ms:.2f} ms" if cost.estimated_ms >= 0.01 else "under 0.01 ms"
        )
    if cost.cpu_operators is not None:
        figures["On the CPU"] = ", ".join(f"{count} {name}" for name, count in cost.cpu_operators.items()) or "nothing"
    return figures


def heaviest_layers(cost: Cost) -> list[str]:
    if not (cost.cycles and cost.heaviest_layers):
        return []
    return [
        f"{each.operator} {each.name!r}: {each.cycles / cost.cycles:.0%} of the cycles" for each in cost.heaviest_layers
    ]


def cost_lines(cost: Cost) -> list[str]:
    lines = [f"{title}: {value}" for title, value in cost_figures(cost).items()]
    if heaviest := heaviest_layers(cost):
        lines += ["Heaviest layers:", *(f"  {line}" for line in heaviest[:3])]
    return [*lines, cost.basis]


def cost_sentence(cost: Cost) -> str:
    figures = cost_figures(cost)
    on_cpu = figures.pop("On the CPU", None)
    parts = [f"{title[0].lower()}{title[1:]} {value}" for title, value in figures.items() if title != "File size"]
    parts += [f"heaviest layer {line}" for line in heaviest_layers(cost)[:1]]
    return "; ".join(parts + [f"{on_cpu} on the CPU"] * bool(on_cpu))


def chip_rows(chips: Sequence[ChipResult]) -> list[list[str]]:
    """A column for each chip, since they are fewer than the figures."""
    figures = [cost_figures(each.cost) if each.cost else {} for each in chips]
    titles = dict.fromkeys(title for each in figures for title in each)
    rows = [[title, *(each.get(title, "-") for each in figures)] for title in titles]
    return [["Number format", *(each.precision or "-" for each in chips)], *rows] if rows else []
