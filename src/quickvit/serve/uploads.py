"""Takes a photo out of a request, within the server's limits. It is held in memory, and only until it is answered."""

import asyncio
import io
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus

import numpy as np
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from quickvit.data.formats import open_image
from quickvit.data.image import UnreadableImage
from quickvit.data.preprocess import View

MAX_BODY_BYTES, MAX_MEGAPIXELS, MAX_UPLOAD_SECONDS = 50 * 10**6, 110, 60
MAX_REQUESTS, MAX_HELD_BYTES = 128, 400 * 10**6  # of all the requests that are being read, or wait for the model
BAD_FORM = "the form cannot be used. Send one photo, as the body or as a form's field named file"


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass
class Upload:
    size: int = 0  # the bytes that have arrived
    name: str | None = None


class Intake:
    """Counts what the server holds. Only the event loop's thread uses it."""

    def __init__(self) -> None:
        self.requests = self.held_bytes = 0

    @contextmanager
    def admit(self) -> Iterator[Upload]:
        self._refuse_if(self.requests >= MAX_REQUESTS)
        self.requests, upload = self.requests + 1, Upload()
        try:
            yield upload
        finally:
            self.requests, self.held_bytes = self.requests - 1, self.held_bytes - upload.size

    async def read(self, request: Request, upload: Upload) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(MAX_UPLOAD_SECONDS):
                if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                    return await self._read_form(request, upload)
                return b"".join([chunk async for chunk in self._chunks(request, upload)])
        except TimeoutError:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, f"the upload took over {MAX_UPLOAD_SECONDS} seconds") from None

    async def _read_form(self, request: Request, upload: Upload) -> bytes:
        parser = MultiPartParser(request.headers, self._chunks(request, upload), max_files=1, max_fields=16)
        parser.spool_max_size = MAX_BODY_BYTES  # or it would put a large photo in a temporary file
        try:
            file = (await parser.parse()).get("file")
        except (MultiPartException, FormParserError):
            file = None
        if not isinstance(file, UploadFile):
            raise Refusal(HTTPStatus.BAD_REQUEST, BAD_FORM)
        upload.name = file.filename
        with file.file:
            return file.file.read()

    async def _chunks(self, request: Request, upload: Upload) -> AsyncGenerator[bytes, None]:
        async for chunk in request.stream():
            upload.size, self.held_bytes = upload.size + len(chunk), self.held_bytes + len(chunk)
            _check_size(upload.size)
            self._refuse_if(self.held_bytes > MAX_HELD_BYTES)
            yield chunk

    def _refuse_if(self, is_full: bool) -> None:
        if is_full:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the server is busy. Try again in a moment")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"it is over the limit of {MAX_BODY_BYTES // 10**6} MB")


def pixels_of(photo: bytes, view: View) -> np.ndarray:
    """A small file can unpack into a vast picture, so the size in its header is checked first."""
    width = height = 0
    with suppress(Exception), open_image(io.BytesIO(photo)) as header:  # decoding it will say what is wrong
        width, height = header.size
    if width * height > MAX_MEGAPIXELS * 10**6:
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"it is over the limit of {MAX_MEGAPIXELS} megapixels")
    try:
        return view.pixels(photo)
    except UnreadableImage as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, error.reason) from None
