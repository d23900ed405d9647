import csv
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import history_in, photo, write

from quickvit import Classifier, UserError


@pytest.fixture
def best(trained):
    return trained / "weights/best.pth"


def test_infer_over_val_gives_what_training_logged(clone, trained, best):
    records = clone.run("infer", trained / "data/val", "--json", weights=best).records
    logged = max(history_in(best.parent), key=lambda row: (row["val_accuracy"], -row["val_loss"]))
    truth = [Path(record["path"]).parent.name for record in records]
    assert (
        np.mean([record["label"] == name for record, name in zip(records, truth, strict=True)])
        == logged["val_accuracy"]
    )
    assert records[0].keys() == {"path", "label", "probability", "probabilities", "labels", "unfamiliar"}

    logits = torch.tensor([list(record["probabilities"].values()) for record in records]).log()
    labels = torch.tensor([["bird", "cat", "dog"].index(name) for name in truth])
    loss = torch.nn.functional.cross_entropy(logits * torch.load(best)["temperature"], labels)
    assert loss == pytest.approx(logged["val_loss"], abs=2e-3)


def test_the_api_takes_paths_and_images_one_or_many(trained, best):
    classifier, path = Classifier.load(best, "cpu"), trained / "data/val/dog/0.jpg"
    one = classifier.predict(path)
    assert (one.label, one.path, one.top(1)) == ("dog", str(path), [("dog", one.probability)])
    assert sum(one.probabilities.values()) == pytest.approx(1)

    def closed_after_use():
        for _ in range(300):
            with Image.open(path) as image:
                yield image

    many = classifier.predict([str(path), photo(0)])[:1] + classifier.predict(closed_after_use())
    assert [result.probability for result in many] == pytest.approx([one.probability] * 301, abs=1e-5)
    assert classifier.predict([]) == []
    with pytest.raises(UserError, match=r"cannot read gone\.jpg: no such file"):
        classifier.predict("gone.jpg")


def test_an_unreadable_photo_gets_an_error_and_the_rest_go_on(clone, best):
    write("photos", "a.jpg", "c.jpg")
    Path("photos/b.jpg").touch()
    outcome = clone.run("infer", "photos", "--json", weights=best)
    assert outcome.status == 1
    assert ["label" in record for record in outcome.records] == [True, False, True]
    assert outcome.records[1] == {"path": str(Path("photos/b.jpg")), "error": "the file is empty"}
    text = clone.run("infer", "photos", weights=best, top_k=2)
    text.fails_with("b.jpg", "empty")
    assert text.out.count("%") == 4


def test_another_image_size(clone, trained, best):
    assert Classifier.load(best, image_size=24).predict(trained / "data/val/cat/0.jpg").label == "cat"
    clone.run("infer", "a.jpg", weights=best, image_size=22).fails_with("Use 20 or 24")


def test_names_stay_text_in_the_csv(clone, best):
    torch.save(torch.load(best) | {"classes": ["=1+1", "@猫", '-2,"x"']}, "hostile.pth")
    write(".", "=cmd().jpg")
    assert clone.run("infer", "=cmd().jpg", "+gone.jpg", weights="hostile.pth", csv="out.csv").status == 1
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        good, bad = csv.DictReader(file)
    assert (good["path"], bad["path"], bad["error"]) == ("'=cmd().jpg", "'+gone.jpg", "no such file or directory")
    assert {good["label"], good["label_2"], good["label_3"]} == {"'=1+1", "'@猫", '\'-2,"x"'}
    clone.run("infer", "a.jpg", weights=best, csv="=cmd().jpg").fails_with("would overwrite")


def test_each_photo_gets_its_own_attention_picture(clone, best):
    write("photos", "a/1.jpg", "b/1.jpg")
    clone.run("infer", "photos", weights=best, attention="last")
    clone.run("infer", "photos", "--rollout", weights=best, attention="all")
    pictures = [Image.open(path) for folder in ("last", "all") for path in Path(folder).iterdir()]
    assert len({picture.tobytes() for picture in pictures}) == 4
    clone.run("infer", "photos", weights=best, attention="photos/a")
    assert len(clone.run("infer", "photos", "--json", weights=best).records) == 2  # they are not taken for photos


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def flip_a_byte(best, path):
    content = bytearray(best.read_bytes())
    weights = torch.load(best)["model"]["head.weight"].numpy().tobytes()
    content[content.index(weights)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda best, path: None, "no checkpoint at"),
        (lambda best, path: path.touch(), "damaged"),
        (lambda best, path: path.write_bytes(best.read_bytes()[:9000]), "damaged"),
        (flip_a_byte, "damaged"),
        (lambda best, path: shutil.copy(best.with_name("samples.png"), path), "not a quickvit checkpoint"),
        (lambda best, path: torch.save(torch.load(best)["model"], path), "not a quickvit checkpoint"),
        (lambda best, path: torch.save(Trap(), path), "Python objects"),
        (lambda best, path: torch.save(torch.load(best) | {"format_version": 3}, path), "newer"),
        (lambda best, path: torch.save(torch.load(best) | {"model": {}}, path), "do not fit"),
        (lambda best, path: torch.save(torch.load(best) | {"architecture": {"registers": 4}}, path), "newer"),
    ],
)
def test_a_bad_checkpoint_is_named_for_what_it_is(clone, best, make, message):
    make(best, Path("bad.pth"))
    clone.run("infer", "a.jpg", weights="bad.pth").fails_with(message)
    assert not Path("sprung").exists()


