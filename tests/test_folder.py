import os
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import slashed, write

from quickvit.data.findings import Findings
from quickvit.data.scan.layout import Layout
from quickvit.data.scan.sources import scan_labelled_folder, scan_training_folder
from quickvit.messages import UserError

JUNK = [".ipynb_checkpoints/a.jpg", "__MACOSX/cat/._a.jpg", "._cat.jpg", "Thumbs.db", ".DS_Store"]


def touch(root, names):
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).touch()


def scan(names, root="data"):
    """Each split's class names, one a photo, and the findings."""
    touch(root, names.split() if isinstance(names, str) else names)
    layout = scan_training_folder(str(root), findings := Findings())
    return {
        split: [layout.classes[label] for _, label in samples] for split, samples in layout.splits.items()
    }, findings


MARKUP = "<b>x" if os.name == "posix" else "&b"
CLASS_NAMES = ["cat", "Dog", "猫", "狗", "café au lait", MARKUP, "=1+1", "train", "10", "2"]


@given(
    classes=st.lists(st.sampled_from(CLASS_NAMES), min_size=2, max_size=4, unique=True),
    train=st.sampled_from(["train", "Train", "training_set", "training_set/training_set"]),
    val=st.sampled_from(["val", "valid", "Validation"]),
    wrapper=st.sampled_from(["", "archive", "a/b"]),
    respell=st.sampled_from([str, str.upper, lambda name: unicodedata.normalize("NFD", name)]),
    inner=st.sampled_from(["", "2024/may"]),
    in_val=st.integers(1, 4),
    junk=st.lists(st.tuples(st.integers(0, 5), st.sampled_from(JUNK)), max_size=4),
)
def test_any_layout_gives_the_clean_result(
    tmp_path_factory, classes, train, val, wrapper, respell, inner, in_val, junk
):
    photos = [Path(wrapper, train, name, inner, "a.JPG") for name in classes]
    photos += [Path(wrapper, val, respell(name), "b.jpg") for name in classes[:in_val]]
    litter = [Path(*photos[0].parent.parts[:depth], name) for depth, name in junk]
    found, findings = scan(photos + litter, tmp_path_factory.mktemp("layout"))
    assert {split: sorted(names) for split, names in found.items()} == {
        "train": sorted(classes),
        "val": sorted(classes[:in_val]),
    }
    assert findings == Findings()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("bus/1.jpg train/1.jpg", {"train": "bus train"}),
        ("bus/1.jpg car/1.jpg train/old/1.jpg", {"train": "bus car train"}),
        ("control/1.jpg test/1.jpg", {"train": "control test"}),
        ("train/a/1.jpg train/b/1.jpg test/b/1.jpg", {"train": "a b", "test": "b"}),
        ("a/1.jpg b/1.jpg val/b/1.jpg", {"train": "a b", "val": "b"}),
        pytest.param(
            "train/a/1.jpg train/A/1.jpg val/A/1.jpg",
            {"train": "A a", "val": "A"},
            marks=pytest.mark.posix("on Windows, a and A are one folder"),
        ),
        ("cat.1.jpg Cat.2.jpg dog.1.jpg dog.2.jpg", {"train": "Cat Cat dog dog"}),
        ("images/a_b_7.jpg images/a_b_8.jpg images/c2_1.jpg images/c2_2.jpg", {"train": "a_b a_b c2 c2"}),
        (["cat (1).jpg", "cat (2).jpg", "dog.1.jpg", "dog.1 - Copy.jpg"], {"train": "cat cat dog dog"}),
        ("train/a.1.jpg train/a.2.jpg train/b.1.jpg train/b.2.jpg val/b.3.jpg", {"train": "a a b b", "val": "b"}),
        ("images/a_1.jpg images/a_2.jpg images/b_1.jpg images/b_2.jpg annotations/x/a.png", {"train": "a a b b"}),
        ("images/a/1.jpg images/b/1.jpg meta/train.txt", {"train": "a b"}),
        ("cars_train/a/1.jpg cars_train/b/1.jpg val2017/b/1.jpg", {"train": "a b", "val": "b"}),
        ("bullet_train/1.jpg test_tube/1.jpg", {"train": "bullet_train test_tube"}),
        ("train/a/1.jpg train/b/1.jpg test/A1_1.jpg test/A1_2.jpg test/B7_1.jpg test/B7_2.jpg", {"train": "a b"}),
        ("x/a/1.jpg x/b/1.jpg preview.jpg", {"train": "a b"}),
        ("x/train/a/1.jpg x/train/b/1.jpg x/val/b/1.jpg preview.jpg", {"train": "a b", "val": "b"}),
    ],
)
def test_layouts(names, expected):
    assert {split: " ".join(found) for split, found in scan(names)[0].items()} == expected


