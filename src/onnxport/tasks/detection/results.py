"""What `run` prints and writes of a detector's boxes, in a picture or in a cloud."""

import json
from typing import Any

from PIL import Image

from onnxport.tasks.base import Result, ResultFile, Summary

_MOST_LINES = 20


def box_summary(boxes: list[dict[str, Any]], lines: list[str]) -> Summary:
    """`lines` are a heading, and then one for each box."""
    more = [f"  ... and {len(boxes) - _MOST_LINES} more"] * (len(boxes) > _MOST_LINES)
    return Summary({"boxes": boxes}, "\n".join(lines[: 1 + _MOST_LINES] + more))


def box_files(result: Result, summary: Summary) -> list[ResultFile]:
    assert result.picture is not None
    text = json.dumps({"input": result.name, **summary.figures}, indent=1) + "\n"
    return [
        ResultFile("boxes", ".json", lambda path: path.write_text(text, encoding="utf-8")),
        ResultFile("overlay", ".png", Image.fromarray(result.picture).save),
    ]