def test_a_version_1_checkpoint_keeps_its_meaning():
    """Spelt out, with no help from the code that writes them. If this must change, the format needs a migration."""
    shapes = {"cls_token": (1, 1, 4), "pos_embed": (1, 5, 4), "patch_embed.proj.weight": (4, 3, 2, 2)}
    shapes |= {"patch_embed.proj.bias": (4,)}
    layers = {
        "norm1": (4,),
        "attn.qkv": (12, 4),
        "attn.proj": (4, 4),
        "norm2": (4,),
        "mlp.fc1": (16, 4),
        "mlp.fc2": (4, 16),
    }
    for name, shape in {**{f"blocks.0.{k}": v for k, v in layers.items()}, "norm": (4,), "head": (2, 4)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    weights = {
        name: (len(name) + torch.arange(np.prod(shape)) ** 2).sin().view(shape) for name, shape in shapes.items()
    }
    architecture = {"image_size": 4, "patch_size": 2, "embed_dim": 4, "depth": 1, "num_heads": 2}
    contents = {
        "format": "quickvit",
        "format_version": 1,
        "architecture": architecture | {"mlp_ratio": 4.0, "norm_eps": 1e-6, "layer_scale": False},
        "classes": ["a", "b"],
        "preprocessing": {
            "image_size": 4,
            "crop_fraction": 1.0,
            "value_range": None,
            "mean": (0.5,) * 3,
            "std": (0.25,) * 3,
        },
        "model": weights,
        "temperature": 2.0,
        "training": None,
    }
    torch.save(contents, "v1.pth")

    import timm

    reference = timm.models.VisionTransformer(4, 2, num_classes=2, embed_dim=4, depth=1, num_heads=2)
    reference.load_state_dict(weights)
    image = photo(0, (4, 4))
    logits = reference((torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25)
    ours = Classifier.load("v1.pth", "cpu").predict(image).probabilities
    assert list(ours.values()) == pytest.approx((logits[0] / 2).softmax(0).tolist(), abs=1e-5)


def test_decoding_in_processes_gives_the_same_answers_and_errors_in_order(trained, monkeypatch):
    monkeypatch.setattr("quickvit.inference.predictor.PHOTOS_TO_REPAY_FORKING", 40)
    photos = sorted(trained.glob("data/train/*/*"))
    photos.insert(35, Path("gone.jpg"))
    classifier = Classifier.load(trained / "weights/best.pth", "cpu")
    forked, threaded = (list(classifier.stream(photos, processes)) for processes in (True, False))
    assert "gone.jpg" in str(forked.pop(35)) and "gone.jpg" in str(threaded.pop(35))
    assert forked == threaded and len(forked) == 72


@pytest.mark.parametrize(
    ("small_bytes", "as_images", "forks"), [(10**6, False, True), (9, False, False), (10**6, True, False)]
)
def test_only_many_small_files_are_decoded_in_processes(trained, monkeypatch, small_bytes, as_images, forks):
    monkeypatch.setattr("quickvit.inference.predictor.PHOTOS_TO_REPAY_FORKING", 40)
    monkeypatch.setattr("quickvit.inference.predictor.SMALL_FILE_BYTES", small_bytes)
    asked = []
    monkeypatch.setattr(
        "quickvit.data.parallel._make_pool", lambda _, processes: asked.append(processes) or ThreadPoolExecutor(1)
    )
    photos = [photo(0, (8, 8)) if as_images else path for path in trained.glob("data/train/*/*")]
    assert len(list(Classifier.load(trained / "weights/best.pth", "cpu").stream(photos, processes=True))) == 72
    assert asked == [forks]
