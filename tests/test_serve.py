"""`tools.py serve`, on a port of this machine that each test opens for itself."""

import asyncio
import io
import json
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import uvicorn
from PIL import Image

from quickvit import Classifier
from quickvit.checkpoint import Checkpoint
from quickvit.serve import command, uploads
from quickvit.serve.app import Server
from quickvit.serve.batching import Batcher

HOSTILE = "<img src=x onerror=document.title=1>"
FORM = {"Content-Type": "multipart/form-data; boundary=cut"}


def form(contents, field="file", name="a.jpg"):
    head = f'--cut\r\nContent-Disposition: form-data; name="{field}"; filename="{name}"\r\n\r\n'
    return head.encode() + contents + b"\r\n--cut--\r\n"


def ask(port, body=None, headers=None, path="/predict"):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def start_upload(port, length):
    """A request whose body has not all come."""
    client = socket.create_connection(("127.0.0.1", port), timeout=60)
    client.sendall(f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\nabc".encode())
    return client


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def launched(clone, weights, *python_args):
    """The real command. Yields its address."""
    argv = [sys.executable, *python_args, *clone.argv("tools", "serve", weights=weights, port=0, device="cpu")]
    with open("log", "w") as log, subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:"), Path("log").read_text()
            yield address
        finally:
            process.kill()


@pytest.fixture
def server(trained):
    """In a thread, so that a test can lower its limits. It has a `port`."""
    server = Server(Classifier.load(trained / "weights/best.pth", "cpu"), paint=None)
    runner = uvicorn.Server(uvicorn.Config(server.app(is_local=True), log_config=None, lifespan="off", ws="none"))
    with command.listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as thread:
        server.port = listener.getsockname()[1]
        thread.submit(runner.run, [listener])
        wait_until(lambda: runner.started)
        yield server
        runner.should_exit = True


@pytest.fixture
def cat(trained):
    return (trained / "data/val/cat/0.jpg").read_bytes()


def test_many_clients_get_infers_answers_from_an_onnx_file_with_no_torch(clone, trained, exported_model):
    expected = clone.run("infer", trained / "data/val", "--json", weights=exported_model).records
    with launched(clone, exported_model, "-X", "importtime") as address, ThreadPoolExecutor(16) as clients:
        port = urlsplit(address).port
        answers = list(clients.map(lambda record: ask(port, Path(record["path"]).read_bytes())[1], expected))
        assert ask(port, path="/health") == (200, {"status": "ok", "classes": ["bird", "cat", "dog"]})
    for answer, record in zip(answers, expected, strict=True):
        assert list(answer) == list(record) and answer["path"] is None
        assert (answer["label"], answer["unfamiliar"]) == (record["label"], record["unfamiliar"])
        assert answer["probabilities"] == pytest.approx(record["probabilities"], abs=1e-5)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in Path("log").read_text().splitlines()}
    assert "onnxruntime" in imported and "torch" not in imported


