"""A card that is there but cannot be used. nvidia-smi and PyTorch's answers are made up."""

import subprocess

import onnxruntime
import pytest
import torch
from support import REPO

from quickvit import Classifier, UserError, devices
from quickvit.devices import choose_device

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def machine(monkeypatch):
    def make(smi, cuda, failure=None):
        def ask(command, **_):
            if smi is None:
                raise FileNotFoundError(command[0])
            return f"{smi}\n"

        def fail(index):
            raise RuntimeError(failure)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(subprocess, "check_output", ask)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(failure))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "set_device", fail)

    return make


@pytest.mark.parametrize(
    ("smi", "cuda", "failure", "words"),
    [
        ("NVIDIA GeForce RTX 4060, 581.29, 8.9", None, None, ["without CUDA", "RTX 4060", "whl/cu130"]),
        ("NVIDIA GeForce RTX 3060, 560.94, 8.6", None, None, ["without CUDA", "whl/cu126"]),
        ("Tesla T4, 535.104.05, 7.5", "13.0", None, ["driver 535.104 is too old", "whl/cu126"]),
        ("NVIDIA GeForce RTX 5090, 575.57.08, 12.0", "13.0", None, ["too old", "driver to 580", "whl/cu130"]),
        ("NVIDIA GeForce GTX 1080, 580.65.06, 6.1", "13.0", NO_KERNEL, ["cannot run on", "GTX 1080", "whl/cu126"]),
        ("NVIDIA GeForce RTX 5090, 580.65.06, 12.0", "12.6", NO_KERNEL, ["cannot run on", "whl/cu130"]),
        ("Tesla K80, 470.256.02, 3.7", "13.0", None, ["older than any"]),
        (None, "13.0", NO_KERNEL, ["no kernel image"]),
    ],
)
def test_the_cause_and_the_install_line_are_named(machine, capsys, smi, cuda, failure, words):
    machine(smi, cuda, failure)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(UserError) as error:
        choose_device("cuda")
    for said in (capsys.readouterr().err, str(error.value)):
        assert all(word in said for word in words), said


def test_no_card_and_a_hidden_card_need_no_explanation(machine, monkeypatch, capsys):
    machine(None, "13.0")
    assert choose_device("auto").type == "cpu"
    machine("Tesla T4, 580.65.06, 7.5", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu" and not capsys.readouterr().err


def test_a_card_that_another_program_has_filled_is_an_error(machine):
    machine("Tesla T4, 580.65.06, 7.5", "13.0", "CUDA error: out of memory")
    with pytest.raises(UserError, match="memory is full"):
        devices.choose_device("auto")


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA may really load")
def test_onnx_runtime_that_lists_cuda_but_cannot_load_it_says_cpu(clone, data, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    model = REPO / "tests/released/model.onnx"
    outcome = clone.run("infer", data / "val/cat/0.jpg", weights=model)
    assert outcome.status == 0 and "Running on cpu" in outcome.err and "could not start CUDA" in outcome.err
    with pytest.raises(UserError, match="onnxruntime-gpu"):
        Classifier.load(model, "cuda")
