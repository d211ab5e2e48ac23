"""report.html: the manifest for people, in one file that has no script and needs no network."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from pydantic import BaseModel

from onnxport.codegen.languages import code_in_every_language
from onnxport.core.findings import Finding, grouped
from onnxport.core.manifest import Manifest
from onnxport.core.progress import log
from onnxport.core.running import SampleResult
from onnxport.core.text import agreement_text, counted
from onnxport.report import charts, wording
from onnxport.report.accuracy import accuracy_tables, accuracy_text, further_figures
from onnxport.report.cost import cost_figures, heaviest_layers
from onnxport.report.highlight import tokens
from onnxport.report.panels import panels_for
from onnxport.routes import find_target

T = TypeVar("T")
_TEMPLATES = Path(__file__).with_name("templates")
_OPERATOR_ROWS = 10


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # Each template is compiled once and rendered once.
    )
    environment.globals |= {
        "wording": wording,
        "agreement_text": agreement_text,
        "counted": counted,
        "cost_figures": cost_figures,
        "heaviest_layers": heaviest_layers,
        "error_place": charts.error_place,
        "tokens": tokens,
        "scatter": charts.scatter_chart,
    }
    return environment


def render_report(manifest: Manifest, results: Sequence[SampleResult] = ()) -> str:
    gaps: list[str] = []
    target, accuracy = find_target(manifest.target.name), manifest.accuracy
    is_illustrated = manifest.source.data is None or manifest.contents == "private"
    has_files = manifest.verdict != "failed" and manifest.target.file

    def part(name: str, make: Callable[[], T]) -> T | None:
        """An export is not lost over a picture. The page says what it lacks."""
        try:
            return make()
        except Exception as error:
            log.debug("The report lacks %s: %r", name, error)
            gaps.append(f"A bug in onnxport ({type(error).__name__}) kept {name} out of this report. Please report it.")
            return None

    divergence, budget = manifest.first_divergence, manifest.budget
    limit = next((check.limits.relative_l2 for check in manifest.checks if check.verdict == "failed"), None)
    findings = part("the findings", lambda: target.findings(manifest) if manifest.target.file else []) or []
    said_as_findings = set(grouped(findings))
    page = partial(
        _environment().get_template("report.html").render,
        manifest=manifest,
        style=(_TEMPLATES / "report.css").read_text(encoding="utf-8"),
        warnings=[warning for warning in manifest.warnings if warning not in said_as_findings],
        findings=_by_kind(findings),
        caveats=target.caveats,
        steps_around=part("the steps", lambda: wording.steps_around(manifest)) or [],
        code=part("the code", lambda: code_in_every_language(manifest, target) if has_files else None) or ([], []),
        panels=part("the pictures", lambda: panels_for(manifest, results) if is_illustrated else []),
        is_illustrated=is_illustrated,
        accuracy=accuracy
        and (accuracy_text(accuracy), further_figures(accuracy.metrics), accuracy_tables(accuracy.metrics)),
        layers_chart=part("the plot of layers", lambda: divergence and charts.layers_chart(divergence, limit)),
        trials_chart=part("the plot of trials", lambda: budget and charts.trials_chart(budget)),
        operators=_operators(manifest),
        records=_records(manifest),
        gaps=gaps,
    )
    text = part("the details", page) or _environment().get_template("bare.html").render(manifest=manifest, gaps=gaps)
    return wording.printable(text)


def _by_kind(findings: list[Finding]) -> list[tuple[Finding, list[str]]]:
    """One finding of each kind, with all the nodes that it concerns."""
    kinds: dict[tuple[str | None, str, str], tuple[Finding, list[str]]] = {}
    for each in findings:
        kinds.setdefault((each.operator, each.problem, each.remedy), (each, []))[1].extend(filter(None, [each.node]))
    return list(kinds.values())


def _operators(manifest: Manifest) -> dict[str, Any]:
    """Rows of a name and its counts before and after. In a long list, the rare ones that did not change go apart."""
    before, after = Counter(manifest.operators.before), Counter(manifest.operators.after)
    larger = before | after
    same = {name: count for name, count in larger.most_common()[_OPERATOR_ROWS:] if before[name] == after[name]}
    rows = [(name, before[name], after[name]) for name, _ in larger.most_common() if name not in same]
    return {"rows": rows, "same": same, "most": max(larger.values(), default=1), "all": (before.total(), after.total())}


def _lists_records(value: Any) -> bool:
    """Such as files with their hashes, or findings. The report shows those elsewhere."""
    entries = list(value.values()) if isinstance(value, dict) else value
    return isinstance(entries, list) and all(isinstance(entry, dict | BaseModel) for entry in entries)


def _records(manifest: Manifest) -> dict[str, dict[str, str]]:
    """What it takes to repeat the export."""

    def texts(values: dict[str, Any]) -> dict[str, str]:
        return {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            for key, value in values.items()
            if value is not None and not isinstance(value, BaseModel) and not _lists_records(value)
        }

    options = {"--" + name.replace("_", "-"): value for name, value in manifest.options.items()}
    sides = {"Source": dict(manifest.source), "Target": dict(manifest.target), "Options": options}
    return {title: texts(values) for title, values in (sides | {"Versions": manifest.versions}).items() if values}
