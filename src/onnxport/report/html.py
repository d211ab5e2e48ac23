"""report.html: the manifest for people, in one file that needs no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from onnxport.core.manifest import Manifest
from onnxport.report import wording


def render_report(manifest: Manifest) -> str:
    templates = Environment(
        loader=PackageLoader("onnxport.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html").render(manifest=manifest, wording=wording)
