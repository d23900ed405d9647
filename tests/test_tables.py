"""Label tables, as people save them: what is read, what is listed, and when the reading is in doubt."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import slashed

from quickvit.data.findings import Findings
from quickvit.data.scan.layout import ScanOptions
from quickvit.data.scan.sources import scan_training_folder
from quickvit.data.scan.tables import file
from quickvit.data.scan.tables.column import Column, factorise
from quickvit.data.scan.tables.labels import read_labels
from quickvit.messages import UserError

IDS = [f"{number:03}" for number in range(1, 13)]
KINDS = dict(zip(IDS, ["cat", "dog", "café"] * 4, strict=True))
EXPECTED = {f"train/data/images/{name}.jpg": kind for name, kind in KINDS.items()}


def touch(*paths):
    """A scan does not open a photo."""
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def table(header, row, path="data/labels.csv", names=IDS, encoding="utf-8"):
    rows = [
        row.format(id=name, n=int(name), kind=KINDS[name], odd=int(name) % 2, even=1 - int(name) % 2) for name in names
    ]
    touch(path)
    Path(path).write_bytes("\n".join([*filter(None, [header]), *rows, ""]).encode(encoding))


def scan(root="data", **settings):
    """Each photo's label by `split/path`, what the summary says, and the layout."""
    layout = scan_training_folder(root, findings := Findings(), ScanOptions.of(settings))
    labels = {
        slashed(f"{split}/{path}"): ";".join(
            layout.classes[each] for each in (label if layout.is_multi_label else [label])
        )
        for split, samples in layout.splits.items()
        for path, label in samples
    }
    return labels, slashed("\n".join(findings.describe(complete=True))), layout


def refusal(**settings):
    with pytest.raises(UserError) as error:
        scan(**settings)
    return slashed(error.value)


@pytest.fixture
def photos():
    touch(*(f"data/images/{name}.jpg" for name in IDS))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,breed", "{id},{kind}"),
        ("file_name,label,camera", "images/{id}.jpg,{kind},{odd}"),
        ("kind;Image", "{kind};{id}.JPG"),
        ("sep=;\nimage;kind", "{id};{kind}"),
        ("image\tkind", "{id}.jpg\t{kind}"),
        ("image|kind", "{id}.png|{kind}"),
        ("", "images/{id}.jpg   {kind}"),
        ("", "{id},{kind}"),
        ("My pets", "{id},{kind}"),
        ("# my pets, 2024\n", "{id}.jpg {kind}"),
        ("Pets of 2024,\nMade by,me\n,\nphoto,kind", "{id},{kind}\n,"),
        ("\ufeffimage, kind\r", '"{id}.jpg", "{kind}" \r\n\r'),
        ("path,kind", "C:\\Users\\me\\Old Pets\\Images\\{id}.jpg,{kind}"),
        ("path,kind", "/gone/elsewhere/{id}.jpg,{kind}"),
        ("id,kind", "{n},{kind}"),
        ("id,kind", "{n}.0,{kind}"),
        (",image,kind", "{n},{id},{kind}"),
        ("image,kind,width,weight,notes,", '{id},{kind},{odd},{n}.5,"two\nlines",'),
        ("image,kind,number", "{id},{kind},{kind}1"),
        ("image,label", "{id},{kind}\n{id}.jpg,{kind}"),
        ("image,kind,fold", "{id},{kind},{odd}"),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(photos, header, row):
    table(header, row)
    labels, said, _ = scan()
    assert labels == EXPECTED
    assert "data/labels.csv" in said
    assert "Rows not used" not in said


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_excels_encodings(photos, encoding):
    table("image,kind", "{id},{kind}", encoding=encoding)
    assert scan()[0] == EXPECTED


def test_a_class_is_spelt_as_most_of_its_rows_spell_it(photos):
    table("image,kind", "{id},{kind}")
    Path("data/labels.csv").write_text(Path("data/labels.csv").read_text().replace("001,cat", "001, CAT "))
    assert scan()[0] == EXPECTED


