"""Images of over 8 bits, and the one range that a set of them shares."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from support import photo

from quickvit.data.duplicates import is_same_photo
from quickvit.data.facts import FACTS
from quickvit.data.formats import open_image
from quickvit.data.image import UnreadableImage, read_photo
from quickvit.data.statistics import shared_value_range

COLOUR = np.asarray(photo(1, (48, 40)), np.int64)
GREY = COLOUR[..., 0]


def decoded(source, value_range=None):
    return np.asarray(read_photo(source, 64, value_range).image, int)


def write_png(path, values):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def write_tiff(path, values, **options):
    tifffile.imwrite(path, values, **{"photometric": "rgb" if values.ndim == 3 else "minisblack"} | options)


def range_of_files(paths):
    facts = np.zeros(len(paths), FACTS)
    for index, path in enumerate(paths):
        read = read_photo(path, 64)
        facts["deep_range"][index], facts["has_floats"][index] = read.deep_range or np.nan, read.has_floats
    return shared_value_range(facts)


def range_of(arrays, dtype):
    for number, values in enumerate(arrays):
        write_tiff(f"{number}.tif", values.astype(dtype))
    return range_of_files([f"{number}.tif" for number in range(len(arrays))])


def scenes(low, high, count=12):
    """Smooth pictures that run from `low` to `high`."""
    greys = (np.asarray(photo(seed), float)[..., 0] for seed in range(count))
    return [low + (grey - grey.min()) / np.ptp(grey) * (high - low) for grey in greys]


WRITERS = {
    "png": write_png,
    "tiff": write_tiff,
    "lzw": lambda path, values: write_tiff(path, values, compression="lzw", predictor=True, byteorder=">"),
    "tiles": lambda path, values: write_tiff(path, values, compression="zlib", tile=(16, 16)),
    "planes": lambda path, values: write_tiff(path, values.transpose(2, 0, 1), photometric=2, planarconfig=2),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_twelve_bit_colour_is_scaled_like_deep_grey(kind):
    WRITERS[kind]("a", (COLOUR * 4095 / 255).round().astype(np.uint16))
    assert range_of_files(["a"]) == (0, 4095)
    np.testing.assert_array_equal(decoded("a", (0, 4095)), COLOUR)
    with Image.open("a") as opened:
        np.testing.assert_array_equal(decoded(opened, (0, 4095)), COLOUR)


@pytest.mark.parametrize(("kind", "channels"), [("png", 2), ("png", 3), ("png", 4), ("lzw", 3), ("tiff", 4)])
def test_full_sixteen_bit_colour_gives_pillows_own_pixels(kind, channels):
    WRITERS[kind]("a", np.random.default_rng(0).integers(0, 2**16, (20, 30, channels), np.uint16))
    assert range_of_files(["a"]) is None
    np.testing.assert_array_equal(decoded("a"), decoded(Image.open("a").copy()))


def test_deep_colour_keeps_its_transparency_and_hidden_values_do_not_count():
    values = np.dstack([COLOUR * 16, np.full_like(GREY, 65535)])
    values[:10] = 50000, 50000, 40000, 0
    write_png("a", values)
    assert range_of_files(["a"]) == (0, 4095)
    assert (decoded("a", (0, 4080))[:10] == 255).all()
    np.testing.assert_array_equal(decoded("a", (0, 4080))[10:], COLOUR[10:])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("expected", [GREY, COLOUR], ids=["grey", "colour"])
def test_floats_of_any_width_are_read(dtype, expected):
    write_tiff("a", (expected / 255).astype(dtype), compression="zlib")
    assert (decoded("a") == np.atleast_3d(expected)).all()
    assert read_photo("a", 64).has_floats
    with open_image("a") as header:
        assert header.size == (48, 40)


def test_a_large_tiff_goes_through_a_file_and_in_strips(monkeypatch):
    monkeypatch.setattr("quickvit.data.tiff.MAX_BYTES_IN_MEMORY", 100)
    monkeypatch.setattr("quickvit.data.deep.STRIP_PIXELS", 48 * 7)
    for compression in (None, "zlib"):
        write_tiff("a", COLOUR / 255, compression=compression)
        np.testing.assert_array_equal(decoded("a"), COLOUR)


@pytest.mark.parametrize("values", [COLOUR / 255, (COLOUR * 257).astype("u2"), (GREY * 257).astype("u2")])
@pytest.mark.parametrize("orientation", [2, 3, 6, 7])
def test_deep_tiffs_come_out_upright(values, orientation):
    write_tiff("a", values, extratags=[(274, "H", 1, orientation)], compression="zlib")
    tagged = Image.fromarray((COLOUR if values.ndim == 3 else GREY).astype(np.uint8)).convert("RGB")
    tagged.getexif()[274] = orientation
    np.testing.assert_array_equal(decoded("a"), ImageOps.exif_transpose(tagged))
    assert read_photo("a", 64).native_size == ImageOps.exif_transpose(tagged).size


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("<u2", 65535), (">u2", 65535), ("f4", 1), ("f8", 1)])
def test_white_can_be_zero(dtype, white):
    write_tiff("a", ((255 - GREY) * white / 255).astype(dtype), photometric="miniswhite")
    np.testing.assert_array_equal(decoded("a")[..., 0], GREY)


def test_tiffs_that_cannot_be_read_get_their_own_cause():
    write_tiff("bands", np.zeros((8, 8, 13)), photometric="minisblack", planarconfig="contig")
    write_tiff("large", np.zeros((8, 8)))
    with tifffile.TiffFile("large", mode="r+b") as tiff:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[name].overwrite(20_000)
    write_tiff("cut", COLOUR / 255)
    Path("cut").write_bytes(Path("cut").read_bytes()[:-1000])
    for name, cause in (("bands", "13 bands"), ("large", "300 megapixels"), ("cut", "damaged")):
        with pytest.raises(UnreadableImage, match=cause):
            decoded(name)


SETS = [
    ("u2", 0, 60000, None),
    ("u2", 300, 1000, (0, 1023)),
    ("u2", 0, 16000, (0, 16383)),
    ("u2", 29500, 29800, (29470, 29830)),
    ("f4", 0.1, 0.9, None),
    ("f4", 0.001, 0.002, (0.0009, 0.0021)),
    ("f8", 280, 320, (276, 324)),
    ("i2", -1000, 3000, (-1400, 3400)),
]


@pytest.mark.parametrize(("dtype", "low", "high", "expected"), SETS)
def test_the_range_follows_the_whole_set(dtype, low, high, expected):
    middle = (low + high) / 2
    assert range_of(scenes(low, middle, 6) + scenes(middle, high, 6), dtype) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "stray", "where"),
    [
        ("u2", 300, 1000, 65535, np.s_[5, 5]),
        ("u2", 300, 1000, 41000, np.s_[:, 5]),
        ("u2", 29500, 29800, 65535, np.s_[5:8, 5:8]),
        ("u2", 29500, 29800, 17, np.s_[0, 0]),
        ("u2", 29500, 29800, 0, np.s_[:3]),
        ("f4", 0.1, 0.9, -9999, np.s_[5, 5]),
        ("i2", 200, 900, -9999, np.s_[:, :3]),
        ("f4", 280, 320, -3.4e38, np.s_[:3]),
        ("f8", 280, 320, -1.7e308, np.s_[:3]),
        ("f4", 280, 320, np.nan, np.s_[:3]),
    ],
)
@pytest.mark.parametrize("spoilt", [1, 12])
@pytest.mark.filterwarnings("error")
def test_stray_values_do_not_move_the_range(dtype, low, high, stray, where, spoilt):
    arrays = scenes(low, high)
    clean = range_of(arrays, dtype)
    for values in arrays[:spoilt]:
        values[where] = stray
    assert range_of(arrays, dtype) == clean
    assert np.ptp(decoded("0.tif", clean)[10:, 10:]) > 100
    assert not is_same_photo("0.tif", "1.tif", clean)


def test_a_few_odd_photos_do_not_move_the_range():
    arrays = scenes(29500, 29800, 30)
    arrays[0][:9, :9] = 50000  # the sun
    arrays[1][:] = 0
    arrays[2][:] = 29600
    arrays[2][5, 5] = 65535
    assert range_of(arrays, "u2") == (29470, 29830)


def test_a_rare_class_that_is_warmer_all_over_is_not_blanked():
    value_range = range_of(scenes(31000, 31300, 1) + scenes(29500, 29800, 30), "u2")
    assert np.ptp(decoded("0.tif", value_range)) > 30


@pytest.mark.parametrize("side", [1, 3])
@pytest.mark.parametrize("step", [-20000, -200, 200, 20000])
@pytest.mark.parametrize("defective", [1, 10])
def test_a_small_defect_stands_out_from_all_the_background(side, step, defective):
    arrays = np.random.default_rng(0).normal(29600, 10, (20, 40, 40))
    arrays[:defective, 5 : 5 + side, 5 : 5 + side] += step
    levels = decoded("0.tif", range_of(arrays, "u2")) * np.sign(step)
    assert levels[5, 5, 0] > levels[10:].max() + 20


def test_defects_keep_their_different_strengths():
    arrays = np.random.default_rng(0).normal(29500, 5, (20, 40, 40))
    arrays[::2, 5:8, 5:8], arrays[1::2, 5:8, 5:8] = 29650, 29800
    value_range = range_of(arrays, "u2")
    assert decoded("1.tif", value_range)[6, 6, 0] > decoded("0.tif", value_range)[6, 6, 0] + 80
