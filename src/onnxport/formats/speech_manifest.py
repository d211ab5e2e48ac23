"""NeMo's list of recordings: a JSON object a line, with `audio_filepath` and `text`."""

import json
from dataclasses import dataclass
from pathlib import Path

from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text

JSON_LINES_SUFFIXES = (".jsonl", ".json", ".manifest")
_FORM = 'Each line is one JSON object, such as {"audio_filepath": "a.wav", "text": "one two"}.'


@dataclass(frozen=True)
class Clip:
    line: int
    file: str
    text: str | None


def read_speech_manifest(path: Path) -> list[Clip]:
    """Read the recordings that a NeMo manifest lists, with their transcripts."""
    clips = []
    # Not splitlines, which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        line = line.strip().strip("[],")  # Some are saved as one JSON list.
        if not line or line.startswith(("#", "//")):
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            raise OnnxportError(f"{path}, line {number}: this is not a JSON object.", _FORM) from None
        if not isinstance(entry, dict) or not isinstance(entry.get("audio_filepath"), str):
            raise OnnxportError(f"{path}, line {number}: there is no audio_filepath.", _FORM)
        if entry.get("offset"):
            raise OnnxportError(
                f"{path}, line {number}: it has an offset, and onnxport runs whole recordings.",
                "Save each segment as a file of its own.",
            )
        text = entry.get("text")
        clips.append(Clip(number, entry["audio_filepath"], text if isinstance(text, str) else None))
    return clips
