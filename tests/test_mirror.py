"""Classes that a horizontal flip would merge are found from the photos alone."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from support import photo

from quickvit.data.cache import Photos
from quickvit.data.facts import FACTS
from quickvit.data.mirror import mirrored_classes
from quickvit.data.preprocess import View
from quickvit.data.shapes import describe_both_ways

ARROW = np.array([(-1, -0.2), (0.2, -0.2), (0.2, -0.6), (1, 0), (0.2, 0.6), (0.2, 0.2), (-1, 0.2)])
ARROWS = {"right": ARROW, "left": ARROW * [-1, 1], "down": ARROW[:, ::-1], "up": -ARROW[:, ::-1]}


def drawing(subject, rng, side, backdrop=None, clutter=3):
    """The subject in any place, size and colour, among other shapes."""

    def colour():
        return tuple(rng.integers(0, 256, 3).tolist())

    image = backdrop.copy() if backdrop else Image.new("RGB", (128, 128), colour())
    draw = ImageDraw.Draw(image)
    for shape in rng.choice([draw.ellipse, draw.rectangle], clutter):
        corner = rng.uniform(-10, 118, 2)
        shape([*corner, *corner + rng.uniform(5, 30, 2)], colour())
    size = rng.uniform(20, 45)
    centre = rng.uniform(size, 128 - size, 2)
    subject = rng.choice(["left", "right"]) if subject == "either way" else subject
    if subject in ARROWS:
        draw.polygon((ARROWS[subject] * size + centre).ravel().tolist(), colour())
    elif subject.startswith("ball"):
        centre[0] = rng.uniform(15, 50) + 63 * (subject == "ball on the right")
        draw.ellipse([*centre - size / 3, *centre + size / 3], colour())
    else:
        draw.text(tuple(centre), subject, colour(), ImageFont.load_default(2.4 * size), "mm")
    return np.asarray(image.resize((side, side)))


def as_photos(pixels):
    facts = np.zeros(len(pixels), FACTS)
    facts["row"] = np.arange(len(pixels))
    return Photos([""] * len(facts), facts, View(pixels.shape[1], 1.0), pixels, 1)


def verdict(subjects, count=50, side=64, seed=0, **options):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(subjects)), count))
    pixels = np.stack([drawing(subjects[label], rng, side, **options) for label in labels])
    return mirrored_classes(as_photos(pixels), labels)


@pytest.mark.parametrize("subjects", [["left", "right"], "bd", ["ball on the left", "ball on the right"]])
@pytest.mark.parametrize(("side", "count", "clutter"), [(16, 100, 1), (37, 60, 3), (300, 60, 3), (64, 12, 0)])
def test_mirror_images_are_found(subjects, side, count, clutter):
    assert verdict(subjects, count, side, clutter=clutter) == (0, 1)


def test_the_pair_is_picked_out_from_other_classes():
    assert verdict(["up", "left", "k", "down", "x", "right", "o"], [50, 50, 0, 50, 1, 20, 50]) == (1, 5)


@pytest.mark.parametrize("subjects", [["left", "right"], ["ball on the left", "ball on the right"]])
def test_a_lopsided_backdrop_does_not_hide_the_pair(subjects):
    assert verdict(subjects, 120, backdrop=photo(1, (128, 128))) == (0, 1)


@pytest.mark.parametrize("subjects", [["up", "down"], ["either way", "up"], ["right", "right"], "bkfx", "ce"])
@pytest.mark.parametrize("seed", range(2))
def test_other_classes_keep_the_flip_even_if_each_faces_one_way(subjects, seed):
    assert verdict(subjects, seed=seed) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [[0, 1], [0] * 9 + [1], [0] * 9 + [1] * 9])
def test_few_or_blank_photos_are_no_evidence(labels):
    assert mirrored_classes(as_photos(np.full((len(labels), 16, 16, 3), 9, np.uint8)), np.array(labels)) is None


@pytest.mark.parametrize(("classes", "most"), [(2, 1200), (2000, 8000)])
def test_a_bounded_sample_is_read_and_chance_finds_no_pair(monkeypatch, classes, most):
    pixels, read = np.random.default_rng(0).integers(0, 256, (20_000, 16, 16, 3), np.uint8), []
    monkeypatch.setattr(Photos, "read", lambda _, batches: (read.extend(batch) or pixels[batch] for batch in batches))
    assert mirrored_classes(as_photos(pixels), np.arange(len(pixels)) % classes) is None
    assert len(read) <= most


def test_the_features_of_a_mirror_image_need_no_second_look():
    pixels = np.stack([photo(seed, (64, 64)) for seed in range(3)])
    for features, of_flipped in zip(describe_both_ways(pixels), describe_both_ways(pixels[:, :, ::-1]), strict=True):
        np.testing.assert_allclose(features[1], of_flipped[0], atol=2e-3)
