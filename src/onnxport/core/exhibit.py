"""Answers that are kept from a check so that the report can show them."""

from dataclasses import dataclass

from onnxport.core.running import Sample, Tensors


@dataclass(frozen=True)
class Exhibit:
    """One sample of the check of `file` in `runtime`, with both answers after the host steps."""

    subject: str
    file: str
    runtime: str
    sample: Sample
    expected: Tensors
    actual: Tensors
    failed: bool
