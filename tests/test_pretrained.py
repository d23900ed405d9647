import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch
from backbones import LAYOUTS, MEAN, OWN_SHAPE, STD, VARIANTS, publish
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from support import Outcome, history_in, snapshot, weights_in, write_set

from quickvit import Classifier
from quickvit.model.vit import VisionTransformer
from quickvit.pretrained.sources import load_pretrained
from quickvit.transfer import head as probe

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        *((layout, "") for layout in (*LAYOUTS, *VARIANTS)),
        *(("timm-vit", file) for file in ("model.safetensors", "pytorch_model.bin")),
    ],
)
def test_each_layout_gives_its_librarys_features(layout, file):
    reference = publish(layout)
    start = load_pretrained(f"model/{file}")
    model = VisionTransformer(start.architecture, 2).eval()
    assert model.load_state_dict(start.model, strict=False) == (["head.weight", "head.bias"], [])
    images = torch.randn(2, 3, *[start.architecture.image_size] * 2)
    torch.testing.assert_close(model.features(images), reference(images), atol=1e-4, rtol=0)
    assert (start.preprocessing.mean, start.preprocessing.std) == (MEAN, STD)


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(name, value):
    weights = {key: tensor.clone() for key, tensor in load_file("model/model.safetensors").items()} | {name: value}
    save_file({key: tensor for key, tensor in weights.items() if tensor is not None}, "model/model.safetensors")


@pytest.mark.parametrize(
    ("layout", "spoil", "message"),
    [
        ("timm-vit", lambda: edit_config(architecture="resnet18"), "resnet18"),
        ("timm-vit", lambda: edit_config(architecture="vit_base_patch16_clip_224"), "clip"),
        ("timm-vit", lambda: edit_config(global_pool="map"), "map pooling"),
        ("timm-vit", lambda: edit_config(model_args={"act_layer": "relu"}), "act_layer"),
        ("timm-vit", lambda: edit_weights("dist_token", torch.zeros(1, 1, 24)), "dist_token"),
        ("timm-vit", lambda: edit_weights("blocks.1.norm2.bias", None), "blocks.1.norm2.bias"),
        ("timm-vit", lambda: edit_weights("norm.bias", torch.zeros(5)), "norm.bias"),
        ("timm-vit", lambda: os.truncate("model/model.safetensors", 9000), "damaged"),
        ("timm-vit", lambda: os.truncate("model/config.json", 20), "damaged"),
        ("hf-vit", lambda: edit_config(model_type="swin"), "swin"),
        ("hf-vit", lambda: edit_config(hidden_act="quick_gelu"), "quick_gelu"),
        ("hf-vit", lambda: os.remove("model/preprocessor_config.json"), "preprocessor_config.json"),
    ],
)
def test_anything_else_is_refused_by_name_before_any_output(clone, data, layout, spoil, message):
    publish(layout)
    spoil()
    clone.run("train", pretrained="model", **OWN_SHAPE).fails_with(message)
    assert not Path("weights").exists()


class Hub(BaseHTTPRequestHandler):
    """Serves the files in model/, once it has given each of the server's `failures`."""

    def do_HEAD(self):
        file = Path("model", self.path.rpartition("/")[2])
        status, code = (200, "") if file.is_file() else (404, "EntryNotFound")
        if self.server.failures:
            status, code = self.server.failures.pop()
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    publish("timm-vit")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.failures, address = [], f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_SYMLINKS": os.name != "posix",  # Wine says that it has made one, and has not
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RepoNotFound", "has no model some/model"),
        (401, "GatedRepo", "some/model is a gated model"),
        (403, "GatedRepo", "some/model is a gated model"),
        (429, "", "limiting your requests (429)"),
        (502, "", "server is failing (502)"),
    ],
)
def test_each_refusal_of_the_hub_has_its_own_cause(clone, hub, status, code, message):
    hub.failures = [(status, code)] * 50
    clone.run("train", pretrained="some/model").fails_with(message)
    assert not Path("weights").exists()


@pytest.mark.parametrize("status", [429, 502])
def test_a_passing_failure_of_the_hub_is_retried(hub, status):
    hub.failures = [(status, "")] * 4
    assert load_pretrained("some/model").architecture.depth == 2


def test_a_hub_model_with_no_weights_or_no_place_to_go(clone, hub):
    Path("hub").touch()
    clone.run("train", pretrained="some/model").fails_with("set HF_HUB_CACHE")
    for file in ("hub", "model/model.safetensors", "model/pytorch_model.bin"):
        os.remove(file)
    clone.run("train", pretrained="some/model").fails_with("holds no model.safetensors or pytorch_model.bin")


