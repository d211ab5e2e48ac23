"""Tables of labels as tools and people write them. Each gives the right labels, or an error that names the cause."""

import csv
import io
import json
import random

import pytest

from onnxport import OnnxportError
from onnxport.core.running import Sample
from onnxport.labels.classes import class_numbers
from onnxport.labels.matching import LabelEntry
from onnxport.labels.rows import CLASS, IDENTITY, TRANSCRIPT
from onnxport.labels.tables import read_word_labels
from onnxport.program.ports import Output

PETS = ["cat", "hot dog", "cat"]
SAID = ['"Well, no', "it is 4", 'he said so"']


def read(folder, text, kind=CLASS, files=("0.png", "1.png", "2.png"), encoding="utf-8"):
    (folder / "labels.csv").write_bytes(text.encode(encoding))
    samples = [Sample(name, {}, file=folder / name) for name in files]
    found = read_word_labels(folder / "labels.csv", samples, pytest.fail, kind)
    return [found[name].value for name in files]


def numbers(labels, names):
    port = Output.model_construct(classes=names)
    found = class_numbers([LabelEntry("", label, "here") for label in labels], port, len(names), pytest.fail)
    return [found[label] for label in labels]


def table(head, row, labels):
    return head + "".join(
        row.format(n=n, back=2 - n, label=label, cat=int(label == "cat"), dog=int(label != "cat")) + "\n"
        for n, label in enumerate(labels)
    )


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("id,file,species\n", "{back},{n}.png,{label}"),
        ("id,label\n", "{n},{label}"),
        (",id,label\n", "{back},{n},{label}"),
        ("id,ImageID,fold,className\n", "{back},{n},1,{label}"),
        (",Datei,Klasse\n", "{back},{n}.png,{label}"),
        ("#,file,label\n", "{back},{n}.png,{label}"),
        ("image_id,cat,hot dog\n", "{n},{cat}.0,{dog}"),
        ("annotation_id,annotator,choice,id,image\n", "7,1,{label},{back},/data/upload/3/0a1b2c3d-{n}.png"),
        ("image,choice,lead_time\n", "/data/local-files/?d=my%20pets/{n}.png,{label},2.5"),
        ("sep=;\nPets, by Ann;;\n\nfile;note;label\n", '{n}.png;"two\nlines";{label}'),
        ("path,filename,label\n", "/data/{n}.png,{n}.png,{label}"),
        ("file,gender\n", "{n}.png,{label}"),
        ("Test labels v2\n", "{n}.png {label}"),
        ("file label\n", "{n}.png {label}"),
        ("My pets\n", "{n}.png {label}"),
        ("", '{{"id": {back}, "file_name": "{n}.png", "label": "{label}"}}'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_classes_are_found_by_their_heading(tmp_path, head, row, encoding):
    assert read(tmp_path, table(head, row, PETS).replace("\n", "\r\n"), encoding=encoding) == PETS


@pytest.mark.parametrize(
    ("head", "row", "said"),
    [
        ("wav_filename,wav_filesize,transcript\n", "{n}.wav,38444,{label}", PETS),
        ("file_name,transcription,duration\n", "{n}.wav,{label},1.5", PETS),
        ("client_id\tpath\tsentence_id\tsentence\tup_votes\tage\n", "9f\t{n}.wav\t{back}\t{label}\t2\t", SAID),
        ("", "{n}|{label}.|{label}", SAID),
        ("id|text|normalised\n", "{n}|other|{label}", SAID),
        ("", "{n} {label}", ["yes, 2", "", "no; never"]),
        ("", "{n}.wav,{label}", ["Yes, please", "no", "well, well, well"]),
        ("speaker;text;audio\n", "ann;{label};{n}.wav", PETS),
    ],
)
def test_transcripts_are_found_by_their_heading(tmp_path, head, row, said):
    assert read(tmp_path, table(head, row, said), TRANSCRIPT, ["0.wav", "1.wav", "2.wav"]) == said


def test_an_identity_is_not_the_rows_id(tmp_path):
    assert read(tmp_path, table("id,person_id,image\n", "{back},{label},{n}.png", PETS), IDENTITY) == PETS
    assert read(tmp_path, table("Image,Id\n", "{n}.png,{label}", PETS), IDENTITY) == PETS


def test_a_json_list_is_a_table(tmp_path):
    rows = [{"image": f"{n}.png", "choice": label, "id": 9} for n, label in enumerate(PETS)]
    assert read(tmp_path, json.dumps(rows, indent=2)) == PETS


@pytest.mark.parametrize(
    ("kind", "head", "row", "message"),
    [
        (CLASS, "id,file,Art\n", "{back},{n}.png,{label}", "The columns are 'id', 'file', 'Art'"),
        (CLASS, "file,id\n", "{n}.png,{back}", "unclear which column holds"),
        (CLASS, "file,label,class\n", "{n}.png,{label},{back}", "unclear which column holds"),
        (CLASS, "file,person,car\n", "{n}.png,{cat},1", "unclear which column holds"),
        (CLASS, "", "{n},{back}", "unclear which column names"),
        (CLASS, "id,Datei,label\n", "{back},{n},{label}", "unclear which column names"),
        (CLASS, "file,label,source\n", "{n}.png,,web", "line 2: it lacks"),
        (IDENTITY, "", "{n}.png 7 {back}", "no headings"),
        (TRANSCRIPT, "", "{n}.png,38444,{label}", "no headings, and holds '0.png', '38444', 'cat'"),
        (TRANSCRIPT, "", "{n}.png, ann, {label}", "no headings"),
        (TRANSCRIPT, "", "{n}.png 1.5 {label}", "no headings"),
        (TRANSCRIPT, "", "{n}|room 4 is free|ann", "no headings"),
        (TRANSCRIPT, "file,speaker\n", "{n}.png,ann", "unclear which column holds"),
        (TRANSCRIPT, "file,text,duration\n", "{n}.png,yes, {label},1.5", "more cells than"),
        (TRANSCRIPT, "file,text\n", '{n}.png,"{label}', "line 2: a quote is not closed"),
    ],
)
def test_a_table_that_could_mean_two_things_is_refused(tmp_path, kind, head, row, message):
    with pytest.raises(OnnxportError, match=message):
        read(tmp_path, table(head, row, PETS), kind)


@pytest.mark.parametrize(("name", "content"), [("a.xlsx", b""), ("a.csv", b"PK\3\4"), ("a.xls", b"\xd0\xcf\x11\xe0")])
def test_a_spreadsheet_is_to_be_saved_as_csv(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OnnxportError, match="Save the table as CSV"):
        read_word_labels(tmp_path / name, [], pytest.fail)


def test_numbers_are_all_names_or_all_positions():
    dice = list("123456")
    assert numbers(["0", "1", "5.0"], dice) == numbers(["1", "2.0", "6"], dice) == [0, 1, 5]
    with pytest.raises(OnnxportError, match="no class '7'"):
        numbers(["6", "7"], dice)


@pytest.mark.parametrize("kind", [CLASS, IDENTITY, TRANSCRIPT], ids=["class", "identity", "transcript"])
def test_any_layout_gives_the_same_labels_or_an_error(tmp_path, kind):
    rng, names, truth = random.Random(0), ["cat", "hot dog", "owl"], [2, 0, 1, 1, 0, 2]
    known = ["text", "Sentence", "transcript"] if kind is TRANSCRIPT else ["label", "Class", "category_id"]
    for _ in range(300):
        stem, suffix = rng.choice(["{}", "clip_{}"]), rng.choice([".png", ""])
        form = None if kind is TRANSCRIPT else rng.choice([None, "{}", "{:.1f}", "{:.2e}", "{},0", "{:02}"])
        labels = [form.format(label) if form else names[label] for label in truth]
        file, label = rng.choice(["file", "Path", "image_id", "Datei"]), rng.choice([*known, "Wert"])
        extras = {
            "id": rng.sample(range(6), 6),
            "": range(6),
            "duration": [round(rng.uniform(1, 3), 2) for _ in truth],
            "speaker": rng.choices(["ann", "bo"], k=6),
            "Stufe": rng.choices(range(3), k=6),
        }
        columns = [(file, [stem.format(n) + suffix for n in range(6)]), (label, labels)]
        columns += rng.sample(list(extras.items()), rng.randrange(4))
        rng.shuffle(columns)
        headings, *rows = zip(*([heading, *cells] for heading, cells in columns), strict=True)
        rng.shuffle(rows)
        has_headings, separator, text = rng.random() < 0.8, rng.choice(",;\t|"), io.StringIO()
        writer = csv.writer(text, delimiter=separator, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
        writer.writerows([headings, *rows] if has_headings else rows)
        try:
            found = read(tmp_path, text.getvalue(), kind, [stem.format(n) + ".png" for n in range(6)])
        except OnnxportError:
            assert not (has_headings and label in known and file != "Datei" and headings[-1]), text.getvalue()
        else:
            assert (found, numbers(found, names)) == (labels, truth), text.getvalue()
