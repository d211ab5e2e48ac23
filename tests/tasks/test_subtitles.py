"""Words with times, and the subtitles that are made of them."""

from itertools import pairwise

import numpy as np
import pytest

from onnxport.formats.speech import Word
from onnxport.tasks.speech.subtitles import as_srt, as_vtt, cues_of
from onnxport.tasks.speech.words import estimated_words, fitted_to_sound, words_from_tokens, written_words
from support import weights
from videos import read_subtitles

FORMATS = {"srt": as_srt, "vtt": as_vtt}


def timed(text, tokens):
    """Each token takes a second."""
    words = words_from_tokens(text, [Word(token, at, at + 1) for at, token in enumerate(tokens)])
    return [(word.text, word.start, word.end) for word in words]


def spoken(text, seconds_a_word, start=0):
    times = start + seconds_a_word * np.arange(len(written_words(text)) + 1)
    return [Word(word, *span) for word, span in zip(written_words(text), pairwise(times.tolist()), strict=True)]


def played(text, words, suffix, folder):
    (folder / f"a.{suffix}").write_text(FORMATS[suffix](cues_of(text, words)), encoding="utf-8")
    return read_subtitles(folder / f"a.{suffix}")


@pytest.mark.parametrize(
    ("text", "tokens", "words"),
    [
        (
            "Hello, 25 men.",
            [" Hel", "lo", ",", " ", "2", "5", " men", "."],
            [("Hello,", 0, 2), ("25", 4, 6), ("men.", 6, 7)],
        ),
        ("a b", ["a", " ", "b"], [("a", 0, 1), ("b", 2, 3)]),
        ("n\u00e9 ?", [" n", "<0xC3>", "<0xA9>", " ?"], [("n\u00e9", 0, 3), ("?", 3, 4)]),
        ("\u4f60\u597d\u3002", [" \u4f60", " \u597d", "\u3002"], [("\u4f60", 0, 1), ("\u597d\u3002", 1, 2)]),
        ("other words", [" one"], []),
    ],
)
def test_tokens_give_words_their_times(text, tokens, words):
    assert timed(text, tokens) == words


def test_words_leave_the_pauses_and_stay_in_order():
    audio = weights(6000, scale=0.001)
    audio[1000:2000] *= 100
    audio[4000:] *= 100
    given = [(0.7, 0.9), (0.9, 1.6), (1.5, 1.8), (1.8, 2.3), (2.9, 3.1), (3.8, 4.4), (5.8, 6.3)]
    words = fitted_to_sound([Word("a", *span) for span in given], np.repeat(audio, 16), 16000)
    expected = [(1, 1.02), (1.02, 1.5), (1.5, 1.8), (1.8, 2), (2.9, 3.1), (4, 4.4), (5.8, 6)]
    assert np.array([(word.start, word.end) for word in words]) == pytest.approx(np.array(expected), abs=0.021)
    assert all(first.start < first.end <= second.start for first, second in pairwise(words))


def test_estimates_step_over_a_pause():
    first, second = estimated_words("one two", np.array([1, 1.5, 2, 9, 9.5, 10]))
    assert (first.start, second.end) == (1, 10)
    assert first.end < 2.5
    assert second.start > 8.5


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("seconds_a_word", [0, 0.1, 0.4, 0.95])
def test_cues_can_be_read_and_lose_no_word(suffix, seconds_a_word, tmp_path):
    choices = ["a", "42", "word", "clause,", "end.", "Donaudampfschifffahrt", "longer", "\u00e9t\u00e9"]
    text = " ".join(np.random.default_rng(0).choice(choices, 400))
    cues = played(text, spoken(text, seconds_a_word, start=3590), suffix, tmp_path)
    assert " ".join(cue for cue, _, _ in cues).split() == text.split()
    assert cues[0][1] == 3590
    for cue, _, seconds in cues:
        assert len(cue.splitlines()) <= 2
        assert max(map(len, cue.splitlines())) <= 42
        assert 0 < seconds <= 7
    assert all(start + seconds <= later + 1e-6 for (_, start, seconds), (_, later, _) in pairwise(cues))


def test_a_cue_ends_with_a_sentence_or_a_pause_and_stays_for_a_second(tmp_path):
    words = [*spoken("Ask Dr. Who about it. He knows", 0.3), *spoken("everything", 0.3, start=9)]
    assert played(" ".join(word.text for word in words), words, "srt", tmp_path) == [
        ("Ask Dr. Who about it.", 0, 1.5),
        ("He knows", 1.5, 1),
        ("everything", 9, 1),
    ]


def test_chinese_gets_no_spaces_and_half_as_many_letters_a_line():
    text = "\u4f60\u597d" * 40
    lines = [line for cue in cues_of(text, spoken(text, 0.1)) for line in cue.text.splitlines()]
    assert "".join(lines) == text
    assert 10 < max(map(len, lines)) <= 21


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "text", ["a <unk> b", "<i>x</i> < y", "R&D &amp; AT&T", "00:00:01,000 --> 00:00:02,000", "NOTE this", "a\n\nb"]
)
def test_text_stays_text(text, suffix, tmp_path):
    ((shown, _, _),) = played(text, spoken(text, 0.2), suffix, tmp_path)
    assert shown.replace("\u2060", "") == " ".join(text.split())


def test_srt_holds_no_command_for_a_player():
    assert not any(command in as_srt([Word(r"{\an8}a\Nb", 0, 1)]) for command in ("{\\", "\\N"))
