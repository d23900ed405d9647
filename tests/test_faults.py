"""A closed pipe loses no file, and a fault of the machine is reported as what it is."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import Outcome, snapshot

from quickvit.training.loop import Updater


@pytest.fixture
def weights(trained):
    shutil.copytree(trained / "weights", "weights")
    return Path("weights")


def status_with_no_reader(clone, *args):
    """As after `2>&1 | head`, once head has left."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        return subprocess.run([sys.executable, "-u", *clone.argv(*args)], stdout=pipe, stderr=pipe).returncode


def test_train_writes_its_files_into_a_closed_pipe(clone, data):
    assert status_with_no_reader(clone, "train") == 0
    assert {"best.pth", "results.json", "report.html"} <= set(os.listdir("weights"))


def test_nothing_is_printed_after_a_runs_last_line(clone, data):
    assert "report.html" in clone.launch([], "train").err.splitlines()[-1]


def test_infer_and_evaluate_write_their_files_into_a_closed_pipe(clone, data, weights):
    assert status_with_no_reader(clone, "infer", "data/val", "--csv", "a.csv", "--attention", "maps") == 0
    assert len(Path("a.csv").read_text().splitlines()) == 11 and len(os.listdir("maps")) == 10
    assert status_with_no_reader(clone, "tools", "evaluate", "data/val") == 0
    assert (weights / "evaluation.html").exists()
    assert status_with_no_reader(clone, "infer", "data/val") == 1  # with nothing to write, it stops early


@pytest.mark.parametrize("allocate", [lambda: bytearray(2**60), lambda: torch.empty(2**58)], ids=["python", "torch"])
@pytest.mark.parametrize(
    ("owner", "name", "words"),
    [(torch, "load", "read weights/last.pth"), (torch, "save", "save weights/"), (Updater, "update", "")],
)
def test_a_lack_of_memory(clone, trained, weights, monkeypatch, allocate, owner, name, words):
    monkeypatch.setattr(owner, name, lambda *args, **options: allocate())
    clone.run("train", "--resume", data_dir=trained / "data", epochs=4).fails_with("out of memory (RAM)", words)


def launch(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert ".partial" not in done.stderr
    return Outcome(done.returncode, done.stdout, done.stderr)


@pytest.mark.posix("Windows cannot limit a file's size")
def test_a_write_that_breaks_off_inside_torch_gives_the_systems_reason(weights):
    import resource

    before = snapshot(weights)
    code = (
        "import pathlib, torch; from quickvit.commands.console import run_script; import quickvit.tensor_files as t;"
        "run_script(lambda: t.write_tensors(pathlib.Path('weights/best.pth'), {'a': torch.ones(99999)}))"
    )
    launch(
        [sys.executable, "-B", "-c", code],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    ).fails_with("could not save weights/best.pth: File too large")
    assert snapshot(weights) == before


def test_a_full_disk_names_the_users_file(clone, data, weights, monkeypatch):
    def run_out(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", run_out)
    clone.run("infer", data, csv="a.csv").fails_with("could not save a.csv: No space left", "Free some space")
    clone.run("infer", data, attention="maps").fails_with("maps/0.attention.png: No space left")
    assert not list(Path().rglob("*.partial"))


@pytest.mark.posix("Windows gives another reason")
def test_a_file_in_the_place_of_a_folder(clone, data, weights):
    clone.run("infer", data, csv="weights/best.pth/a.csv").fails_with("save weights/best.pth/a.csv: Not a directory")


@pytest.mark.posix("chmod sets no permissions on Windows")
@pytest.mark.parametrize(
    ("path", "mode", "args", "words"),
    [
        ("weights", 0o555, ["tools", "evaluate", "data/val"], "save weights/evaluation.html"),
        ("weights/best.pth", 0, ["infer", "data/val"], "read weights/best.pth"),
    ],
)
def test_missing_permissions(clone, trained, weights, path, mode, args, words):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root may read and write anything")
    Path("data").symlink_to(trained / "data")
    os.chmod(path, mode)
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    launch([*as_a_user, sys.executable, *clone.argv(*args)]).fails_with(f"{words}: Permission denied", "permissions")
