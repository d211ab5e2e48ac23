"""Draws docs/int8.svg, the README's chart, from the int8 table in docs/benchmarks.md."""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
CHART = DOCS / "int8.svg"
MODEL = "YOLOX-nano"
WIDTH, HEIGHT = 820, 240
BARS_LEFT, BARS_TOP, LONGEST_BAR, BAR_HEIGHT, BAR_STEP = 250, 84, 340, 32, 48


def benchmark_row() -> list[str]:
    """Return the model's cells: its name, the float mAP, ours, our cycles, the toolkit's, and its cycles."""
    section = (DOCS / "benchmarks.md").read_text(encoding="utf-8").partition("\n## int8\n")[2]
    line = next(line for line in section.splitlines() if line.startswith(f"| {MODEL} |"))
    return [cell.strip() for cell in line.strip("|").split("|")][:6]


def accuracy_in(cell: str) -> float:
    """A build's cell is `agreement, accuracy`."""
    return float(cell.rpartition(",")[2])


def chart() -> str:
    _, source, ours, our_cycles, toolkit, toolkit_cycles = benchmark_row()
    bars = [
        ("The original, in float", accuracy_in(source), "", "#8c959f"),
        ("int8 by onnxport", accuracy_in(ours), f"{our_cycles} M cycles", "#0969da"),
        ("int8 by Rockchip's toolkit", accuracy_in(toolkit), f"{toolkit_cycles} M cycles", "#d1772b"),
    ]
    best = max(accuracy for _, accuracy, _, _ in bars)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"',
        ' font-family="Helvetica, Arial, sans-serif" font-size="16" fill="#1f2328">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="8" fill="white"/>',
        f'<text x="24" y="36" font-size="20" font-weight="bold">Stock {MODEL} for the RK3588</text>',
        '<text x="24" y="60" fill="#59636e">mAP on COCO photos. Higher is better.</text>',
    ]
    for number, (label, accuracy, cycles, colour) in enumerate(bars):
        top, length = BARS_TOP + number * BAR_STEP, round(LONGEST_BAR * accuracy / best)
        baseline = top + BAR_HEIGHT // 2 + 6
        lines += [
            f'<text x="24" y="{baseline}">{label}</text>',
            f'<rect x="{BARS_LEFT}" y="{top}" width="{length}" height="{BAR_HEIGHT}" fill="{colour}"/>',
            f'<text x="{BARS_LEFT + length + 10}" y="{baseline}" font-weight="bold">{accuracy:.3f}</text>',
            f'<text x="{WIDTH - 24}" y="{baseline}" text-anchor="end" fill="#59636e">{cycles}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart(), encoding="utf-8")
