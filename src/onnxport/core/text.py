"""Numbers and lists in sentences."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def measure_text(measure: str | None) -> str:
    """The manifest has the formula as the name of one measure, which reads badly in a sentence."""
    return (measure or "agreement").replace("1 - relative L2", "numerical agreement")


def agreement_text(agreement: float | None) -> str:
    """Never rounded up to 1, which would say that nothing differs."""
    if agreement is None:
        return "-"
    return "> 0.999999" if 0.999999 < agreement < 1 else f"{agreement:.6g}"
