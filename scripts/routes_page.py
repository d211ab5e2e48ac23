"""Writes docs/routes.md from the sources, tasks and targets themselves."""

from pathlib import Path

from onnxport.core.messages import measure_text
from onnxport.routes import all_targets, sources, targets_for
from onnxport.tasks import all_tasks

PAGE = Path(__file__).parent.parent / "docs" / "routes.md"
HEAD = """# Routes

An export has one [source](sources.md), one [task](tasks.md) and one [target](targets.md). This table says which
targets each source can go to, and what [verification](verification.md) compares. `scripts/routes_page.py` writes it.

| Kind | Name | Scope | Checked against |
|---|---|---|---|
"""


def rows() -> list[list[str]]:
    found = []
    for source in sorted(sources(), key=lambda source: source.name):
        goes_to = ", ".join(target.name for target in targets_for(source))
        found.append(["Source", source.name, f"Goes to {goes_to}", source.checked_against])
    for task in all_tasks():
        labels = f"With labels, gives the {task.metric.title}" if task.metric else "Takes no labels"
        found.append(["Task", f"`--task {task.name}`", labels, f"The source, by {measure_text(task.measure.title)}"])
    for target in all_targets():
        against = f"The source, with the files in {target.checked_in}"
        found.append(["Target", f"`--to {target.name}`", ", ".join(target.precisions), against])
    return found


def page() -> str:
    return HEAD + "".join(f"| {' | '.join(row)} |\n" for row in rows())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
