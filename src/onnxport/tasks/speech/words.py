"""The units that an error rate counts: words, or characters in scripts that put no spaces between words."""

import re
import unicodedata

_UNSPACED = (
    "\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f\u1780-\u17ff"  # Burmese, Khmer
    "\u3005-\u3007\u3040-\u312f\u31f0-\u31ff\uff66-\uff9f"  # Kana, Bopomofo
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese characters
)
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_NEEDLESS_SPACE = re.compile(f"(?<=[{_UNSPACED}]) | (?=[{_UNSPACED}])")
_OTHER_BREAKS = "~\u200b"
"""Unicode does not call these punctuation: the Japanese wave dash as Windows types it, and a space without width."""


def split_words(text: str) -> list[str]:
    """A character of Chinese, Japanese, Thai or a like script counts as a word."""
    return _WORD.findall(text)


def normalized_words(text: str) -> list[str]:
    """In lower case and of ordinary width. An apostrophe is dropped, and other punctuation parts words."""
    text = re.sub("[\uff00-\uffef]+", lambda found: unicodedata.normalize("NFKC", found[0]), text)
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFC", text).lower())
    return split_words("".join(" " if _is_punctuation(letter) else letter for letter in text))


def characters(words: list[str]) -> str:
    """What the character error rate counts: the words, with spaces only where the script has them."""
    return _NEEDLESS_SPACE.sub("", " ".join(words))


def _is_punctuation(letter: str) -> bool:
    return unicodedata.category(letter).startswith("P") or letter in _OTHER_BREAKS
