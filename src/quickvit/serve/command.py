"""`tools.py serve`: where it listens, and what it prints."""

import socket
from collections.abc import Callable

import numpy as np
import uvicorn
from PIL import Image

from quickvit.inference.predictor import Classifier
from quickvit.messages import UserError, notice
from quickvit.serve.app import Server, is_loopback

SECONDS_TO_FINISH = 5  # that requests get after Ctrl-C


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise UserError(
            f"cannot listen on {host}, port {port}: {cause.partition(' (')[0].rstrip('.')}. Change --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body can wait 40 ms for its turn
    return listener


def run_server(
    listener: socket.socket, classifier: Classifier, paint: Callable[[np.ndarray], Image.Image] | None
) -> None:
    address, port = listener.getsockname()[:2]
    if not (is_local := is_loopback(address)):
        notice("This server has no login and no encryption. Anyone who can reach this machine can use the model.")
    classifier.predict(Image.new("RGB", (8, 8)))  # a model's first pass is slow
    app = Server(classifier, paint).app(is_local)
    host = {"0.0.0.0": socket.gethostname(), "::": socket.gethostname()}.get(address, address)
    print(f"http://{f'[{host}]' if ':' in host else host}:{port}/", flush=True)
    notice("Open that address in a browser. Ctrl-C stops the server.")
    config = uvicorn.Config(
        app, log_level="error", lifespan="off", ws="none", timeout_graceful_shutdown=SECONDS_TO_FINISH
    )
    uvicorn.Server(config).run([listener])
