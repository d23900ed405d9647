"""Folders that hold more than photos in classes: masks, a project's own files, and what the user excludes."""

import json
from pathlib import Path

import pytest
from PIL import Image, ImageDraw
from support import photo, write, write_set

from quickvit.data.findings import Findings
from quickvit.data.scan import masks
from quickvit.data.scan.layout import ScanOptions
from quickvit.data.scan.sources import scan_training_folder
from quickvit.messages import UserError

pytestmark = pytest.mark.usefixtures("no_report")


def draw(root, *names, size=(48, 40)):
    """A white blob on black at each name."""
    for number, name in enumerate(names):
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        ImageDraw.Draw(mask := Image.new("L", size)).ellipse((5, 5, 10 + number % 9, 14), 255)
        mask.save(Path(root, name), quality=95)


def names(template, count=3, classes="ab"):
    return [template.format(c=name, n=number) for name in classes for number in range(count)]


def scan(*exclude, root="data"):
    """The photos that count, and those left out with their reasons, each from the root down."""
    layout = scan_training_folder(root, findings := Findings(), ScanOptions(exclude))
    kept = {Path(path).relative_to(root).as_posix() for split in layout.splits.values() for path, _ in split}
    return kept, {Path(path).relative_to(root).as_posix(): why for path, why in findings.left_out_photos()}


@pytest.mark.parametrize(
    ("photos", "their_masks"),
    [
        ("{c}/Imgs/{n}.jpg", "{c}/Imgs/{n}.png"),
        ("{c}/{n}.tif", "{c}/{n}.png"),
        ("{c}/{n}.png", "{c}/{n}_mask.png"),
        ("{c}/{n}.jpg", "{c}/{n}-Mask.jpg"),
        ("{c}/{c} ({n}).png", "{c}/{c} ({n})_mask_1.png"),
        ("{c}/ISIC_{n}.jpg", "{c}/ISIC_{n}_segmentation.png"),
        ("{c}/image_{n}.jpg", "{c}/mask_{n}.png"),
        ("{c}/case{n}/image.jpg", "{c}/case{n}/mask.png"),
        ("{c}/{n}.jpg", "{c}/masks/{n}.png"),
        ("{c}/images/{n}.jpg", "{c}/ground_truth/{n}_gt.bmp"),
        ("{c}/{c}{n}.jpg", "masks/{c}{n}.png"),
        ("{c}/{n}.jpg", "{c} GT/{n}.png"),
        ("{c}{c}_{n}.jpg", "{c}{c}_{n}.png"),
    ],
)
def test_masks_are_left_out(photos, their_masks):
    write("data", *names(photos))
    draw("data", *names(their_masks))
    assert scan() == (set(names(photos)), dict.fromkeys(names(their_masks), "it is a mask, not a photo"))


@pytest.mark.parametrize(
    ("first", "second", "make_first", "make_second"),
    [
        ("{c}/{n}.jpg", "{c}/{n}.png", write, write),
        ("{c}/{n}.jpg", "{c}/{n}_mask.jpg", write, write),  # the same face, with a mask on
        ("bare/{c}{n}.jpg", "mask/{c}{n}.jpg", write, write),
        ("{c}/{n}.jpg", "{c}/{n}.png", draw, draw),
        ("{c}/{n}.jpg", "{c}/label_{c}_{n}.png", write, draw),
        ("{c}/{n}.jpg", "{c}/{n}.png", write, lambda *args: draw(*args, size=(40, 40))),
    ],
)
def test_pictures_that_only_have_a_masks_name_are_kept(first, second, make_first, make_second):
    make_first("data", *names(first))
    make_second("data", *names(second))
    assert scan() == ({*names(first), *names(second)}, {})


def test_a_photo_among_many_masks_is_kept_and_few_files_are_opened(monkeypatch):
    write("data", *names("{c}/{n}.jpg", 100))
    draw("data", *names("{c}/{n}.png", 100))
    photo(0).save("data/b/57.png")
    opened = []
    monkeypatch.setattr(masks, "open_image", lambda path: opened.append(path) or Image.open(path))
    assert scan()[0] == {*names("{c}/{n}.jpg", 100), "b/57.png"}
    assert len(opened) < 50


def test_no_script_takes_masks_for_photos_and_they_hide_no_other_finding(clone, data):
    draw(data, *names("train/{c}/{n}.png", 15, ["cat", "dog"]), *names("val/{c}/{n}.png", 5, ["cat", "dog"]))
    (data / "train/dog/empty.jpg").touch()
    said = clone.train().err
    assert "30      10  in all" in said and "and 39 more: it is a mask" in said and "empty.jpg" in said
    assert Path("weights/data.txt").read_text().count("it is a mask") == 40
    assert "10 photos in" in clone.run("tools", "evaluate", "data/val").err
    outcome = clone.run("infer", "data/val", "data/val/cat/0.png", "--json")
    assert len(outcome.records) == 11 and "Masks left out: 10" in outcome.err