def test_a_large_form_is_answered_and_never_reaches_the_disk(server, cat, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    status, answer = ask(server.port, form(cat + bytes(3 * 10**6), name="猫.jpg"), FORM)
    assert (status, answer["path"], answer["label"]) == (200, "猫.jpg", "cat")


def vast_png():
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    png = file.getvalue()
    header = b"IHDR" + struct.pack(">II", 11_000, 11_000) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def test_what_cannot_be_answered_gets_a_reason(server, trained, cat):
    cases = [
        (b"", None, 400, "empty"),
        (cat[:400], None, 400, "damaged"),
        (str(trained / "data/val/cat/0.jpg").encode(), None, 400, "not an image"),  # a path is never opened
        (vast_png(), None, 413, "110 megapixels"),
        (form(cat, field="photo"), FORM, 400, "named file"),
        (b"no form", FORM, 400, "named file"),
        (cat, {"Host": "example.com"}, 403, "only to localhost"),
    ]
    for body, headers, status, words in cases:
        answer = ask(server.port, body, headers)
        assert answer[0] == status and words in answer[1]["error"], answer
    assert ask(server.port, cat)[0] == 200


def test_a_body_that_is_too_large_or_too_slow(server, cat, monkeypatch):
    with start_upload(server.port, uploads.MAX_BODY_BYTES + 1) as client:
        assert b" 413 " in client.recv(100)
    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", len(cat) - 1)
    assert ask(server.port, iter([cat]))[0] == 413  # in chunks, with no length
    monkeypatch.setattr(uploads, "MAX_UPLOAD_SECONDS", 0.05)
    with start_upload(server.port, 100) as client:
        assert b" 408 " in client.recv(100)


@pytest.mark.parametrize("limit", ["MAX_REQUESTS", "MAX_HELD_BYTES"])
def test_a_full_server_refuses_until_the_abandoned_uploads_have_left(server, cat, monkeypatch, caplog, limit):
    monkeypatch.setattr(uploads, limit, {"MAX_REQUESTS": 2, "MAX_HELD_BYTES": len(cat)}[limit])
    with start_upload(server.port, 100), start_upload(server.port, 100):
        wait_until(lambda: server.intake.held_bytes == 6)
        assert ask(server.port, cat)[0] == 503
    wait_until(lambda: (server.intake.requests, server.intake.held_bytes) == (0, 0))
    assert ask(server.port, cat)[0] == 200 and "Exception" not in caplog.text


def test_photos_that_wait_together_share_a_batch_and_a_failure_ends_only_its_own(trained, monkeypatch):
    classifier, sizes, may_go_on = Classifier.load(trained / "weights/best.pth", "cpu"), [], threading.Event()

    def spy(pixels, names, real=classifier.predict_pixels):
        sizes.append(len(pixels))
        may_go_on.wait()
        return real(pixels, names) if len(sizes) > 1 else 1 / 0

    async def requests():
        batcher, pixels = Batcher(classifier), np.zeros((16, 16, 3), np.uint8)
        first = asyncio.create_task(batcher.predict(pixels, "first"))
        await asyncio.to_thread(wait_until, lambda: sizes)
        others = [asyncio.create_task(batcher.predict(pixels, name)) for name in "abcde"]
        await asyncio.sleep(0)
        others[1].cancel()
        may_go_on.set()
        return await asyncio.gather(first, *others, return_exceptions=True)

    monkeypatch.setattr(classifier, "predict_pixels", spy)
    failure, a, _, c, _, e = asyncio.run(requests())
    assert sizes == [1, 4, 1] and isinstance(failure, ZeroDivisionError)
    assert (a.path, c.path, e.path) == ("a", "c", "e")


def test_the_command_names_a_taken_port_and_warns_beyond_loopback(clone, trained, server, monkeypatch):
    weights = trained / "weights/best.pth"
    clone.run("tools", "serve", weights=weights, port=server.port).fails_with(f"port {server.port}", "--port")
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
    assert "no login" not in clone.run("tools", "serve", weights=weights, port=0).err
    monkeypatch.setattr(command, "is_loopback", lambda _: False)
    assert "no login" in clone.run("tools", "serve", weights=weights, port=0).err


SEND = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], kind + ".jpg"));
    const Kind = kind == "drop" ? DragEvent : ClipboardEvent;
    document.dispatchEvent(new Kind(kind, { dataTransfer: data, clipboardData: data }));
}"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_the_page_in_a_browser(clone, trained, cat):
    from playwright.sync_api import expect, sync_playwright

    replace(Checkpoint.load(trained / "weights/best.pth"), classes=["bird", HOSTILE, "dog"]).save(Path("named.pth"))
    Image.fromarray(np.random.default_rng(0).integers(0, 2, (16, 16, 3), np.uint8) * 255).save(
        noise := io.BytesIO(), "PNG"
    )
    with launched(clone, "named.pth") as address, sync_playwright() as playwright:
        page, asked = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(address)
        files = {f"{HOSTILE}.jpg": cat, "noise.png": noise.getvalue(), "text.jpg": b"words"}
        page.set_input_files("#files", [{"name": n, "mimeType": "image/jpeg", "buffer": b} for n, b in files.items()])
        for kind, name in (("drop", "dog"), ("paste", "bird")):
            page.evaluate(SEND, [kind, list((trained / f"data/val/{name}/0.jpg").read_bytes())])

        titles, cards = page.locator("article h2"), page.locator("article")
        expect(titles).to_contain_text(["bird", "dog", HOSTILE, "", "not an image"], timeout=60_000)
        expect(cards.nth(2).locator("small")).to_have_text(f"{HOSTILE}.jpg")
        expect(cards.nth(2).locator(".attention")).to_have_js_property("naturalWidth", 224)
        expect(cards.nth(2).locator(".unfamiliar")).to_be_hidden()
        expect(cards.nth(3).locator(".unfamiliar")).to_be_visible()
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360 and page.title() == "quickvit"
        assert all(url.startswith((address, "blob:", "data:")) for url in asked)