def test_what_does_not_add_up_is_counted_and_listed(photos):
    table("image,kind\nlost.jpg,cat", "{id},{kind}", names=IDS[2:])
    with open("data/labels.csv", "a") as more:
        more.write("002,\n003,dog\n004,cat\n")
    labels, said, _ = scan()
    assert list(labels) == list(EXPECTED)[3:]
    for line in (
        "Rows not used (1):\n    data/labels.csv, row 2 (lost.jpg): there is no such photo",
        "Left out (3)",
        "001.jpg: it has no row in the table",
        "002.jpg: its row has no label",
        "003.jpg: its rows in the table disagree",
        "Rows that only repeat another: 1.",
    ):
        assert line in said


def test_a_label_column_is_never_guessed(photos):
    table("image,dx,sex", "{id},{kind},s{odd}")
    assert "--label-column dx    (3 classes: café, cat, dog)\n    --label-column sex" in refusal()
    assert scan(label_column="DX")[0] == EXPECTED
    assert "Did you mean sex?" in refusal(label_column="sexx")
    table("", "{id} s{odd} {kind}")
    assert "--label-column 3 " in refusal()
    assert scan(label_column="3")[0] == EXPECTED


def test_rival_tables_are_named(photos):
    table("image,kind", "{id},{kind}")
    table("image,kind", "{id},s{odd}", "data/old/labels.csv")
    table("image,kind", "{id},0", "data/sample_submission.csv")
    assert "--labels" in refusal()
    assert "data/old/labels.csv: kind" in refusal()
    assert scan(labels="labels.csv")[0] == scan(labels="data/labels.csv")[0] == scan(exclude="old")[0] == EXPECTED


def test_kaggles_ids_may_repeat_between_train_and_test():
    touch(*(f"data/{folder}/{name}.jpg" for name in IDS for folder in ("train_images", "test_images")))
    os.remove("data/train_images/001.jpg")
    table("id,label", "{id},{kind}", "data/train.csv")
    table("id,camera", "{id},c{odd}", "data/test.csv")
    labels, said, _ = scan()
    assert labels == {f"train/data/train_images/{name}.jpg": KINDS[name] for name in IDS[1:]}
    assert "row 2 (001): there is no such photo" in said


def test_roboflow_has_a_table_in_each_split():
    touch(*(f"data/{folder}/{name}.jpg" for name in IDS[:4] for folder in ("train", "valid", "test")))
    table("filename, Unlabeled, big one, small", "{id}.jpg, 0, {odd}, {even}", "data/train/_classes.csv", IDS[:4])
    table("filename, small, big one", "{id}.jpg, {odd}, {even}", "data/valid/_classes.csv", IDS[:4])
    table("filename, small", "{id}.jpg, 1", "data/test/_classes.csv", IDS[:4])
    labels, _, layout = scan()
    assert (layout.classes, layout.is_multi_label, len(labels)) == (["big one", "small"], False, 12)
    assert [labels[f"{place}/001.jpg"] for place in ("train/data/train", "val/data/valid", "test/data/test")] == [
        *("big one", "small", "small")
    ]


@pytest.mark.parametrize(("header", "words"), [("split", ["Train", "validation"]), ("is_valid", ["False", "True"])])
def test_a_split_column_is_honoured(photos, header, words):
    rows = (f"{name},{KINDS[name]},{words[name > '009']}" for name in IDS)
    Path("data/train.csv").write_text("\n".join([f"image,kind,{header}", *rows]))
    labels, said, _ = scan()
    assert [key[:3] for key in labels] == ["tra"] * 9 + ["val"] * 3
    assert f"splits from column {header}" in said


def test_namesakes_in_other_folders(photos):
    touch(*(f"data/{folder}/{name}.png" for name in IDS for folder in ("boxes", "outputs")))
    table("image,kind", "{id},{kind}")
    assert scan()[0] == EXPECTED
    os.rename("data/images", "data/first")
    assert "could mean data/boxes/001.png or data/first/001.jpg" in refusal(labels="labels.csv")
    assert len(scan(exclude="*.png")[0]) == 12


def test_a_lost_photo_is_not_replaced_by_its_namesake():
    touch(*(f"data/{folder}/{name}.jpg" for name in IDS for folder in ("part_1", "part_2")))
    os.remove("data/part_2/001.jpg")
    table("image,kind", "part_1/{id}.jpg,{kind}\npart_2\\{id}.jpg,other")
    labels, said, _ = scan()
    assert (labels["train/data/part_1/001.jpg"], len(labels)) == ("cat", 23)
    assert "Rows not used (1)" in said


