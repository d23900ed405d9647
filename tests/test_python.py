"""The Python API, as a notebook or a web server uses it."""

import io
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import REPO, assert_close_runs, history_in

import quickvit
from quickvit import Classifier, UserError
from quickvit.checkpoint import Checkpoint
from quickvit.data import parallel


@pytest.fixture(scope="module")
def classifier(trained):
    return Classifier.load(trained / "weights/best.pth", "cpu")


@pytest.fixture
def cat(trained):
    return trained / "data/val/cat/0.jpg"


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def test_every_form_of_a_photo_gets_the_answer_of_its_path(classifier, cat):
    contents, array = cat.read_bytes(), np.asarray(Image.open(cat))
    (just_written := io.BytesIO()).write(contents)
    with open(cat, "rb") as file:
        forms = [contents, bytearray(contents), memoryview(contents), just_written, Pipe(contents), file, array]
        forms += [array.astype(np.uint16) * 257, array / 255, np.dstack([array, np.full_like(array[..., 0], 255)])]
        for form in forms:
            answer = classifier.predict(form)
            assert answer.probabilities == classifier.predict(cat).probabilities and answer.path is None
        assert not file.closed and just_written.tell() == len(contents)
        assert [answer.label for answer in classifier.predict([contents, file, array, cat])] == ["cat"] * 4
    assert len(classifier.predict(np.stack([array] * 3))) == 3
    assert [answer.path for answer in classifier.predict(np.array([str(cat)]))] == [str(cat)]


def test_a_deep_grey_array_is_read_like_its_tiff(classifier):
    values = np.random.default_rng(0).integers(0, 65536, (30, 40), np.uint16)
    tifffile.imwrite("a.tif", values)
    assert classifier.predict(values).probabilities == classifier.predict("a.tif").probabilities


def test_a_buffer_that_is_reused_for_each_frame(classifier, trained):
    photos = [trained / f"data/val/{name}/0.jpg" for name in classifier.classes]

    def frames():
        buffer = np.zeros((40, 48, 3), np.uint8)
        for photo in photos:
            buffer[:] = Image.open(photo)
            yield buffer

    assert [answer.label for answer in classifier.predict(frames())] == classifier.classes


@pytest.mark.parametrize(
    ("photo", "words"),
    [
        (b"", "cannot read the photo: the file is empty"),
        (io.BytesIO(), "the file is empty"),
        (b"private words", "cannot read the photo: it is not an image"),
        (io.StringIO("a"), '"rb"'),
        (np.zeros((3, 40, 48), np.uint8), r"its shape is \(3, 40, 48\)"),
        (np.zeros((0, 4, 3), np.uint8), "its shape is"),
        (np.zeros((1, 1_000_001), np.uint8), "1,000,000 pixels a side"),
        ([None], "a NoneType is no photo"),
        (np.full((40, 48, 3), 200, np.uint16), "no known white"),
        (np.full((40, 48, 3), 200.0), "floats from 0 to 1"),
        (np.full((40, 48, 3), 200, np.int64), "int64 values have no known white"),
    ],
)
def test_what_is_no_photo_is_an_error(classifier, photo, words):
    with pytest.raises(UserError, match=words):
        classifier.predict(photo)


def test_embed_gives_what_the_head_reads(classifier, trained):
    photos, checkpoint = sorted(trained.glob("data/val/*/*")), Checkpoint.load(trained / "weights/best.pth")
    features = classifier.embed(photos)
    logits = torch.from_numpy(features) @ checkpoint.model["head.weight"].T + checkpoint.model["head.bias"]
    expected = [list(answer.probabilities.values()) for answer in classifier.predict(photos)]
    np.testing.assert_allclose((logits / checkpoint.temperature).softmax(dim=1), expected, atol=1e-5)
    np.testing.assert_allclose(classifier.embed(photos[3].read_bytes()), features[3], atol=1e-5)
    assert classifier.embed([]).shape == (0, 16) and features.dtype == np.float32
    with pytest.raises(UserError, match=r"gone\.jpg"):
        classifier.embed([photos[0], "gone.jpg"])


def test_an_onnx_classifier_is_pickled_and_takes_its_share_of_the_cores(exported_model, cat, monkeypatch):
    monkeypatch.setattr(parallel, "core_count", lambda: 8)
    classifier = Classifier.load(exported_model)
    for asked, threads in (("3", 3), ("64", 8), ("", 8)):
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        copy = pickle.loads(pickle.dumps(classifier))
        assert copy.engine.session.get_session_options().intra_op_num_threads == threads
        assert copy.predict(cat).probabilities == pytest.approx(classifier.predict(cat).probabilities)
    with pytest.raises(UserError, match=r"\.pth"):
        classifier.embed(cat)


@pytest.mark.usefixtures("no_report")
def test_train_is_the_script_and_can_be_called_again(clone, data, monkeypatch):
    monkeypatch.setattr("quickvit.commands.from_python.SCRIPTS", clone.folder)
    clone.train(output_dir="script", epochs=3, flip=False, exclude="1.jpg;2.jpg")
    before = (list(sys.path), torch.get_rng_state().tolist())
    first = quickvit.train(data_dir=data, epochs=3, flip=False, exclude=["1.jpg", "2.jpg"], pretrained=None)
    assert (sys.path, torch.get_rng_state().tolist()) == before
    assert_close_runs("weights", "script", tolerance=0)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(quickvit.train, resume=True, epochs=4).result()
    assert len(history_in("weights")) == 4
    second = quickvit.train(embed_dim=8)
    assert [each.embed("data/val/cat/0.jpg").shape for each in (first, second)] == [(16,), (8,)]


def test_train_names_a_mistake(clone, monkeypatch):
    monkeypatch.setattr("quickvit.commands.from_python.SCRIPTS", clone.folder)
    with pytest.raises(UserError, match=r"train\(\) sets epoch, which is not a setting. Did you mean epochs"):
        quickvit.train(epoch=3)
    with pytest.raises(UserError, match="nowhere"):
        quickvit.train(data_dir="nowhere")


UNDISTURBED = """
import gc, logging, os, signal, sys, warnings
import numpy, torch, tqdm
from PIL import Image, ImageFile, PngImagePlugin

def state():
    pillow = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK
    python = list(sys.path), dict(os.environ), list(warnings.filters), gc.isenabled(), sys.stdout, logging.root.level
    pytorch = torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()
    return pillow, python, pytorch, signal.getsignal(signal.SIGINT)

Image.MAX_IMAGE_PIXELS = 100  # so the photo is over the program's own limit
before = state()
import quickvit
assert state() == before
print(quickvit.Classifier.load(sys.argv[1], "cpu").predict(sys.argv[2]).label)
assert state() == before
"""


def test_importing_and_predicting_leave_the_process_as_it_was(trained, cat):
    command = [sys.executable, "-c", UNDISTURBED, trained / "weights/best.pth", cat]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(REPO / "src")})
    assert (done.returncode, done.stdout) == (0, "cat\n"), done.stderr


def test_a_tiff_that_pillow_checks_again_as_it_loads(classifier, cat, monkeypatch):
    Image.open(cat).save("a.tif", compression="tiff_lzw")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert classifier.predict(Path("a.tif")).label == "cat" and Image.MAX_IMAGE_PIXELS == 100
