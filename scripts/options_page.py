"""Writes docs/options.md from the declarations of the options."""

from pathlib import Path

from onnxport.cli.flags import declared_flags
from onnxport.keywords import all_options, source_keywords
from onnxport.options.general import ExportOptions
from onnxport.routes import all_targets, sources

PAGE = Path(__file__).parent.parent / "docs" / "options.md"
HEAD = """# Options

These are the options of `onnxport export`. An option that does not apply to the source and the target is an error.
For the other commands, run `onnxport COMMAND --help`. `scripts/options_page.py` writes this page.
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
    flags = declared_flags(options)
    for section in dict.fromkeys(flag.section for flag in flags):
        lines += [f"## {section.title}", "", "| Flag | Meaning | Routes |", "|---|---|---|"]
        for flag in (each for each in flags if each.section == section):
            typed = " ".join(filter(None, [options.flag(flag.name), flag.metavar])).replace("|", "\\|")
            lines.append(f"| `{typed}` | {flag.help} | {applies_to(flag.name)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