def test_class_folders_beside_a_table():
    touch(*(f"data/{kind}/{name}.jpg" for name, kind in KINDS.items()))
    by_folder = {f"train/data/{kind}/{name}.jpg": kind for name, kind in KINDS.items()}
    for header, row in [
        ("image,camera", "{id},c{odd}"),
        ("image,label", "{id},the {kind}"),
        ("path,label,probability", "{id},x{odd},0.5"),
        ("epoch,loss", "{n},0.{n}"),
    ]:
        table(header, row)
        assert scan()[0] == by_folder
    table("image,label,patient_id", "{id},s{odd},{n}")
    assert "--labels folders" in refusal()
    labels, _, layout = scan(labels="folders")
    assert (labels, len(layout.groups[0])) == (by_folder, 12)
    assert set(scan(label_column="label")[0].values()) == {"s0", "s1"}
    Path("data/labels.csv").write_text(
        "image,split\n" + "".join(f"{n},{'test' if n < '004' else 'train'}\n" for n in IDS)
    )
    assert sorted(key[:4] for key in scan()[0]) == ["test"] * 3 + ["trai"] * 9


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["a;b", "b", ""], [("a", "b"), ("b",), ()]),
        (["a | b", "B c"], [("a", "b"), ("B c",)]),
        (["['a, b', \"it's\"]", "[]", "['N/A']", "[x, y]"], [("a, b", "it's"), (), (), ("x", "y")]),
        (["a, b", "b,a", "a", "c"], [("a", "b"), ("a", "b"), ("a",), ("c",)]),
        (["rust scab", "rust", "scab"], [("rust", "scab"), ("rust",), ("scab",)]),
        (["tench, Tinca tinca", "goldfish"], None),
        (["very mild", "mild", "very severe", "severe", "none"], None),
        (["red apple", "red pear", "green apple", "green pear"], None),
        (["0,5", "0,25", "1,5"], None),
        (["a", "A"], None),
        (["1", "1.0", "1", "NA"], [("1",), ("1",), ("1",), ()]),
    ],
)
def test_lists_are_told_from_names(cells, expected):
    labels = read_labels([Column("kind", *factorise(cells))])
    assert [labels.sets[code] for code in labels.codes] == (expected or [(cell,) for cell in cells])


@given(st.lists(st.sets(st.sampled_from(["ant", "b b", "cow"])), min_size=1), st.sampled_from(["01", "nY", " x"]))
def test_a_list_and_a_column_for_each_class_say_the_same(sets, words):
    flags = [Column(name, *factorise(words[name in each].strip() for each in sets)) for name in ("cow", "ant", "b b")]
    lists = Column("tags", *factorise(str(sorted(each)) for each in sets))
    for labels in (read_labels(flags), read_labels([lists])):
        assert [set(labels.sets[code]) for code in labels.codes] == sets


def test_several_labels_are_found_from_the_table(photos):
    rows = {
        name: [tag for tag, every in (("two", 2), ("three", 3), ("five", 5), ("six", 6)) if int(name) % every == 0]
        for name in IDS
    }
    expected = {f"train/data/images/{name}.jpg": ";".join(sorted(tags)) for name, tags in rows.items()}
    lines = [
        f'{name},"{tags}",' + ",".join(str(int(tag in tags)) for tag in ("two", "three", "five", "six"))
        for name, tags in rows.items()
    ]
    Path("data/train.csv").write_text("\n".join(["Id,Genre,two,three,five,six", *lines]))
    assert scan()[0] == scan(label_column="two..six")[0] == expected
    assert scan(label_column="two;five")[2].classes == ["five", "two"]


def test_groups_come_from_a_column_or_the_path(photos):
    table("image,kind,Lesion ID,site", "{id},{kind},{kind}{odd},{kind}")
    assert len(set(scan()[2].groups[0].values())) == 6
    assert len(set(scan(group="site")[2].groups[0].values())) == 3
    assert set(scan(group=r"/0(\d)")[2].groups[0].values()) == {"0", "1"}
    assert scan(group="off")[2].groups == []
    assert "The columns are: kind, Lesion ID, site" in refusal(group="patient")


