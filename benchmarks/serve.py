"""Times `tools.py serve` with 16 clients, beside a plain FastAPI and timm handler, and beside classifying the folder.

The clients run on the same cores as the server. It needs `pip install fastapi`.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import numpy as np
import psutil
from harness import ALLOCATOR, HERE, REPO, link_subset, make_photos, print_table, run_python

from infer import untrained
from quickvit import Classifier, Prediction
from quickvit.data.parallel import core_count

CLIENTS = 16
FORM_START = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\n\r\n'
FORM_END, FORM_TYPE = b"\r\n--cut--\r\n", {"Content-Type": "multipart/form-data; boundary=cut"}


class Service:
    def __init__(self, process: psutil.Popen) -> None:
        self.process, self.port = process, urlsplit(process.stdout.readline()).port or 0
        self.own = threading.local()  # each client keeps its connection

    def ask(self, photo: bytes) -> tuple[float, dict[str, Any]]:
        if not hasattr(self.own, "connection"):
            self.own.connection = HTTPConnection("127.0.0.1", self.port)
        started = time.perf_counter()
        self.own.connection.request("POST", "/predict", FORM_START + photo + FORM_END, FORM_TYPE)
        answer = json.loads(self.own.connection.getresponse().read())
        return time.perf_counter() - started, answer

    def abandon(self, photo: bytes, stated_length: int) -> None:
        with socket.create_connection(("127.0.0.1", self.port)) as client:
            head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {stated_length}\r\n\r\n"
            client.sendall(head.encode() + photo[:20_000])

    def load(self, photos: list[bytes]) -> list[tuple[float, dict[str, Any]]]:
        with ThreadPoolExecutor(CLIENTS) as clients:
            return list(clients.map(self.ask, photos))


@contextmanager
def serving(*args: object, env: dict[str, str] | None = None) -> Iterator[Service]:
    command = [sys.executable, *map(str, args)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})) as process:
        try:
            yield Service(process)
        finally:
            process.terminate()


def ours(model: Path) -> list[object]:
    return [REPO / "tools.py", "serve", "--weights", model, "--port", 0]


def speed(models: dict[str, Path], paths: list[Path], rounds: int) -> None:
    photos, classifiers = [path.read_bytes() for path in paths], {n: Classifier.load(m) for n, m in models.items()}
    seconds, in_a_folder, waits = (defaultdict[str, list[float]](list) for _ in range(3))
    gaps: dict[str, float] = {}
    with ExitStack() as running:
        services = {name: running.enter_context(serving(*ours(model))) for name, model in models.items()}
        for threads in sorted({1, core_count()}):
            peer = serving(HERE / "peer_serve.py", models[".pth"], threads, env=ALLOCATOR)
            services[f"FastAPI and timm, {threads} thread{'s' * (threads > 1)} a request"] = running.enter_context(peer)
        for turn in range(rounds):
            for name, service in services.items():
                service.load(photos[: CLIENTS * (not turn)])
                started, results = time.perf_counter(), service.load(photos)
                seconds[name].append(time.perf_counter() - started)
                waits[name] += [wait for wait, _ in results]
                if name in classifiers:  # as infer.py runs, without its start-up
                    classifiers[name].predict(paths[: CLIENTS * (not turn)])
                    started, expected = time.perf_counter(), cast(list[Prediction], classifiers[name].predict(paths))
                    in_a_folder[name].append(time.perf_counter() - started)
                    served = np.array([list(answer["probabilities"].values()) for _, answer in results])
                    gaps[name] = np.abs(served - [list(each.probabilities.values()) for each in expected]).max()
    best_peer = min(np.median(values) for name, values in seconds.items() if name not in models)
    rows = []
    for name, values in seconds.items():
        taken, (p50, p99) = np.median(values), 1000 * np.quantile(waits[name], [0.5, 0.99])
        beside = [f"{np.median(in_a_folder[name]) / taken:.0%}", f"{gaps[name]:.0e}"] if name in gaps else ["", ""]
        rows.append(
            [name, f"{len(photos) / taken:.1f} ({best_peer / taken:.2f}x)", f"{p50:.0f}", f"{p99:.0f}", *beside]
        )
    print_table(["", "Photos/s", "p50, ms", "p99, ms", "Of its speed on the folder", "Largest gap to infer.py"], rows)


def memory(model: Path, paths: list[Path], requests: int) -> None:
    """One request in ten is broken, one too large, and one abandoned."""
    photos, rows = [path.read_bytes() for path in paths], []
    with serving(*ours(model)) as service:

        def request(number: int) -> None:
            photo = photos[number % len(photos)]
            if number % 10 < 2:
                service.abandon(photo, 10**9 if number % 10 else len(photo))
            elif ("error" in service.ask(photo[:2000] if number % 10 == 2 else photo)[1]) != (number % 10 == 2):
                sys.exit(f"Request {number} got the wrong kind of answer.")

        for numbers in np.array_split(np.arange(requests), 5):
            with ThreadPoolExecutor(CLIENTS) as clients:
                list(clients.map(request, numbers))
            rows.append([f"{numbers[-1] + 1:,}", f"{service.process.memory_info().rss / 1e6:.0f}"])
    print_table(["Requests", "Memory, MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", type=Path, help="default: an untrained tiny")
    parser.add_argument("--data-dir", type=Path, help="holds class folders; default: made-up 500x375 JPEGs")
    parser.add_argument("--photos", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--memory", type=int, metavar="REQUESTS", help="instead, the memory over so many requests")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        weights, folder = args.weights or untrained("tiny", scratch / "best.pth"), scratch / "photos"
        if args.data_dir:
            link_subset(args.data_dir, folder, args.photos)
        else:
            make_photos(scratch, {"photos": args.photos}, (500, 375))
        paths = sorted(folder.glob("*/*"))
        if args.memory:
            memory(weights, paths, args.memory)
            return
        int8 = scratch / "int8.onnx"
        run_python(REPO / "tools.py", "export", "--int8", "--weights", weights, "--out", int8, "--data-dir", folder)
        speed({".pth": weights, "int8": int8}, paths, args.rounds)


if __name__ == "__main__":
    main()
