"""report.html: the manifest for people, in one file that needs no network."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from onnxport.core.exhibit import Exhibit
from onnxport.core.manifest import Manifest
from onnxport.report import wording


def render_report(manifest: Manifest, exhibits: Sequence[Exhibit] = ()) -> str:
    templates = Environment(
        loader=PackageLoader("onnxport.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html").render(manifest=manifest, exhibits=exhibits, wording=wording)
