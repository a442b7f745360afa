"""Labels from spreadsheets and from lists of files, and answers written to a spreadsheet."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from geolip.data.loading import load_data, load_labelled
from geolip.data.tables import read_table, write_table

LABELS = {"001.jpg": "Käfer", "002.JPG": "Größe, klein", "003.png": "Käfer", "010.jpg": "Größe, klein"}
PLAIN = 'file,label\n001.jpg,Käfer\n002.JPG,"Größe, klein"\n003.png,Käfer\n010.jpg,"Größe, klein"\n'
SEMICOLONS = "ID;Art\n1;Käfer\n2;Größe, klein\n3;Käfer\n10;Größe, klein\n"


def pictures(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for k, name in enumerate(LABELS):
        Image.new("RGB", (8, 8), (k, 2, 3)).save(folder / name, "PNG")
    return folder


def read(root, text, encoding="utf-8", **options):
    (root / "train.csv").write_bytes(text.encode(encoding))
    return {Path(path).name: label for path, label in read_table(root / "train.csv", **options).items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n,\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("jpg", "JPG").replace("file,label", "FILE , Label"),
        PLAIN.replace("\n0", "\nTrain\\0"),
        PLAIN.partition("\n")[2],
        "Survey of beetles, spring\n\n" + PLAIN,
        "Survey of beetles\n" + PLAIN.partition("\n")[2],
        "sep=;\n" + SEMICOLONS,
        "Käfer, 2024;\n;\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", "|"),
        "".join(f"{k or ''};{line}\n" for k, line in enumerate(SEMICOLONS.splitlines())),  # an index, as pandas writes
    ],
)
def test_every_spelling_gives_the_same_labels(text, encoding, tmp_path):
    pictures(tmp_path / "train"), pictures(tmp_path / "test")
    assert read(tmp_path, text, encoding) == LABELS


def test_where_the_pictures_may_be(tmp_path):
    with pytest.raises(ValueError, match="--data-root"):
        read(tmp_path, SEMICOLONS)
    assert read(tmp_path, SEMICOLONS, data_root=pictures(tmp_path / "far" / "away").parent) == LABELS
    assert read(pictures(tmp_path), SEMICOLONS) == LABELS
    pictures(tmp_path / "far" / "too")
    with pytest.raises(ValueError, match="may be any of"):
        read(tmp_path, SEMICOLONS, data_root=tmp_path / "far")


def test_doubtful_columns_are_named(tmp_path):
    text = "left,right,kind,place\n1,2,a,x\n2,3,b,x\n3,10,a,y\n"
    for options, message in [
        ({}, "'left', 'right'; choose with --file-column"),
        ({"file_column": "Right"}, "'kind', 'place'; choose with --label-column"),
        ({"file_column": "nothing"}, "no single column is called 'nothing'"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(pictures(tmp_path), text, **options)
    assert read(tmp_path, text, file_column="right", label_column="KIND") == {
        "002.JPG": "a",
        "003.png": "b",
        "010.jpg": "a",
    }
    assert list(read(tmp_path, "id,target\n1,1\n2,2\n3,1\n10,2\n").values()) == ["1", "2", "1", "2"]


@pytest.mark.parametrize("text", ["1,2\n3,10\n2,1\n", "a,b,kind\n0.5,-1e-3,cat\n1.5,7.1,dog\n", "0.5 1.5\n2.5 3.5\n"])
def test_a_table_of_numbers_is_told_where_to_go(text, tmp_path):
    with pytest.raises(ValueError, match=r"lists pictures.*\.npz.*AnchorClassifier"):
        read(pictures(tmp_path), text)


def test_whole_numbers_with_a_point_and_an_empty_label_column(tmp_path):
    assert read(pictures(tmp_path), "id,label\n1.0,0\n2.0,1.0\n3.0,1\n") == {
        "001.jpg": "0",
        "002.JPG": "1",
        "003.png": "1",
    }
    with pytest.raises(ValueError, match="no row has a label"):
        read(tmp_path, "id,place,label\n1,pond,\n2,wood,\n")


def test_untidy_rows(tmp_path, caplog):
    table = pictures(tmp_path) / "labels.csv"
    table.write_text("id,label\n99,cat\n1,cat\n1,cat\n2,CAT\n3,dog\n10,\n10,NaN\n")
    data = load_data(table)
    assert (data.classes, len(data.train) + len(data.val), data.skipped[0][0]) == (
        ["cat", "dog"],
        3,
        str(tmp_path / "99"),
    )
    assert "2 row(s)" in caplog.text and "'CAT' is read as 'cat'" in caplog.text
    assert load_labelled(table, ["Dog", "Cat"], data.preprocessing).y.tolist() == [1, 1, 0]
    with pytest.raises(ValueError, match="'1' has two labels"):
        read(tmp_path, "id,label\n1,cat\n1,dog\n")


@pytest.mark.parametrize("labels", [["b", "a"], [9, 4], [True, False], [2.0, 1.0]])
def test_paths_with_labels_keep_their_type(labels, tmp_path):
    paths = sorted(pictures(tmp_path).iterdir())
    for source, root in (paths, None), (np.array(list(LABELS)), tmp_path):
        data = load_data((source, labels * 2), data_root=root, holdout=0)
        assert (data.train.names, data.train.y.tolist()) == (list(map(str, paths)), [1, 0, 1, 0])
        assert repr(data.label_values) == repr(labels[::-1])


def test_written_names_stay_text(tmp_path):
    names = ["=1+1", "+a", "-a", "@a", '猫, "b"\nc', "-1"]
    columns = ["label", "angle", "error"]
    write_table(tmp_path / "a.csv", ({"label": name, "angle": -0.5, "error": None} for name in names), columns)
    with open(tmp_path / "a.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["label", "angle", "error"]
    assert rows == [[name, "-0.5", ""] for name in ["'=1+1", "'+a", "'-a", "'@a", *names[4:]]]


@pytest.mark.parametrize("home", ["/kaggle/input/beetles/", "C:\\Users\\me\\"])
def test_full_paths_from_another_machine_are_matched_by_their_end(home, tmp_path):
    pictures(tmp_path / "train")
    assert read(tmp_path, PLAIN.replace("\n0", f"\n{home}train/0")) == LABELS
    with pytest.raises(ValueError, match="names no picture"):
        read(tmp_path, PLAIN.replace("\n0", f"\n{home}test/0"))


def test_excels_errors_are_no_labels(tmp_path):
    assert read(pictures(tmp_path), "id,label\n1,#VALUE!\n2,#REF!\n3,#NAME?\n10,#1\n") == {"010.jpg": "#1"}


@pytest.mark.parametrize(
    "mark",
    ["NA", "<NA>", "NULL", "null", r"\N", "(null)", "[NULL]", "N/A", "n/a", "#N/A", "#WERT!", "#SPILL!", "Err:502"],
)
@pytest.mark.parametrize("labels", [("cat", "dog"), ("0", "1")])
def test_what_programs_write_for_no_label_is_an_empty_cell(mark, labels, tmp_path, caplog):
    found = read(pictures(tmp_path), f"id,label\n1,{labels[0]}\n2,{mark}\n3,{labels[1]}\n")
    assert found == {"001.jpg": labels[0], "003.png": labels[1]}
    assert "left out 1 row(s)" in caplog.text and repr(mark) in caplog.text


@pytest.mark.parametrize("labels", [("Na", "Fe"), ("Null", "Eins"), ("None", "Mild"), ("none", "1"), ("-", "+")])
def test_words_that_only_look_blank_are_classes(labels, tmp_path):
    assert tuple(read(pictures(tmp_path), "id,label\n1,{}\n2,{}\n".format(*labels)).values()) == labels


@pytest.mark.parametrize("labels", [("NA", "EU"), ("None", "2"), ("-", "cat"), ("?", "cat"), (".", "1")])
def test_a_label_that_may_be_blank_or_a_class_is_refused_unless_the_run_has_it(labels, tmp_path):
    text = "id,label\n1,{}\n2,{}\n".format(*labels)
    with pytest.raises(ValueError, match=r"train\.csv: .* may be a class or no label; empty those cells"):
        read(pictures(tmp_path), text)
    with pytest.raises(ValueError, match="may be a class"):
        read(tmp_path, text, classes=labels[1:])
    assert tuple(read(tmp_path, text, classes=labels).values()) == labels
    assert set(load_data(tmp_path / "train.csv", classes=labels).classes) == set(labels)