@pytest.mark.parametrize(
    ("photos", "files", "remedy"),
    [
        ("IMAGES/{c}{c}_{n}.jpg Workflow_Images/flow.jpg Validation_Images/aa_1.jpg", "", "--data-dir data/IMAGES;"),
        ("src/set/images/{c}{n}.jpg doc/images/overview.jpg", "", "--data-dir data/src/set/images;"),
        ("leaves/{c}/{n}.jpg assets/logo.png", "README.md", "--data-dir data/leaves;"),
        ("leaves/{c}/{n}.jpg paper/1.png", "train.py", "--data-dir data/leaves;"),
        ("{c}/{n}.jpg docs/1.png", "LICENSE", "--exclude docs;"),
        ("x/set/train/{c}/{n}.jpg x/set/val/a/1.jpg y/{n}.jpg", "", "--data-dir data/x/set."),
    ],
)
def test_a_repositorys_root_names_the_likely_folder(clone, photos, files, remedy):
    write("data", *{name for template in photos.split() for name in names(template, 10)})
    for name in files.split():
        Path("data", name).touch()
    clone.run("train").fails_with(remedy)
    assert not Path("weights").exists()


@pytest.mark.parametrize(
    ("common", "rare"), [("ok", "defect"), ("ok_images", "bad_images"), ("train/images", "train/doc")]
)
def test_a_rare_class_in_a_repository_trains(clone, common, rare):
    write("data", *names("{c}/{n}.jpg", 40, [common]), *names("{c}/{n}.jpg", 2, [rare]))
    for name in ("README.md", "train.py"):
        Path("data", name).touch()
    assert "in all 2 classes" in clone.train("--check").err


@pytest.mark.parametrize(
    ("classes", "template"),
    [
        ("invalid unsure valid", "{c}/{n}.jpg"),
        ("Control Test Treated", "{c}/{n}.jpg"),
        ("control test treated", "{c}/mouse-{c}-{n}/1.jpg"),
        ("exam quiz test", "{c}/{c}_{n}.jpg"),
        ("dev prod test", "train/{c}/{n}.jpg"),
    ],
)
def test_classes_with_the_names_of_splits(clone, classes, template):
    write("data", *names(template, 3, classes.split()))
    assert "in all 3 classes" in clone.train("--check").err


@pytest.mark.parametrize(("third", "template"), [("valid", "{c}/{n}.jpg"), ("test", "{c}/IMG_{n}.jpg")])
def test_a_folder_that_could_be_a_class_or_a_split_is_an_error(clone, third, template):
    write("data", *names(template, 3, ["a", "b", third]))
    clone.run("train").fails_with(f"data/{third} could be a class", f"--exclude {third}", "called train")
    assert len(scan(third)[0]) == 6


def test_evaluate_scores_one_classs_folder(clone, trained, monkeypatch):
    weights, folder = trained / "weights/best.pth", trained / "data/val/dog"
    labels = [record["label"] for record in clone.run("infer", folder, "--json", weights=weights).records]
    report = Path("report.html").resolve()
    monkeypatch.chdir(folder)
    for name in (f"{folder}/", "."):
        outcome = clone.run("tools", "evaluate", name, "--json", weights=weights, report=report)
        assert json.loads(outcome.out)["accuracy"] == pytest.approx(labels.count("dog") / 9)
        assert "counts as dog" in outcome.err


@pytest.mark.parametrize(
    ("pattern", "dropped"),
    [
        *((pattern, "b/old/1.jpg") for pattern in ("old", "b/old/", r".\b\old", "data/b/old", "*/old/*", "**/o?d")),
        ("*.png", "a/2.png"),
        ("c", "c/1.jpg"),
        ("c/*", "c/1.jpg"),
        ("x[1].jpg", "a/x[1].jpg"),
    ],
)
def test_exclude(pattern, dropped):
    write("data", *(photos := {"a/1.jpg", "a/2.png", "a/x[1].jpg", "b/1.jpg", "b/old/1.jpg", "c/1.jpg"}))
    assert scan(pattern) == (photos - {dropped}, {dropped: f"it matches --exclude {pattern}"})


def test_exclude_comes_before_the_layout_and_remarks_on_a_pattern_that_matches_nothing():
    write("data", *names("set/{c}/{n}.jpg"), "extra/deep/1.jpg")
    layout = scan_training_folder("data", findings := Findings(), ScanOptions(["extra", "deep", "*.gif"]))
    assert layout.classes == ["a", "b"]
    assert findings.left_out == [(str(Path("data/extra")), "it matches --exclude extra")]
    assert findings.remarks == ["--exclude *.gif matches no photo and no folder in data."]
    with pytest.raises(UserError, match=r"holds no photos after --exclude \*"):
        scan("*")


def test_every_photo_is_either_kept_or_left_out():
    write_set("data", train=2, val=1)
    write("data", "preview.jpg", "train/loose.jpg", "test/1.jpg", "extra/deep/1.jpg", "extra/2.jpg", "val/cat/x.jpg")
    draw("data", "train/cat/0.png", "test/1.png")
    Path("data/train/empty").mkdir()
    kept, left_out = scan("x.jpg")
    everything = [path.relative_to("data").as_posix() for path in Path("data").rglob("*.*")]
    assert sorted([*kept, *left_out]) == sorted(everything) and len(kept) == 6
    assert left_out["extra/deep/1.jpg"] == "it is not train, val or test"
