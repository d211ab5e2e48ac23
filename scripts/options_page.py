"""Writes docs/options.md from the declarations of the options."""

from pathlib import Path

from onnxport.cli import onnxport
from onnxport.core.options import Options
from onnxport.routes import find_target, sources
from onnxport.targets import TARGETS

PAGE = Path(__file__).parent.parent / "docs" / "options.md"
HEAD = """# Options

The options of `onnxport export`. `scripts/options_page.py` writes this page. In Python and in recipes, a flag is a
keyword with underscores. An option that does not apply to the route is an error.

Every command also takes `--json` (only the result, on standard output), `--quiet` and `--verbose`. Beside the
exit codes of the verdicts, 70 is a bug in onnxport and 130 an interruption.
"""


def applies_to(name: str) -> str:
    """The targets that honour an option, or else the sources."""
    targets = [target for target in TARGETS if name in find_target(target).options]
    kinds = [source.name for source in sources() if name in source.options]
    if name == "samples" or not (targets or kinds):
        return "all"
    return "; ".join(f"{word} {', '.join(names)}" for word, names in (("from", kinds), ("to", targets)) if names)


def page() -> str:
    lines = [HEAD]
    parameters = onnxport.commands["export"].params
    for group in Options.__bases__:
        lines += [f"## {group.__doc__}", "", "| Flag | Meaning | Routes |", "|---|---|---|"]
        for option in (each for each in parameters if each.name in group.model_fields):
            flag = " ".join(filter(None, [Options.flag(option.name), option.metavar])).replace("|", "\\|")
            lines.append(f"| `{flag}` | {option.help} | {applies_to(option.name)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
