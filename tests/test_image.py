import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFile, ImageOps
from support import REPO, photo

from quickvit.data.image import UnreadableImage, read_photo
from quickvit.data.preprocess import View

PICTURE = photo(1, (96, 64))


def decoded(source, value_range=None):
    return np.asarray(read_photo(source, 64, value_range).image, int)


def gap(source, expected):
    return np.abs(decoded(source) - np.asarray(expected, int)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF", "HEIF", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_come_out_upright(kind, orientation):
    pillow_heif.register_heif_opener()
    tagged = PICTURE.copy()
    tagged.getexif()[0x0112] = orientation
    tagged.save("photo", kind, exif=tagged.getexif().tobytes(), quality=90) if kind != "TIFF" else tagged.save(
        "photo", kind, exif=tagged.getexif()
    )
    upright = ImageOps.exif_transpose(tagged)
    assert gap("photo", upright) < 4
    assert gap(Image.open("photo"), upright) < 4
    assert read_photo("photo", 64).native_size == upright.size


def test_an_opened_jpeg_equals_its_path_and_stays_usable():
    photo(3, (800, 600)).save("a.jpg")
    with Image.open("a.jpg") as image:
        np.testing.assert_array_equal(decoded(image), decoded("a.jpg"))
        np.testing.assert_array_equal(image, Image.open("a.jpg"))


def test_broken_exif_is_ignored():
    PICTURE.save("a.jpg", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fnonsense")
    assert gap("a.jpg", PICTURE) < 4


@pytest.mark.parametrize(
    ("mode", "hidden", "shown", "options"),
    [
        ("RGBA", (9, 9, 9, 0), (0, 0, 0, 255), {}),
        ("LA", (9, 0), (0, 255), {}),
        ("P", 1, 0, {"transparency": 1}),
        ("RGB", (9, 9, 9), (0, 0, 0), {"transparency": (9, 9, 9)}),
        ("L", 9, 0, {"transparency": 9}),
        ("I;16", 9, 0, {"transparency": 9}),
    ],
)
def test_transparency_is_laid_on_white(mode, hidden, shown, options):
    image = Image.new(mode, (2, 1), shown)
    if mode == "P":
        image.putpalette([0, 0, 0, 9, 9, 9])
    image.putpixel((0, 0), hidden)
    image.save("a.png", **options)
    assert decoded("a.png").tolist() == [[[255] * 3, [0] * 3]]


def ring(ink, hidden=(0, 0, 0), side=200, width=6):
    image = Image.new("RGBA", (side, side), (*hidden, 0))
    ImageDraw.Draw(image).ellipse((20, 20, 180, 180), outline=ink, width=width)
    return image


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("hidden", [(0, 0, 0), (255, 255, 255)])
@pytest.mark.parametrize(("ink", "ground"), [(255, 0), (240, 0), (0, 255), (128, 255)])
@pytest.mark.parametrize("width", [1, 70])
def test_ink_of_any_shade_shows(mode, hidden, ink, ground, width):
    drawing = ring((ink,) * 3, hidden, width=width)
    drawing.convert(mode).save("a.png")
    expected = np.where(np.asarray(drawing.getchannel("A")), ink, ground)
    for source in ("a.png", drawing):
        np.testing.assert_array_equal(decoded(source)[..., 0], expected)


def test_a_thin_white_line_on_a_large_canvas_shows():
    assert np.ptp(decoded(ring("white", side=2100, width=1))) == 255


def test_white_and_black_ink_show_together():
    drawing = ring("white")
    ImageDraw.Draw(drawing).line((0, 100, 200, 100), "black", 6)
    assert np.unique(decoded(drawing)).tolist() == [0, 128, 255]


def test_cut_outs_keep_their_white_ground():
    cut_out, white_cat = photo(1, (200, 200)), photo(2, (200, 200)).convert("L").point(lambda level: 190 + level // 4)
    for image in (cut_out, white_cat):
        image.putalpha(ring("black", width=80).getchannel("A"))
    cartoon = Image.new("RGBA", (200, 200))
    ImageDraw.Draw(cartoon).ellipse((50, 50, 150, 150), "white", "black", 3)
    page = Image.new("RGBA", (200, 200))
    ImageDraw.Draw(page).rounded_rectangle((0, 0, 200, 200), 20, "white")
    page.paste("black", (90, 90, 100, 100))
    for image in (cut_out, white_cat, cartoon, page, Image.new("RGBA", (9, 9))):
        assert decoded(image)[0, 0].tolist() == [255] * 3


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("b.tif", ">u2"), ("a.pgm", "<u2")])
def test_sixteen_bits_scale_by_the_type_not_by_the_image(name, dtype):
    Image.fromarray(np.array([[0, 257 * 10, 257 * 100]], dtype)).save(name)
    assert decoded(name)[0, :, 0].tolist() == [0, 10, 100]
    assert decoded(name, (0, 25700))[0, :, 1].tolist() == [0, 26, 255]


def test_floats_run_from_zero_to_one():
    Image.fromarray(np.array([[0, 0.2, 1, np.nan, np.inf]], np.float32)).save("a.tif")
    assert decoded("a.tif")[0, :, 0].tolist() == [0, 51, 255, 0, 255]


SAVEABLE = {"JPEG": "L RGB CMYK", "PNG": "1 L LA P RGB RGBA", "TIFF": "1 L P RGB RGBA CMYK", "BMP": "1 L P RGB"}
SAVEABLE |= {"GIF": "L P", "WEBP": "RGB RGBA"}


@given(
    st.sampled_from([(kind, mode) for kind, modes in SAVEABLE.items() for mode in modes.split()]),
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.sampled_from([0, 255]) | st.integers(0, 255),
)
def test_any_mode_and_size_under_any_name_gives_the_same_pixels(tmp_path_factory, saved_as, size, level):
    kind, mode = saved_as
    level = 255 * (level > 127) if mode == "1" else level
    path = tmp_path_factory.mktemp("modes") / "photo.jpg"
    Image.new("L", size, level).convert(mode).save(path, kind)
    pixels = View(16, 0.875).pixels(path)
    assert pixels.shape == (16, 16, 3)
    assert np.abs(pixels.astype(int) - level).max() <= 3


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    PICTURE.save("a", kind, save_all=True, append_images=[photo(2, PICTURE.size)])
    assert gap("a", PICTURE) < 8


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF"])
def test_a_truncated_file_is_refused(kind):
    PICTURE.save("a", kind)
    whole = Path("a").read_bytes()
    Path("a").write_bytes(whole[: len(whole) * 2 // 3])
    with pytest.raises(UnreadableImage):
        decoded("a")


JPEG_KINDS = [{}, {"progressive": True}, {"optimize": True, "subsampling": 0}, {"restart_marker_blocks": 1}]
JPEG_KINDS += [{"progressive": True, "restart_marker_rows": 1}]


def noisy_jpeg(options):
    noise = np.random.default_rng(0).integers(0, 128, (32, 48, 3), np.uint8)
    Image.fromarray(noise + np.asarray(photo(1, (48, 32))) // 2).save("whole.jpg", **options)
    return Path("whole.jpg").read_bytes()


@pytest.mark.parametrize("options", JPEG_KINDS)
@pytest.mark.parametrize("missing", [1, 2])
def test_a_jpeg_that_lacks_only_its_end_marker_is_read(options, missing):
    Path("a.jpg").write_bytes(noisy_jpeg(options)[:-missing])
    for source in ("a.jpg", Image.open("a.jpg")):
        np.testing.assert_array_equal(decoded(source), Image.open("whole.jpg"))
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("options", JPEG_KINDS)
def test_a_jpeg_that_lacks_any_of_its_picture_is_refused(options):
    whole = noisy_jpeg(options)
    at_markers = [end for end in range(len(whole) - 2) if 0xFF in whole[end - 2 : end + 1]]
    for end in (*at_markers, *range(len(whole) - 4, 0, -23)):
        Path("a.jpg").write_bytes(whole[:end])
        with pytest.raises(UnreadableImage):
            decoded("a.jpg")


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
def test_a_png_with_megabytes_of_text_is_read(before):
    PICTURE.save("a.png")
    png, text = Path("a.png").read_bytes(), b"zTXtnote\0\0" + zlib.compress(b"a" * 2_000_000)
    chunk, place = struct.pack(">I", len(text) - 4) + text + struct.pack(">I", zlib.crc32(text)), png.index(before) - 4
    Path("a.png").write_bytes(png[:place] + chunk + png[place:])
    assert gap("a.png", PICTURE) == 0


def test_a_photoshop_file_is_read_under_any_name():
    header = struct.pack(">4sH6xHIIHH14x", b"8BPS", 1, 3, PICTURE.height, PICTURE.width, 8, 3)
    Path("a.jpg").write_bytes(header + b"".join(band.tobytes() for band in PICTURE.split()))
    assert gap("a.jpg", PICTURE) == 0


def test_a_heic_gives_its_photo_and_not_its_thumbnail():
    heic = pillow_heif.from_pillow(photo(1, (256, 256)))
    heic.info["thumbnails"] = [128]
    heic.save("a.heic")
    assert pillow_heif.open_heif("a.heic").info["thumbnails"]
    np.testing.assert_array_equal(decoded("a.heic"), pillow_heif.open_heif("a.heic").to_pillow())


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_a_lack_of_memory_is_not_called_damage(monkeypatch, error):
    def fail(_):
        raise error

    PICTURE.save("a.jpg")
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)
    with pytest.raises(UnreadableImage, match=r"a.jpg: there is not enough memory to decode it\.$"):
        decoded("a.jpg")


def test_ordinary_photos_import_no_other_decoder_and_no_torch():
    PICTURE.save("a.jpg")
    code = f"import sys; sys.path.insert(0, {str(REPO / 'src')!r}); from quickvit.data.image import read_photo;"
    code += "read_photo('a.jpg', 64); assert not {'torch', 'tifffile', 'imagecodecs', 'pillow_heif'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "not an image"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "git lfs pull"),
    ],
)
def test_other_files_are_refused_with_the_cause(content, reason):
    Path("a.jpg").write_bytes(content)
    with pytest.raises(UnreadableImage, match=reason):
        decoded("a.jpg")


@pytest.mark.parametrize("side", [17_400, 60_000])
def test_an_image_over_the_limit_is_refused_from_its_header(side):
    Image.new("1", (1, 1)).save("a.png")
    png = Path("a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    Path("a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(UnreadableImage, match="300 megapixels"):
        decoded("a.png")


def test_a_200_megapixel_jpeg_is_decoded_small():
    Image.new("L", (16320, 12240), 77).save("a.jpg")
    result = read_photo("a.jpg", 256)
    assert (result.native_size, result.image.size) == ((16320, 12240), (2040, 1530))
    assert result.image.getpixel((5, 5)) == (77, 77, 77)


def test_a_panorama_is_cropped_not_stretched():
    panorama = Image.new("RGB", (60000, 2), "red")
    panorama.paste("blue", (29990, 0, 30010, 2))
    assert (View(224, 0.875).pixels(panorama) == [0, 0, 255]).all()
