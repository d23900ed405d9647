import hashlib
import json
import os
import pickle
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import snapshot, write
from torchvision import datasets

from quickvit.datasets import demo

CIFAR_PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8)


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


def put(name, content):
    Path("site", name).parent.mkdir(parents=True, exist_ok=True)
    Path("site", name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture
def site(monkeypatch):
    """Small archives in the real layouts, on loopback, in place of every real address."""
    write("site/images", "Abyssinian_1.jpg", "Abyssinian_2.jpg", "great_pyrenees_1.jpg", "great_pyrenees_2.jpg")
    for split, number in (("trainval", 1), ("test", 2)):
        put(f"annotations/{split}.txt", f"Abyssinian_{number} 1 1 1\ngreat_pyrenees_{number} 2 2 1\n")
    for number, split in enumerate(("train", "val", "test")):
        write("site", *(f"{top}/images/{name}/{number}.jpg" for top in ("food-101", "dtd") for name in "ab"))
        put(f"food-101/meta/{split}.json", json.dumps({name: [f"{name}/{number}"] for name in "ba"}))
        put(f"dtd/labels/{split}1.txt", f"a/{number}.jpg\nb/{number}.jpg\n")
        put(f"cifar-100-python/{split}", pickle.dumps({"data": CIFAR_PIXELS.reshape(2, -1), "fine_labels": [1, 0]}))
    put("cifar-100-python/meta", pickle.dumps({"fine_label_names": ["bus", "train"]}))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="site")) as server:

        def archive(name):
            path = shutil.make_archive(f"site/{name}", "gztar", "site", name)
            return f"http://127.0.0.1:{server.server_port}/{name}.tar.gz", md5(path)

        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.OxfordIIITPet, "_RESOURCES", [archive("images"), archive("annotations")])
        cifar = dict(zip(("url", "tgz_md5"), archive("cifar-100-python"), strict=True))
        cifar |= {f"{split}_list": [[split, md5(f"site/cifar-100-python/{split}")]] for split in ("train", "test")}
        cifar["meta"] = datasets.CIFAR100.meta | {"md5": md5("site/cifar-100-python/meta")}
        for kind, values in {
            datasets.Food101: dict(zip(("_URL", "_MD5"), archive("food-101"), strict=True)),
            datasets.DTD: dict(zip(("_URL", "_MD5"), archive("dtd"), strict=True)),
            datasets.CIFAR100: cifar,
        }.items():
            for name, value in values.items():
                monkeypatch.setattr(kind, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "count", "file", "origin"),
    [
        ("pets", 4, "test/Great Pyrenees/great_pyrenees_2.jpg", "images/great_pyrenees_2.jpg"),
        ("pets-cat-dog", 4, "train/cat/Abyssinian_1.jpg", "images/Abyssinian_1.jpg"),
        ("food101", 4, "test/b/2.jpg", "food-101/images/b/2.jpg"),
        ("dtd", 6, "val/a/1.jpg", "dtd/images/a/1.jpg"),
    ],
)
def test_a_set_is_laid_out_as_class_folders(clone, site, name, count, file, origin):
    assert clone.run("tools", "download", name).out == f"data{os.sep}{name}\n"
    assert [path.name for path in Path("data").iterdir()] == [name]
    assert len(list(Path("data", name).glob("*/*/*"))) == count
    assert md5(f"data/{name}/{file}") == md5(f"site/{origin}")
    assert "already holds" in clone.run("tools", "download", name).err


def test_cifar_is_laid_out_without_loss(clone, site):
    clone.run("tools", "download", "cifar100", out="cifar")
    np.testing.assert_array_equal(Image.open("cifar/train/train/0.png"), CIFAR_PIXELS[0].transpose(1, 2, 0))


def test_failures_leave_nothing_and_touch_nothing(clone, site, data):
    before = snapshot(data)
    put("dtd.tar.gz", "cut short")
    clone.run("tools", "download", "dtd").fails_with("could not fetch dtd")
    clone.run("tools", "download", "pets", out="data").fails_with("not empty")
    clone.run("tools", "download", "pet").fails_with("Did you mean pets")
    assert snapshot(data) == before


def test_the_demo_keeps_to_its_own_folders(clone, monkeypatch):
    monkeypatch.setattr(demo, "PHOTOS_A_CLASS", {"train": 12, "val": 3, "test": 1})
    assert "synthetic" in clone.run("tools", "download", "demo").err
    assert "Left out" not in clone.train(preset="demo", epochs=1).err
    assert clone.run("infer", "demo/data/test/cat/synthetic-0.jpg", weights="demo/weights/best.pth").status == 0
    assert [path.name for path in Path().iterdir()] == ["demo"]