def test_a_table_that_cannot_be_used_is_named(photos, monkeypatch):
    table("image,kind", "x{id},{kind}")
    assert "data/labels.csv" in refusal()
    assert "x001,cat" in refusal(labels="labels.csv")
    table("image,tags", "{id},{kind},more")
    assert "row 2 (001) has more cells than the header" in refusal()
    table("image,kind", '{id},"{kind}')
    assert "Close its quote" in refusal(label_column="kind")
    table("image,label", "{id},{kind}\n{id},other")
    assert "disagree" in refusal()
    touch("book.xlsx")
    assert "Save it as a CSV" in refusal(labels="book.xlsx")
    assert "there is no table lost.csv" in refusal(labels="lost.csv")
    monkeypatch.setattr(file, "MAX_BYTES", 50)
    assert "over the limit" in refusal()


def write_table(*lines):
    touch("data/labels.csv")
    Path("data/labels.csv").write_text("\n".join(lines), encoding="utf-8")


@pytest.mark.parametrize("names", ["猫狗", "אב", "กข", "±°"])
def test_a_few_letters_in_utf_8_are_not_taken_for_another_encoding(photos, names):
    write_table("id,label", *(f"{name},{names[int(name) % 2]}" for name in IDS))
    assert scan()[2].classes == sorted(names)


@pytest.mark.parametrize(("header", "extension"), [("id,filename,kind", ".jpg"), ("id,image,kind", "")])
def test_row_numbers_are_not_taken_for_the_photos_names(photos, header, extension):
    write_table(header, *(f"{row},{name}{extension},{KINDS[name]}" for row, name in enumerate(IDS[::-1], 1)))
    assert scan()[0] == EXPECTED


def test_two_columns_that_could_name_the_photos_are_refused(photos):
    write_table(*(f"{row},{name},{KINDS[name]}" for row, name in enumerate(IDS[::-1], 1)))
    assert "columns 1 and 2" in refusal()


def test_a_class_may_be_called_like_a_column_of_notes(photos):
    write_table("image,fig,date,plum", *(f"{name},{('1,0,0', '0,1,0', '0,0,1')[int(name) % 3]}" for name in IDS))
    assert scan()[2].classes == ["date", "fig", "plum"]
    table("image,fig,plum,fold", "{id},{odd},{even},{odd}")
    assert scan()[2].classes == ["fig", "plum"]
    table("image,score,sex", "{id},{kind},{odd}")
    assert "--label-column score" in refusal()
    table("image,Unlabeled,NA", "{id},{odd},{even}")
    assert "--label-column" in refusal()


def test_a_named_table_with_no_likely_labels_does_not_yield_to_the_folders():
    touch(*(f"data/{kind}/{name}.jpg" for name, kind in KINDS.items()))
    table("image,notes", "{id},{odd}")
    assert "--label-column: notes" in refusal(labels="data/labels.csv")


def test_each_split_switch_is_obeyed(photos):
    write_table("id,kind,is_valid,is_test", *(f"{n},{KINDS[n]},{n > '009'},{'006' < n <= '009'}" for n in IDS))
    assert {name: len(part) for name, part in scan()[2].splits.items()} == {"train": 6, "val": 3, "test": 3}
    write_table("id,label,set", *(f"{n},{KINDS[n]},{'holdout' if n > '009' else 'train'}" for n in IDS))
    assert {name: len(part) for name, part in scan()[2].splits.items()} == {"train": 9}


def test_rows_of_a_missing_folder_do_not_label_other_photos(photos):
    touch("data/extra/1.jpg")
    write_table("path,kind", *(f"images/{name}.jpg,{kind}" for name, kind in KINDS.items()), "gone/1.jpg,dog")
    assert scan()[0] == EXPECTED


CARDS = [f"{rank} of {suit}" for rank in range(2, 15) for suit in ("clubs", "hearts", "spades", "diamonds")]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([*CARDS, "joker"], [(name,) for name in (*CARDS, "joker")]),
        (["[0 1]", "[2]", "[]"], [("0", "1"), ("2",), ()]),
        (["[0. 1. 1.]", "[1, 0, 0]"], [("1", "2"), ("0",)]),
    ],
)
def test_spaces_in_names_and_in_lists_of_numbers(cells, expected):
    labels = read_labels([Column("labels", *factorise(cells))])
    assert [labels.sets[code] for code in labels.codes] == expected


def test_more_0_1_columns_than_a_byte_has_bits(photos):
    write_table(",".join(["id", *IDS]), *(",".join([name, *(str(int(name == each)) for each in IDS)]) for name in IDS))
    assert scan()[0] == {f"train/data/images/{name}.jpg": name for name in IDS}
