import contextlib
import io
import os
import runpy
import shutil
import subprocess
import sys

import hypothesis
import pytest
import torch
from support import PINNED, REPO, TORCHRUN, Outcome, write_set

from quickvit.data.dataset import load_datasets
from quickvit.data.preprocess import View
from quickvit.settings import load_settings

hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")
os.environ["HF_HUB_ETAG_TIMEOUT"] = "10"  # for the tests' own hub; a machine may set one too long for a socket
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and one thread adds up in one order
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if (marker := item.get_closest_marker("posix")) and os.name != "posix":
        pytest.skip(marker.args[0])


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Clone:
    """The real scripts, beside a config.py of pinned settings and the real presets."""

    def __init__(self, folder):
        self.folder = folder
        for script in ("train.py", "infer.py", "tools.py"):
            shutil.copy(REPO / script, folder)
        shutil.copytree(REPO / "src", folder / "src")  # on Windows, a link takes special rights
        values = PINNED | {"presets": runpy.run_path(str(REPO / "config.py"))["presets"]}
        (folder / "config.py").write_text("".join(f"{name} = {value!r}\n" for name, value in values.items()))

    def settings(self, preset=None, config_file=None, **flags):
        return load_settings(self.folder / "config.py", preset, config_file, flags)

    def argv(self, script, *args, **flags):
        options = [part for name, value in flags.items() for part in (f"--{name.replace('_', '-')}", value)]
        return [str(part) for part in (self.folder / f"{script}.py", *args, *options)]

    def run(self, script, *args, **flags):
        """In this process, which saves importing torch each time."""
        out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
        with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            patch.setattr(sys, "argv", self.argv(script, *args, **flags))
            with pytest.raises(SystemExit) as stop:
                runpy.run_path(sys.argv[0], run_name="__main__")
        out.seek(0)
        return Outcome(stop.value.code, out.read(), err.getvalue())

    def train(self, *args, **flags):
        outcome = self.run("train", *args, **flags)
        assert outcome.status == 0, outcome.err
        return outcome

    def launch(self, python_args, script, *args, **flags):
        if python_args == TORCHRUN and os.name != "posix":
            pytest.skip("torchrun is for Linux")
        command = [sys.executable, *python_args, *self.argv(script, *args, **flags)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
        return Outcome(done.returncode, done.stdout, done.stderr)


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    return Clone(tmp_path_factory.mktemp("clone"))


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the charts takes longer than training these models."""
    monkeypatch.setattr("quickvit.commands.train.write_report", lambda *args: None)


@pytest.fixture
def data(tmp_path):
    return write_set(tmp_path / "data")


@pytest.fixture(scope="session")
def load(clone):
    def load(folder="data", seed=0, **flags):
        settings = clone.settings(data_dir=str(folder), **flags)
        return load_datasets(settings.data, View(16, settings.view.crop_fraction), seed)

    return load


@pytest.fixture(scope="session")
def trained(clone, tmp_path_factory):
    """A folder with data/ and a finished run in weights/. Do not change it."""
    folder = tmp_path_factory.mktemp("trained")
    write_set(folder / "data", ("bird", "cat", "dog"), train=24, val=9, test=4)
    clone.train(data_dir=folder / "data", output_dir=folder / "weights", epochs=3)
    return folder


@pytest.fixture(scope="session")
def exported_model(clone, trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "model.onnx"
    assert clone.run("tools", "export", weights=trained / "weights/best.pth", out=out).status == 0
    return out


@pytest.fixture
def quick_timing(monkeypatch):
    monkeypatch.setattr("quickvit.analysis.speed.TURN_SECONDS", 0)
