"""Opens files that Pillow refuses although every pixel is there."""

import io
import random
import re
import struct
import zlib
from contextlib import suppress
from itertools import product
from typing import IO

from PIL import Image
from PIL.PngImagePlugin import PngImageFile

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
MAX_PROFILE_BYTES = 2**25
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
JPEG_MARKER = re.compile(rb"\xff([^\x00\xff])")
START_OF_SCAN, RESTARTS = 0xDA, range(0xD0, 0xD8)
COMPARED_SIDE = 1024


def repaired(file: IO[bytes]) -> Image.Image | None:
    """A second try at a file that failed to decode, or None if there is nothing to try."""
    file.seek(0)
    start = file.read(len(PNG_SIGNATURE))
    if start == PNG_SIGNATURE:
        return open_bare_png(start + file.read())
    if start.startswith(JPEG_START) and _lacks_only_its_end(jpeg := (start + file.read()).removesuffix(b"\xff")):
        return Image.open(io.BytesIO(jpeg + JPEG_END), formats=["JPEG"])
    return None


def open_bare_png(png: bytes) -> Image.Image:
    """Hide the profile and the text from Pillow, whose limit of 1 MB can be raised only for the whole process."""
    bare, profile, start = io.BytesIO(), None, len(PNG_SIGNATURE)
    bare.write(PNG_SIGNATURE)
    while start + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        chunk = png[start : start + length + 12]  # length, kind, data and checksum
        if kind == b"iCCP":
            with suppress(zlib.error):
                compressed = chunk[8:].partition(b"\0")[2][1:]  # after the name and the compression method
                profile = zlib.decompressobj().decompress(compressed, MAX_PROFILE_BYTES)
        elif kind not in (b"tEXt", b"zTXt", b"iTXt"):
            bare.write(chunk)
        start += len(chunk)
    bare.seek(0)
    image = PngImageFile(bare)
    image.info["icc_profile"] = profile
    return image


def _lacks_only_its_end(jpeg: bytes) -> bool:
    """Given an end marker, the decoder would also accept a truncated file, and paint the rest grey.

    So noise is put before the marker. It changes the picture only if the decoder was still waiting for data.
    """
    if jpeg.endswith((JPEG_END, bytes(16))):  # zeros are what an unfinished download leaves
        return False
    finished, next_restart = _scans(jpeg)
    noises = [bytes(random.Random(seed).choices(range(255), k=256)) for seed in range(2)]  # 255 would start a marker
    checksums = set()
    for tail in (b"", *(noise + next_restart + noise for noise in noises)):
        with Image.open(io.BytesIO(jpeg + tail + JPEG_END), formats=["JPEG"]) as image:
            if finished < 64 * len(image.getbands()):
                return False
            image.draft(None, (min(image.width, COMPARED_SIDE), min(image.height, COMPARED_SIDE)))
            checksums.add(zlib.crc32(image.tobytes()))
    return len(checksums) == 1


def _scans(jpeg: bytes) -> tuple[int, bytes]:
    """How many of each channel's 64 frequencies have begun their last scan, and the restart marker that is due next."""
    finished: set[tuple[int, int]] = set()
    position, restarts = len(JPEG_START), 0
    while marker := JPEG_MARKER.search(jpeg, position):
        position = marker.end()
        if marker[1][0] in RESTARTS:
            restarts += 1
            continue
        length = int.from_bytes(jpeg[position : position + 2])
        header = jpeg[position + 2 : position + length]
        position += length
        if marker[1][0] == START_OF_SCAN and position < len(jpeg):
            channels, (first, last, precision), restarts = header[1:-3:2], header[-3:], 0
            if precision % 16 == 0:  # a progressive file sends the lowest bit last
                finished.update(product(channels, range(first, last + 1)))
    return len(finished), bytes([0xFF, RESTARTS[restarts % 8]])
