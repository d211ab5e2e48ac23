"""What the headings of a table of labels mean. The patterns match the result of `heading_key`."""

import re
from dataclasses import dataclass

_MEDIA = "(image|img|picture|photo|audio|wav|clip|recording|sample|utt|utterance|file)"
FILE = re.compile(rf"{_MEDIA}s?( ?file)?( ?(name|path|id))?|(rel(ative)? |full )?path|fname")
ID = re.compile(r"(row )?id|uu?id|key|name")
"""A file's stem in some tables, and something else in others."""
ROW_NUMBER = re.compile(r"|unnamed \d+|index|idx|row|no|nr|number")
DETAIL = re.compile(
    r"(.* )?(duration|length|size|filesize|width|height|time|date|votes|score|confidence)( (s|ms|sec|seconds))?"
    r"|(speaker|spk|client|annotator|annotation|user|sentence|camera)( ?id)|speaker|spk|annotator|(created|updated) at"
    r"|split|subset|fold|usage|source|licen[cs]e|url|notes?|comments?"
)
"""Facts about a sample that are not its label."""
TRAIT = re.compile(r"age|gender|accents?|locale|language")
"""A model may be trained to tell these, so they can be a class. They are never a transcript."""

_TRUE = "((true|gt|correct|ground truth) ?)?"
_SPELT = "( ?(name|id|index|idx|number))?"
_WORDS = "(text|transcript|transcription|sentence)s?"


@dataclass(frozen=True)
class LabelKind:
    heading: str
    """The heading that messages advise."""
    patterns: tuple[str, ...]
    """The headings of such labels. A column that matches an earlier pattern is taken before any that match a later."""

    def rank(self, key: str) -> int | None:
        return next((rank for rank, pattern in enumerate(self.patterns) if re.fullmatch(pattern, key)), None)


CLASS = LabelKind(
    "label",
    (
        f"{_TRUE}(labels?|class(es)?)",
        f"{_TRUE}(label|class|category|target|choice|species|breed|diagnosis)(e?s)?{_SPELT}|ground truth|gt|y true",
    ),
)
IDENTITY = LabelKind(
    "label",
    (
        f"{_TRUE}(labels?|class(es)?|identity)",
        f"{_TRUE}(label|class|identity|person|individual|subject|category|target|choice){_SPELT}|pid",
    ),
)
TRANSCRIPT = LabelKind(
    "text",
    (f"normali[sz]ed( {_WORDS})?|{_WORDS} normali[sz]ed", f"{_TRUE}{_WORDS}|words|wrd", "labels?|reference"),
)
