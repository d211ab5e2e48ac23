"""Speech recognition: the words in a recording."""

from onnxport.core.manifest import Transcript
from onnxport.core.panels import Panel, Span, Texts
from onnxport.core.running import Run, Tensors
from onnxport.processing import Array
from onnxport.program.ports import Interface, Output
from onnxport.tasks.base import Agreement, Comparison, Result, ResultFile, Summary, Task
from onnxport.tasks.speech.accuracy import WordErrorRate
from onnxport.tasks.speech.words import split_words

_MOST_TRANSCRIPTS, _MOST_WORDS = 12, 400


class SpeechRecognition(Task):
    name, measure, measure_name = "speech", "transcript", "word agreement"
    takes = "a recogniser, from a recording to its words"
    counts = True
    metric = WordErrorRate
    answer_form = "text"

    def recognises(self, interface: Interface) -> bool:
        return self.answer(interface) is not None

    def fits(self, port: Output, interface: Interface) -> bool:
        return self.owns(port)

    def agreement(self, expected: Array, actual: Array, limit: float) -> Agreement:
        """1 less the word error rate, with the source's words as the truth."""
        from rapidfuzz.distance import Levenshtein

        said, heard = split_words(str(expected.item())), split_words(str(actual.item()))
        errors, words = Levenshtein.distance(said, heard), max(len(said), 1)
        return Agreement(1 - errors / words, errors > 0, weight=words if said or heard else 1e-9)

    def panel(self, comparison: Comparison) -> Panel | None:
        transcripts = comparison.figures.transcripts
        differing_first = sorted(transcripts, key=lambda each: each.reference in (None, each.candidate))
        rows = [(each.sample, _marked_words(each)) for each in differing_first[:_MOST_TRANSCRIPTS]]
        more = len(transcripts) - len(rows)
        return Panel("Transcripts", Texts(rows), f"{more} more are in onnxport.json." * bool(more)) if rows else None

    def predict(self, name: str, run: Run, values: Tensors, interface: Interface) -> Result:
        return Result(name, text=str(run(values)[interface.outputs[0].key].item()))

    def summarize(self, result: Result, interface: Interface) -> Summary:
        return Summary({"text": result.text}, f'"{result.text}"')

    def files(self, result: Result, interface: Interface) -> list[ResultFile]:
        return [ResultFile("transcript", ".txt", lambda path: path.write_text(f"{result.text}\n", encoding="utf-8"))]


def _marked_words(transcript: Transcript) -> list[tuple[str, list[Span]]]:
    """Both texts in runs of words, marked where the other text differs. Long runs lose their middle."""
    from rapidfuzz.distance import Levenshtein

    def run(words: list[str], change: str) -> Span:
        half = _MOST_WORDS // 2
        shown = words if len(words) <= _MOST_WORDS else [*words[:half], "[…]", *words[-half:]]
        return Span(" ".join(shown), "plain" if change == "equal" else "marked")

    ours = transcript.candidate.split()
    theirs = ours if transcript.reference is None else transcript.reference.split()
    changes = Levenshtein.opcodes(theirs, ours).as_list()
    source = [run(theirs[start:end], change) for change, start, end, _, _ in changes if end > start]
    export = [run(ours[start:end], change) for change, _, _, start, end in changes if end > start]
    return [("Source", source), ("Export", export)][transcript.reference is None :]


TASK = SpeechRecognition()
