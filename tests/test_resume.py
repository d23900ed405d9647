import errno
import multiprocessing
import random
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support import SPEEDRUN, history_in, snapshot, weights_in, write_set

from quickvit.checkpoint import Checkpoint
from quickvit.training.execution import Execution

pytestmark = pytest.mark.usefixtures("no_report")
RANDOM_RECIPE = {"dropout": 0.1, "drop_path": 0.1, "patch_dropout": 0.25, "epochs": 3, "batch_size": 4}


def assert_same_run(folder, other):
    for name in ("last.pth", "best.pth"):
        torch.testing.assert_close(weights_in(f"{folder}/{name}"), weights_in(f"{other}/{name}"), atol=0, rtol=0)
    for row, expected in zip(history_in(folder), history_in(other), strict=True):
        assert row | {"images_per_second": 0} == pytest.approx(expected | {"images_per_second": 0})


@pytest.mark.parametrize(
    ("number", "update", "recipe"),
    [(signal.SIGINT, 11, {}), (signal.SIGTERM, 8, {}), (signal.SIGTERM, 24, {}), (signal.SIGINT, 11, SPEEDRUN)],
)
def test_a_signal_saves_and_a_bare_resume_ends_the_same(clone, data, monkeypatch, number, update, recipe):
    clone.train(output_dir="unbroken", **RANDOM_RECIPE, **recipe)
    calls = iter(range(1, 100))

    def interrupted(execution, *args, call=Execution.__call__):
        if next(calls) == update:
            signal.raise_signal(number)
        return call(execution, *args)

    monkeypatch.setattr(Execution, "__call__", interrupted)
    stopped = clone.run("train", **RANDOM_RECIPE, **recipe)
    assert stopped.status == 130 and "--resume" in stopped.err
    clone.train("--resume")
    assert next(calls) == 25  # no update was repeated
    assert_same_run("weights", "unbroken")


@pytest.mark.posix("Windows has no fork server, so each run would import torch")
def test_twenty_kills_lose_nothing(clone, data):
    """Saving after every update, a run spends most of its time inside a save."""
    recipe = RANDOM_RECIPE | {"epochs": 16, "save_minutes": 0}
    started = time.monotonic()
    clone.train(output_dir="unbroken", **recipe)
    stretch = (time.monotonic() - started) / 25
    rng, last, kills = random.Random(0), Path("weights/last.pth"), 0
    context = multiprocessing.get_context("forkserver")  # a plain fork of this threaded process can deadlock
    context.set_forkserver_preload(["torch", "torch._dynamo", "torchvision", "hypothesis", "pytest"])
    for _ in range(20):
        before = last.stat().st_mtime_ns if last.exists() else None
        run = context.Process(target=clone.train, args=["--resume"] * bool(before), kwargs=recipe)
        run.start()
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and (last.stat().st_mtime_ns if last.exists() else None) == before:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, stretch))
        run.kill()
        run.join()
        assert run.exitcode in (0, -signal.SIGKILL)
        kills += run.exitcode != 0
        assert all(Checkpoint.load(path).build_model() for path in Path("weights").glob("*.pth"))
    assert kills >= 10
    clone.train("--resume")
    assert_same_run("weights", "unbroken")


def test_resume_refuses_another_model_or_other_classes_by_name(clone, data):
    clone.train()
    before = snapshot("weights")
    clone.run("train", "--resume", depth=3).fails_with("depth", "2", "3")
    write_set(data, ["fox"])
    clone.run("train", "--resume").fails_with("classes", "fox")
    assert snapshot("weights") == before


def test_a_finished_run_can_be_made_longer(clone, data):
    clone.train()
    assert "epochs changed from 2 to 4" in clone.train("--resume", epochs=4).err
    assert [row["epoch"] for row in history_in("weights")] == [1, 2, 3, 4]
    assert "has finished" in clone.train("--resume").err
    clone.run("train", "--resume", epochs=3).fails_with("4 are already done")
    data.rename("moved")
    clone.run("train", "--resume").fails_with(f"used --data-dir {data}")


def test_a_full_disk_leaves_the_checkpoints_whole(clone, data, monkeypatch):
    clone.train()
    before = snapshot("weights")

    def run_out(contents, file):
        file.write(b"PK half a checkpoint")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", run_out)
    clone.run("train", "--resume", epochs=3).fails_with("No space left", "last.pth")
    assert snapshot("weights") == before


def test_a_second_run_into_the_same_folder_is_refused(clone, data):
    Path("weights").mkdir()
    with FileLock("weights/.lock"):
        clone.launch([], "train").fails_with("another run is writing to weights")
    assert not snapshot("weights")


def test_resume_takes_edits_to_a_copied_config(clone, data):
    text = (clone.folder / "config.py").read_text()
    for epochs, resume in ((1, []), (3, ["--resume"])):
        Path("mine.py").write_text(f"{text}epochs = {epochs}\n")
        clone.train(*resume, config="mine.py")
    assert len(history_in("weights")) == 3


def test_naming_the_preset_again_keeps_the_runs_flags(clone, data):
    clone.train(preset="reference", epochs=1, image_size=16)
    assert "changed" not in clone.train("--resume", preset="reference").err


def test_resume_replaces_a_missing_best(clone, data):
    clone.train()
    Path("weights/best.pth").unlink()
    assert "best.pth is gone" in clone.train("--resume").err
    torch.testing.assert_close(weights_in("weights/best.pth"), weights_in("weights/last.pth"))


def test_training_goes_on_while_the_disk_is_busy_and_the_newest_state_is_written(clone, data, monkeypatch):
    clone.train(epochs=5, output_dir="unbroken")
    has_trained, saves = threading.Event(), []

    def slow_save(contents, file, save=torch.save):
        saves.append(Path(file.name).name)
        assert len(saves) == 1 or has_trained.wait(60)  # the first save is made before any training
        save(contents, file)

    monkeypatch.setattr(torch, "save", slow_save)
    monkeypatch.setattr(Execution, "__exit__", lambda *_: has_trained.set())
    clone.train(epochs=5)
    # The very last adds the limits for unfamiliar photos.
    assert len(saves) <= 6 and saves[-3:] == [".best.pth.partial", ".last.pth.partial", ".best.pth.partial"]
    assert_same_run("weights", "unbroken")


def test_a_best_that_could_not_be_written_keeps_last_from_naming_it(clone, data, monkeypatch):
    def no_room_for_best(contents, file, save=torch.save):
        if "best" in Path(file.name).name:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(contents, file)

    monkeypatch.setattr(torch, "save", no_room_for_best)
    clone.run("train").fails_with("No space left", "best.pth")
    assert Checkpoint.load(Path("weights/last.pth")).training["progress"]["best"] == []


def test_a_damaged_best_is_dealt_with_before_training(clone, data):
    clone.train()
    Path("weights/best.pth").write_bytes(cut := Path("weights/best.pth").read_bytes()[:500])
    said = clone.train("--resume", epochs=3).err
    assert said.index("best.pth cannot be used") < said.index("epoch 3/3")
    assert Checkpoint.load(Path("weights/best.pth")) and Path("weights/best.pth.unreadable").read_bytes() == cut


def test_the_run_and_whoever_loads_an_older_export_are_told(clone, data):
    clone.train(epochs=1)
    assert clone.run("tools", "export").status == 0
    assert "older" not in clone.run("infer", "data/val", weights="weights/model.onnx").err
    assert "older" not in clone.train("--resume").err
    assert "model.onnx is now older" in clone.train("--resume", epochs=6).err
    assert "model.onnx is older than" in clone.run("infer", "data/val", weights="weights/model.onnx").err