def test_no_network(clone, data):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = os.environ | {"HF_ENDPOINT": address, "HF_HOME": "hub", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, *clone.argv("train", pretrained="some/model")]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    Outcome(done.returncode, done.stdout, done.stderr).fails_with("Check the network")
    assert "Retrying" not in done.stderr and not Path("weights").exists()


@pytest.mark.parametrize("preset", ["probe", "finetune", "finetune-reference"])
@pytest.mark.parametrize("layout", ["timm-vit", "hf-dinov2"])
def test_every_preset_works_with_any_patch_size(clone, data, preset, layout):
    publish(layout)
    short = {"epochs": 1} if preset == "finetune-reference" else {}
    clone.train(preset=preset, pretrained="model", **OWN_SHAPE, **short)
    classifier = Classifier.load("weights/best.pth")
    assert classifier.engine.preprocessing.mean == MEAN
    assert preset == "finetune-reference" or classifier.predict(data / "val/dog/0.jpg").label == "dog"


def test_probe_trains_only_the_head_and_finetune_never_ends_worse(clone, data):
    publish("timm-vit")
    flags = {"pretrained": "model", "image_size": 64, **OWN_SHAPE}
    clone.train(preset="probe", output_dir="probe", **flags)
    fitted = weights_in("probe/best.pth")
    assert all(torch.equal(fitted[name], value) for name, value in load_pretrained("model").model.items())
    assert [(row["epoch"], row["val_accuracy"]) for row in history_in("probe")] == [(0, 1)]
    clone.train(preset="finetune", lr=1e-9, epochs=1, auto_tune=False, output_dir="softened", **flags)
    torch.testing.assert_close(weights_in("softened/last.pth")["head.weight"], fitted["head.weight"] / 4)
    clone.train(preset="finetune", lr=50, epochs=1, auto_tune=False, **flags)
    assert history_in("weights")[-1]["val_loss"] > history_in("weights")[0]["val_loss"]
    torch.testing.assert_close(weights_in("weights/best.pth"), fitted)


def test_the_linear_fit_equals_scikit_learns(monkeypatch):
    monkeypatch.setattr(probe, "PENALTIES", (3.0,))
    monkeypatch.setattr(probe, "fit_temperature", lambda *_: 1.0)
    monkeypatch.setattr(probe.Fitting, "best", lambda fitting, quick: fitting.regressions()[0])
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    features = 5 + 4 * (torch.randn(90, 6) + torch.eye(6)[labels])
    probe.fit_head(head := torch.nn.Linear(6, 3), (features, labels), (features, labels), balance_classes=False)
    scaled = (features - features.mean(0)) / features.std(0).mean()
    expected = LogisticRegression(C=1 / 3, tol=1e-8).fit(scaled, labels).predict_proba(scaled)
    assert head(features).softmax(1).detach().numpy() == pytest.approx(expected, abs=2e-3)


def test_our_own_checkpoint_as_pretrained(clone, trained):
    best, before = trained / "weights/best.pth", snapshot(trained)
    clone.train(pretrained=best, data_dir=trained / "data", lr=1e-9, image_size=24, epochs=1)
    torch.testing.assert_close(weights_in("weights/best.pth")["head.weight"], weights_in(best)["head.weight"])
    clone.train(pretrained=best, data_dir=write_set("other", ("x", "y")))
    assert Classifier.load("weights/best.pth").classes == ["x", "y"]
    clone.run("train", pretrained=best, depth=5).fails_with("depth is 5", "has 2")
    clone.run("train", pretrained="weights/gone.pth").fails_with("no file")
    assert snapshot(trained) == before


def test_smaller_weights_get_a_smaller_lr_that_survives_a_resume(clone, data, trained):
    contents = torch.load(trained / "weights/best.pth")
    torch.save(contents, "large.pth")
    torch.save(contents | {"model": {name: value / 4 for name, value in contents["model"].items()}}, "small.pth")
    for name in ("large", "small"):
        said = clone.train(pretrained=f"{name}.pth", lr=None, output_dir=name).err
    assert history_in("large")[0]["lr"] == pytest.approx(4 * history_in("small")[0]["lr"])
    (line,) = (line for line in said.splitlines() if "suit an lr" in line)
    assert line in clone.train("--resume", output_dir="small", epochs=3).err
