"""Colour profiles. They are written here from the published primaries, and checked against the plain formulas."""

import struct
import zlib
from itertools import product

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from support import photo

from quickvit.data import profiles
from quickvit.data.facts import identify
from quickvit.data.formats import open_image
from quickvit.data.identity import IDENTITY
from quickvit.data.image import read_photo
from quickvit.data.seen import SeenPhotos

PICTURE = photo(1, (96, 64))
D50 = (0.9642, 1.0, 0.8249)
# The XYZ of red, green and blue under D50.
SRGB = np.array([[0.43607, 0.22249, 0.01392], [0.38515, 0.71687, 0.09708], [0.14307, 0.06061, 0.71410]])
DISPLAY_P3 = np.array([[0.51512, 0.24120, -0.00105], [0.29198, 0.69225, 0.04189], [0.15710, 0.06657, 0.78407]])
ADOBE_RGB = np.array([[0.60974, 0.31111, 0.01947], [0.20528, 0.62567, 0.06087], [0.14919, 0.06322, 0.74457]])


def srgb_curve(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def adobe_curve(values):
    return values**2.2


def fixed(values):
    return (np.array(values) * 65536).round().astype(">i4").tobytes()


def icc(kind, tags):
    table, body = b"", b""
    for name, data in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(body), len(data))
        body += data
    header = struct.pack(">I4xI12s12x4s28x", 132 + len(table + body), 0x02100000, kind, b"acsp") + fixed(D50)
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def rgb_profile(primaries, curve, padding=0):
    table = (curve(np.linspace(0, 1, 256)) * 65535).round().astype(">u2").tobytes()
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(D50)}
    for channel, xyz in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + fixed(xyz)
        tags[channel + b"TRC"] = b"curv\0\0\0\0" + struct.pack(">I", 256) + table
    return icc(b"mntrRGB XYZ ", tags | {b"priv": b"data" + bytes(4 + padding)})


def in_srgb(image, primaries, curve):
    linear = curve(np.asarray(image) / 255) @ primaries @ np.linalg.inv(SRGB)
    return np.interp(linear, srgb_curve(np.arange(256) / 255), np.arange(256))


def decoded(source):
    return np.asarray(read_photo(source, 64).image, int)


@pytest.mark.parametrize("space", [(DISPLAY_P3, srgb_curve), (ADOBE_RGB, adobe_curve)], ids=["P3", "Adobe"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_wide_colour_is_converted_to_srgb(kind, space):
    pillow_heif.register_heif_opener()
    PICTURE.save("a", kind, icc_profile=rgb_profile(*space))
    stored = Image.open("a").convert("RGB")
    expected = in_srgb(stored, *space)
    assert np.abs(decoded("a") - expected).mean() < 0.5 < 3 < np.abs(np.asarray(stored) - expected).mean()
    np.testing.assert_array_equal(decoded(read_photo("a", 64).image), decoded("a"))  # never converted twice


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_a_profile_goes_with_transparency_and_palettes(mode):
    image = PICTURE.convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 96, 8))
    image.convert(mode).save("a.png", icc_profile=rgb_profile(DISPLAY_P3, srgb_curve))
    expected = in_srgb(Image.open("a.png").convert("RGB"), DISPLAY_P3, srgb_curve)
    expected[:8] = 255
    assert np.abs(decoded("a.png") - expected).mean() < 0.5


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_follows_its_profile(kind):
    """On this press, cyan ink prints a neutral grey of lightness 50, which is 119 in sRGB."""
    ramp = bytes(range(256))
    lab = b"".join(bytes([0 if k else 128 if c else 255, 128, 128]) for c, _, _, k in product((0, 1), repeat=4))
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + fixed(np.eye(3)) + ramp * 4 + lab + ramp * 3
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save("a", kind, icc_profile=icc(b"prtrCMYKLab ", {b"A2B0": table}))
    assert np.abs(decoded("a") - 119).max() <= 2


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        rgb_profile(SRGB + 0.0005, srgb_curve),
        b"not a profile",
        rgb_profile(DISPLAY_P3, srgb_curve)[:300],
        icc(b"prtrCMYKLab ", {}),
    ],
    ids=["sRGB", "nearly sRGB", "nonsense", "cut short", "other channels"],
)
def test_srgb_and_broken_profiles_change_no_pixel(profile):
    PICTURE.save("a.png", icc_profile=profile)
    np.testing.assert_array_equal(decoded("a.png"), PICTURE)


def test_a_transform_is_built_once_and_applied_to_a_reduced_photo():
    photo(1, (800, 600)).save("a.png", icc_profile=rgb_profile(DISPLAY_P3, srgb_curve))
    profiles._build.cache_clear()
    first, _ = (read_photo("a.png", 64) for _ in range(2))
    assert (first.native_size, first.image.size, profiles._build.cache_info().misses) == ((800, 600), (200, 150), 1)


def test_a_png_with_a_large_profile_is_read_and_converted():
    PICTURE.save("a.png", icc_profile=rgb_profile(DISPLAY_P3, srgb_curve, padding=1_500_000))
    assert np.abs(decoded("a.png") - in_srgb(PICTURE, DISPLAY_P3, srgb_curve)).mean() < 0.5
    assert open_image("a.png").size == PICTURE.size
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


def test_a_record_of_format_1_is_matched_at_its_own_size_and_without_the_profile():
    photo(0, (600, 500)).save("trained.jpg", icc_profile=rgb_profile(ADOBE_RGB, adobe_curve))
    photo(1, (600, 500)).save("fresh.jpg")
    with Image.open("trained.jpg") as old:  # as that release worked it out, for a view of 64 px
        old.draft(None, (64, 64))
        seen = SeenPhotos(checksums=np.array([zlib.crc32(old.convert("L").reduce((3, 2)).tobytes())]), checksum_side=64)
    paths = ["trained.jpg", "fresh.jpg"]
    facts = np.array([identify(path, read_photo(path, 224)) for path in paths], IDENTITY)
    assert seen.contains(paths, facts).tolist() == [True, False]
