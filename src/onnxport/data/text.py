"""Texts as samples: each line of a file is one."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.job import Job, Missing
from onnxport.core.messages import install_extra
from onnxport.core.running import Sample
from onnxport.data.generated import MIN_SAMPLES
from onnxport.data.listing import files_in_folder
from onnxport.data.reader import Entry, Reader
from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text, require_content
from onnxport.processing import Tensors
from onnxport.processing.text import Tokenize
from onnxport.program.ports import Input

_FORM = "Give a .txt file with one text on each line."
_TABLES = (".csv", ".tsv", ".json", ".jsonl")
_GENERATED = {
    "one word": ["Yes"],
    "a sentence": ["The night train to the coast was two hours late again."],
    "a question": ["How do I keep a small camera from overheating in summer?"],
    "praise": ["A wonderful, warm and very funny film: I loved every minute!"],
    "numbers and signs": ["  Order #4,071 (3 x 12.5 kg) costs $1,299.00 -- see NOTE_7/b.  "],
    "other scripts": ["Ça coûte cher, Straße, naïve; привет, 你好, مرحبا 🙂"],
}


def missing_text_library() -> list[Missing]:
    """Return tokenizers, unless a release that works is installed. 1.0 has another interface."""
    if find_spec("tokenizers") and version("tokenizers").startswith("0."):
        return []
    return [Missing("tokenizers 0.x", install_extra("text"))]


class TextReader(Reader):
    suffixes = (".txt",)

    def __init__(self, ports: Sequence[Input], job: Job) -> None:
        super().__init__(ports, job)
        if missing := missing_text_library():
            raise OnnxportError(
                f"A model that takes text needs {missing[0].what}, which is not installed.",
                f"Add the `text` extra with: {missing[0].command}",
            )
        step = tokenize_step(ports)
        assert step is not None
        self._step = step
        self._key = ports[0].key

    def files(self, paths: Sequence[Path]) -> list[tuple[Path, ...]]:
        """List the .txt files. Each holds the texts themselves, and is no list of files."""
        files: list[Path] = []
        for path in paths:
            if not _exists(path):
                hint = f'{_FORM} In Python, texts go in a list: run(["a text"]).'
                raise OnnxportError(f"There is no file {str(path)[:200]!r}.", hint)
            found = files_in_folder(path, self.suffixes, self.job) if path.is_dir() else [path]
            if not found:
                raise OnnxportError(f"{path} holds no samples.", _FORM)
            files += found
        return [(file,) for file in files]

    def read(self, entry: Entry) -> Iterator[Sample]:
        (path,) = entry.files
        if path.suffix.lower() in _TABLES:
            raise OnnxportError(f"{path} is a table, and its lines would be taken for texts.", _FORM)
        if path.stat().st_size:
            require_content(path, "a file of texts")
        try:
            content = read_text(path)
        except OnnxportError as error:
            raise OnnxportError(error.message, f"{_FORM} {error.hint}") from None
        texts = [text for line in content.split("\n") if (text := line.strip())]
        if "\0" in content:
            raise OnnxportError(f"{path} holds a zero byte, so it is not plain text.", _FORM)
        if not texts:
            raise OnnxportError(f"{path} holds no text.", _FORM)
        for index, text in enumerate(texts):
            name = f"{entry.name}[{index}]" if len(texts) > 1 else entry.name
            yield Sample(name, self._values([text], path), file=path)

    def from_arrays(self, given: Any) -> Tensors:
        texts = list(given) if isinstance(given, list | tuple | np.ndarray) and np.ndim(given) == 1 else []
        if not texts or not all(isinstance(text, str) for text in texts):
            raise OnnxportError("The model takes text.", 'Give a path, or a list of strings: run(["a text"]).')
        return self._values(texts, "the list")

    def samples(self) -> list[Sample]:
        given = self.given()
        return [*given, *(self.generated() if len(given) < MIN_SAMPLES else self.edge_cases())]

    def generated(self) -> list[Sample]:
        """Return a few made-up texts, and the edge cases."""
        return self._samples(_GENERATED) + self.edge_cases()

    def edge_cases(self) -> list[Sample]:
        """Return a text that is too long and, if the batch is dynamic, a batch with padding.

        A trace can freeze the length, or lose the mask. Neither shows on single texts of a usual length.
        """
        usual = [texts[0] for texts in _GENERATED.values()]
        cases = {"more than the model takes": [" ".join(usual[:4] * (self._step.max_tokens // 20 + 1))]}
        shape = self.ports[0].shape
        if not shape or not isinstance(shape[0], int):
            cases["a batch with padding"] = usual[:3]
        return self._samples(cases)

    def _samples(self, cases: dict[str, list[str]]) -> list[Sample]:
        return [
            Sample(f"generated: {name}", {self._key: np.array(each)}, generated=True) for name, each in cases.items()
        ]

    def _values(self, texts: list[str], origin: Path | str) -> Tensors:
        step = self._step
        try:
            rows = step.tokenizer.encode_batch([step.prefix + text for text in texts])
        except Exception as error:  # The tokenizers library raises no narrower kind.
            raise OnnxportError(
                f"{step.tokenizer.path} cannot tokenise {origin}: {error}.", "If it is damaged, export the model again."
            ) from None
        if any(row.overflowing for row in rows):
            self.job.warn(f"A text in {origin} has more than {step.max_tokens} tokens, and the model reads only those.")
        return {self._key: np.array(texts)}


def tokenize_step(ports: Sequence[Input]) -> Tokenize | None:
    """Return the step of these inputs that tokenises, if they have one."""
    return next((step for port in ports for step in port.preprocess if isinstance(step, Tokenize)), None)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # A whole sentence is too long for a file's name.
        return False
