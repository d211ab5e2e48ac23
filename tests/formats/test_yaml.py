import re

import pytest

from onnxport import OnnxportError
from onnxport.formats.yaml_files import parse_yaml, read_yaml
from onnxport.labels.classes import read_classes
from support import ROOT

BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)) + "names: *a12"


@pytest.mark.parametrize("read", [read_yaml, read_classes])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "too large"),
        ("a: &a [*a]", "too large"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 2000}]", "too large"),
        ("[" * 500, "too deeply nested"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "too deeply nested"),
        ("a: 1\nb: *gone", "line 2"),
    ],
    ids=["bomb", "circle", "long text", "deep", "deep by aliases", "no anchor"],
)
def test_yaml_past_a_limit_is_refused(tmp_path, read, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(OnnxportError, match=f"a.yaml.*{message}"):
        read(tmp_path / "a.yaml")


@pytest.mark.parametrize("text", ["!!python/name:os.getcwd", "!!bool maybe", "!!timestamp now", "!!int ''", "\0"])
def test_a_bad_value_is_a_value_error(text):
    with pytest.raises(ValueError, match=r"\w"):
        parse_yaml(text)


def test_ordinary_aliases_are_read():
    assert parse_yaml("a: &a {x: no}\nb: {<<: *a, y: 2}")["b"] == {"x": False, "y": 2}
    assert parse_yaml("[no, 1.0]", as_text=True) == ["no", "1.0"]


def test_only_the_guarded_loader_imports_yaml():
    files = (ROOT / "src").rglob("*.py")
    users = [file.name for file in files if re.search(r"^\s*(import|from) yaml\b", file.read_text(), re.MULTILINE)]
    assert users == ["yaml_files.py"]
