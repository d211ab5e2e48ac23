"""Writes docs/options.md from the declarations of the options."""

from itertools import groupby
from pathlib import Path

from onnxport.cli.flags import declared_flags
from onnxport.keywords import all_options, source_keywords
from onnxport.options.general import ExportOptions
from onnxport.routes import all_targets, sources

PAGE = Path(__file__).parent.parent / "docs" / "options.md"
HEAD = """# Options

The options of `onnxport export`. `scripts/options_page.py` writes this page. In Python and in recipes, a flag is a
keyword with underscores. An option that does not apply to the route is an error.

Every command also takes `--json` (only the result, on standard output), `--quiet` and `--verbose`. Beside the
exit codes of the verdicts, 70 is a bug in onnxport and 130 an interruption.
"""


def applies_to(name: str) -> str:
    """The sources and the targets that take an option."""
    if name in ExportOptions.keywords():
        return "all"
    kinds = [source.name for source in sources() if name in source_keywords(source.options)]
    targets = [target.name for target in all_targets() if name in target.options.keywords()]
    return "; ".join(f"{word} {', '.join(names)}" for word, names in (("from", kinds), ("to", targets)) if names)


def page() -> str:
    lines, options = [HEAD], all_options()
    for section, flags in groupby(declared_flags(options), lambda flag: flag.section):
        lines += [f"## {section.title}", "", "| Flag | Meaning | Routes |", "|---|---|---|"]
        for flag in flags:
            typed = " ".join(filter(None, [options.flag(flag.name), flag.metavar])).replace("|", "\\|")
            lines.append(f"| `{typed}` | {flag.help} | {applies_to(flag.name)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
