import pytest

from onnxport import OnnxportError
from onnxport.tasks.classes import read_classes

NAMES = ["cat", "no", "hot dog"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"cat\nno\nhot dog"),
        ("a.txt", "cat \r\n\r\nno\r\nhot dog\r\n".encode("utf-16")),
        ("a.txt", "# COCO\rClass names:\rcat\rno\rhot dog\r".encode("utf-8-sig")),
        ("a.names", b"0 cat\n1 no\n2 hot dog\n"),
        ("a.txt", b"2: no\n1: cat\n3: hot dog\n"),
        ("a.csv", b'id;name\n0;cat\n1;"no"\n2;hot dog;\n'),
        ("a.txt", b"cat, no, hot dog\n"),
        ("a.yaml", b"path: .\nnc: 3\nnames:\n  0: cat\n  1: no\n  2: hot dog\n"),
        ("a.YML", b"classes: [cat, no, hot dog]"),
        ("a.json", b'{\n\t"id2label": {"1": "no", "0": "cat", "2": "hot dog"}\n}'),
        ("a.json", b'{"hot dog": 2, "cat": 0, "no": 1}'),
        ("a.txt", b"{0: 'cat',\n 1: 'no',\n 2: 'hot dog'}"),
    ],
)
def test_a_list_as_people_have_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_classes(tmp_path / name) == NAMES


@pytest.mark.parametrize(
    "names", [["0", "1", "2"], ["20 km/h", "30 km/h"], ["tench, Tinca tinca", "goldfish"], ["#", ",", "a"]]
)
def test_odd_names_stay_whole(tmp_path, names):
    (tmp_path / "a.txt").write_text("\n".join(names))
    assert read_classes(tmp_path / "a.txt") == names


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "no list"), (b"names: {0: a, 2: b}", "without gaps"), (b"a: [\n b: }", "line 2"), (b"caf\xe9", "not UTF-8")],
)
def test_a_bad_list_names_its_file(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(OnnxportError, match=f"a.yaml.*{message}"):
        read_classes(tmp_path / "a.yaml")
