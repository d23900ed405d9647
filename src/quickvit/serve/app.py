"""The server's three routes: the page, /health and /predict."""

import asyncio
import base64
import hashlib
import io
import json
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from quickvit.analysis.pages import data_url
from quickvit.data.parallel import inference_threads
from quickvit.inference.predictor import Classifier
from quickvit.messages import UserError
from quickvit.serve.batching import Batcher
from quickvit.serve.uploads import Intake, Refusal, Upload, pixels_of

MAX_DECODING_THREADS = 8
PAGE = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
SCRIPT_HASH = base64.b64encode(hashlib.sha256(re.findall("<script>(.*)</script>", PAGE, re.S)[0].encode()).digest())
# The browser then runs no other script, and loads nothing from anywhere else.
POLICY = (
    f"default-src 'none'; script-src 'sha256-{SCRIPT_HASH.decode()}'; style-src 'unsafe-inline'; img-src blob: data:; "
    "connect-src 'self'"
)
OTHER_HOST = "this server answers only to localhost. Let your proxy send that as the Host, or start it with --host"

Endpoint = Callable[[Request], Awaitable[Response]]


class Server:
    def __init__(self, classifier: Classifier, paint: Callable[[np.ndarray], Image.Image] | None) -> None:
        """`paint` draws the attention map, for a model that has one."""
        self.classifier, self.paint = classifier, paint
        self.intake, self.batcher = Intake(), Batcher(classifier)
        self.decoders = ThreadPoolExecutor(min(inference_threads(), MAX_DECODING_THREADS))

    def app(self, is_local: bool) -> Starlette:
        routes = {"/": (self.page, "GET"), "/health": (self.health, "GET"), "/predict": (self.predict, "POST")}
        return Starlette(
            routes=[
                Route(path, _only_as_localhost(endpoint) if is_local else endpoint, methods=[method])
                for path, (endpoint, method) in routes.items()
            ]
        )

    async def page(self, request: Request) -> Response:
        return HTMLResponse(PAGE, headers={"Content-Security-Policy": POLICY})

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok", "classes": self.classifier.classes})

    async def predict(self, request: Request) -> Response:
        upload = Upload()
        try:
            with self.intake.admit() as upload:
                photo = await self.intake.read(request, upload)
                pixels = await asyncio.wrap_future(self.decoders.submit(pixels_of, photo, self.classifier.view))
                answer = (await self.batcher.predict(pixels, upload.name)).as_dict()
                if "attention" in request.query_params:
                    answer["attention"] = await asyncio.wrap_future(self.batcher.model_thread.submit(self._map, pixels))
                return _json(answer)
        except Refusal as refusal:
            return _json({"path": upload.name, "error": str(refusal)}, refusal.status)
        except UserError as error:
            return _json({"path": upload.name, "error": str(error)}, HTTPStatus.INTERNAL_SERVER_ERROR)
        except (ClientDisconnect, asyncio.CancelledError):  # the second is Ctrl-C, during an upload
            return Response(status_code=HTTPStatus.BAD_REQUEST)

    def _map(self, pixels: np.ndarray) -> str | None:
        if not self.paint:
            return None
        self.paint(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=85)
        return data_url("jpeg", jpeg.getvalue())


def _json(contents: dict[str, Any], status: HTTPStatus = HTTPStatus.OK) -> Response:
    headers = {"Retry-After": "1"} if status == HTTPStatus.SERVICE_UNAVAILABLE else None
    return Response(json.dumps(contents), status, headers, "application/json")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def _only_as_localhost(endpoint: Endpoint) -> Endpoint:
    """A web site can point its own name at 127.0.0.1, and so read this server through its visitor's browser."""

    async def checked(request: Request) -> Response:
        if not is_loopback(request.url.hostname):
            return _json({"path": None, "error": OTHER_HOST}, HTTPStatus.FORBIDDEN)
        return await endpoint(request)

    return checked
