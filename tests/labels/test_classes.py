import pytest

from onnxport import OnnxportError
from onnxport.labels.classes import read_classes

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
        ("a.csv", b"hot dog,2\ncat,0\nno,1\n"),
        ("a.csv", b"```csv\nname,id\nhot dog,2\ncat,0\nno,1\n```\n"),
        ("a.txt", b"hot dog 2\ncat 0\nno 1\n"),
        ("a.csv", b"sep=;\nPets;\nKlasse;Nr\nno;1.0\ncat;0.0\nhot dog;2.0\n"),
        ("a.csv", b"index,mid,display_name\n0,/m/1,cat\n1,/m/2,no\n2,/m/3,hot dog\n"),
        ("a.csv", b",ClassId,SignName\n0,2,hot dog\n1,0,cat\n2,1,no\n"),
        ("a.csv", b"name,r,g,b\ncat,64,0,0\nno,0,64,0\nhot dog,0,0,64\n"),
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
    "names",
    [
        ["0", "1", "2"],
        ["20 km/h", "30 km/h"],
        ["tench, Tinca tinca", "goldfish"],
        ["#", ",", "a"],
        ["[", "a"],
        ["1 euro", "2 euro", "3 euro"],
        ["1 star", "2 stars"],
        ["0.5 mm", "1.5 cm"],
        ["grade 0", "grade 1"],
        ["[unknown]", "cat"],
        ["N/A", "cat", "N/A"],
    ],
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


def test_json_may_escape_an_emoji(tmp_path):
    (tmp_path / "a.json").write_text(r'["\ud83d\ude00", "\u732b", 3]')
    assert read_classes(tmp_path / "a.json") == ["\U0001f600", "\u732b", "3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat\ndog\ncat", "classes 0 and 2 are both called 'cat'"),
        ("0 cat\n1 dog\n2 cat", "both called 'cat'"),
        ("cat,120\ndog,80", "gaps"),
        ("cat,0\ndog,\nowl,2", "line 2: it lacks"),
        ("0: cat\n2: dog", "gaps"),
        ("0,cat,pet\n1,cow,farm", "unclear which columns"),
        ("name,rank\ncat,2\ndog,1", "The columns are 'name', 'rank'"),
        (r'["\ud83d"]', "half of a character"),
        ("PK\3\4", "spreadsheet"),
    ],
)
def test_an_unclear_list_is_refused(tmp_path, content, message):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(OnnxportError, match=message):
        read_classes(tmp_path / "a.txt")


def test_imagenet_keeps_the_names_that_it_has_twice(tmp_path):
    names = [f"kind{number}" for number in range(996)] + ["crane", "maillot"] * 2
    (tmp_path / "a.txt").write_text("\n".join(names))
    assert read_classes(tmp_path / "a.txt") == names