@pytest.mark.parametrize("test", ["test/1.jpg", "test1/test1/1.jpg", "test/unknown/1.jpg", "test/IMG_1.jpg"])
@pytest.mark.parametrize("train", ["train/", ""])
def test_an_unlabelled_test_folder_is_left_out(train, test):
    found, findings = scan(f"{train}a/1.jpg {train}b/1.jpg {test}")
    assert found == {"train": ["a", "b"]}
    assert "no labels" in findings.left_out[0][1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/cat/1.jpg train/dog/1.jpg val/cat/1.jpg val/fox/1.jpg", "class fox is in data/val"),
        ("train/cat/1.jpg train/dog/1.jpg val/fox/1.jpg", "class fox is in data/val"),
        ("IMG_0001.jpg IMG_0002.jpg DSC_1.jpg DSC_2.jpg", "names such as DSC_1.jpg"),
        ("IMG_20240101_1.jpg IMG_20240101_2.jpg IMG_20240102_1.jpg IMG_20240102_2.jpg", "no class folders"),
        ("train/cat/1.jpg val/cat/1.jpg", "only one class, cat"),
        ("README.md", "holds no photos"),
        ("train/a/1.jpg train/b/1.jpg val/a/1.jpg valid/a/1.jpg", "both data/val and data/valid"),
        ("train/a/1.jpg train/b/1.jpg extra/1.jpg", "could be the training split, or a class"),
        ("a/1.jpg b/1.jpg pets/train/c/1.jpg pets/test/c/1.jpg", "--data-dir data/pets"),
    ],
)
def test_ambiguous_layouts_name_the_cause(names, message):
    with pytest.raises(UserError) as error:
        scan(names)
    assert message in slashed(error.value)


def test_empty_folders_and_other_files_are_reported():
    found, findings = scan("train/a/1.jpg train/a/1.xml train/a/2.XML train/b/notes.doc train/c/1.jpg val/c/1.jpg")
    assert found == {"train": ["a", "c"], "val": ["c"]}
    assert findings.other_files == {".xml": 2, ".doc": 1}
    assert findings.left_out == [(os.path.join("data", "train", "b"), "it holds no photos")]


@pytest.mark.posix("Windows has no pipes in folders, and its links take special rights")
def test_links_are_followed_but_not_in_circles_and_pipes_are_not_opened():
    touch(".", ["elsewhere/1.jpg", "data/a/1.jpg"])
    Path("data/b").symlink_to("../elsewhere")
    Path("data/a/loop").symlink_to("..")
    os.mkfifo("data/a/pipe.jpg")
    assert scan([])[0] == {"train": ["a", "b"]}


def test_photos_are_found_by_content():
    write("data", "a/download", "b/photo.jpg_large")
    assert scan([])[0] == {"train": ["a", "b"]}


def test_evaluation_matches_the_models_classes_by_name():
    touch("data", ["val/DOG/1.jpg", "train/cat/1.jpg"])
    model = Layout(["cat", "dog"], {})
    splits = scan_labelled_folder("data/val", model, Findings()).splits
    assert splits == {"test": [(os.path.join("data/val", "DOG", "1.jpg"), 1)]}
    with pytest.raises(UserError, match=r"such as data.val"):
        scan_labelled_folder("data", model, Findings())
