import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from support import photo

from quickvit.data import families
from quickvit.data.cache import Cache
from quickvit.data.facts import FACTS, describe, identify
from quickvit.data.preprocess import View

SMOOTH = Image.Resampling.BILINEAR
CHANGES = {
    "mirrored": ImageOps.mirror,
    "turned": lambda image: image.rotate(90, expand=True),
    "tilted": lambda image: image.rotate(12, SMOOTH),
    "tilted onto a larger canvas": lambda image: image.rotate(-15, SMOOTH, expand=True),
    "cropped off-centre": lambda image: image.crop((0, 12, 104, 96)),
    "re-exposed": lambda image: image.point(lambda level: 0.6 * 255 * (level / 255) ** 1.4),
    "squashed": lambda image: image.resize((80, 80)),
    "all at once": lambda image: ImageOps.flip(image).rotate(7, SMOOTH).crop((14, 4, 124, 88)).point(lambda v: v * 1.2),
}


def scene(seed, size=(128, 96)):
    """Random shapes at several scales, as in a photo."""
    rng = np.random.default_rng(seed)
    layers = [rng.integers(20, 236, (size[1] // cell, size[0] // cell), np.uint8) for cell in (24, 12, 6)]
    layers = [np.asarray(Image.fromarray(layer).resize(size, Image.Resampling.BICUBIC)) for layer in layers]
    return Image.fromarray(np.mean(layers, axis=0).astype(np.uint8))


def scenes(count, first=0):
    return [scene(seed) for seed in range(first, first + count)]


def noisy(image, seed, strength=2):
    noise = np.random.default_rng(seed).normal(0, strength, image.size[::-1])
    return Image.fromarray((image + noise).clip(0, 255).astype(np.uint8))


def panning(count, step=6):
    """Frames of a camera that moves along one long scene."""
    wide = scene(1000, (128 + count * step, 96))
    return [wide.crop((left, 0, left + 128, 96)) for left in range(0, count * step, step)]


def members(groups):
    return sorted(np.flatnonzero(groups == first).tolist() for first in np.flatnonzero(np.bincount(groups) > 1))


@pytest.fixture
def read(clone):
    def read(*splits, names=None, image_size=16):
        """Write each split's images, and decode them."""
        shutil.rmtree("photos", ignore_errors=True)
        Path("photos").mkdir()
        names = iter(names or range(10**6))
        cache, photos = Cache(clone.settings(cache_dir="cache").data), []
        for number, images in enumerate(splits):
            paths = [f"photos/{next(names)}.png" for _ in images]
            for image, path in zip(images, paths, strict=True):
                image.save(path, compress_level=0)
            photos.append(cache.photos(str(number), paths, View(image_size, 0.875))[0])
        return photos, cache

    return read


@pytest.fixture
def find(read):
    def find(*splits, labels=None, **options):
        photos, cache = read(*splits, **options)
        return families.find_families(photos, np.array(labels or [0] * sum(map(len, splits)), np.int64), cache)

    return find


@pytest.mark.parametrize("kind", CHANGES)
def test_each_kind_of_copy_joins_its_original_and_nothing_else(find, kind):
    originals = scenes(40)
    found = find(originals, [CHANGES[kind](image) for image in originals[:10]])
    assert found.groups.tolist() == [*range(40), *range(10)]
    assert found.twins.tolist() == [[number, 40 + number] for number in range(10)]


def test_video_frames_chain_but_only_near_ones_are_twins(find):
    found = find(panning(30) + scenes(40))
    assert members(found.groups) == [list(range(30))]
    assert set(found.twins.ravel()) == set(range(30))
    assert np.diff(found.twins).max() < 10


def test_no_chain_swallows_a_class(find):
    found = find(panning(80))
    assert 20 <= np.bincount(found.groups).max() <= 40


def test_weak_links_build_only_small_families():
    links = np.array([((number, number + 1), 0.7, False, True) for number in range(999)], families.LINK)
    assert np.bincount(families._grow_families(links, np.zeros(1000, int))).max() == 50


def test_close_twins_hide_no_others(find):
    crop = CHANGES["cropped off-centre"](scene(0))
    bursts = [[noisy(image, seed) for seed in range(12)] for image in (scene(0), crop)]
    found = find(scenes(80, first=1) + bursts[0], bursts[1][:6], bursts[1][6:])
    assert members(found.groups) == [list(range(80, 104))]
    splits = np.repeat([0, 1, 2], [92, 6, 6])
    reached = {(a, splits[b]) for pair in found.twins.tolist() for a, b in (pair, pair[::-1])}
    assert reached >= {(index, split) for index in range(80, 104) for split in {0, 1, 2} - {splits[index]}}


def form(number, template=0):
    page = scene(template).point(lambda level: 255 if level > 120 else 60)
    ImageDraw.Draw(page).text((50, 40), str(number), 128)
    return page


def test_forms_are_not_twins(find):
    found = find([form(number) for number in range(30)])
    assert not members(found.groups) and not len(found.twins)


def test_a_look_that_other_classes_share_makes_no_twins(find):
    forms = [form(number, template=number % 5) for number in range(60)]
    assert len(find(forms).twins)  # alone, these could be five still scenes
    assert not len(find(forms, labels=[number % 2 for number in range(60)]).twins)


def test_smooth_and_blank_photos_are_not_twins(find):
    assert not len(find([photo(seed) for seed in range(200)]).twins)
    found = find([Image.new("L", (40, 1 + level), level) for level in (0, 1, 100, 255)])
    assert not members(found.groups)


def test_only_photos_with_one_label_are_linked(find):
    found = find([*scenes(4), ImageOps.mirror(scene(0)), ImageOps.mirror(scene(1))], labels=[0, 0, 0, 0, 0, 1])
    assert members(found.groups) == found.twins.tolist() == [[0, 4]]


@pytest.mark.parametrize("counts", [(0,), (1,), (2, 0)])
def test_a_few_photos_are_no_trouble(find, counts):
    found = find(*map(scenes, counts))
    assert found.groups.tolist() == list(range(sum(counts))) and found.twins.shape == (0, 2)


def test_the_result_follows_the_content(find, monkeypatch):
    images = panning(40) + scenes(20) + [change(scene(seed)) for seed, change in enumerate(CHANGES.values())]
    labels = [0] * 40 + [1] * 28
    expected = members(find(images, labels=labels).groups)
    assert len(expected) >= 10  # eight pairs, and a chain that had to be cut somewhere

    monkeypatch.setattr(families, "BATCH", 8)
    order = np.random.default_rng(0).permutation(len(images))
    shuffled = [images[index] for index in order]
    found = find(shuffled[:50], shuffled[50:], labels=[1 - labels[index] for index in order], image_size=48)
    assert members(found.groups[np.argsort(order)]) == expected
    assert (found.groups <= np.arange(len(images))).all()


def roboflow(*stems):
    return [f"{stem}_jpg.rf.{number:032x}" for number, stem in enumerate(stems)]


def test_roboflow_names_link_what_the_pictures_cannot(find):
    val = [ImageOps.mirror(scene(0)), scene(98), scene(99)]
    found = find(scenes(8), val, names=roboflow(*"abcdefgg", *"abx"))
    assert members(found.groups) == [[0, 8], [1, 9], [6, 7]]
    assert found.twins.tolist() == [[0, 8], [1, 9]]


def test_generic_roboflow_names_make_no_twins(find):
    numbered_by_split = find(scenes(8), scenes(4, first=8), names=roboflow(*range(8), *range(4)))
    assert not len(numbered_by_split.twins)

    val = [ImageOps.mirror(scene(0)), scene(99)]
    reused_by_classes = find(scenes(8), val, names=roboflow(*"a1bc1def", *"a1"), labels=[0] * 4 + [1] * 4 + [0, 0])
    assert reused_by_classes.twins.tolist() == [[0, 8]]
    assert members(reused_by_classes.groups) == [[0, 8], [1, 9]]

    assert not members(find(scenes(60), names=roboflow(*["image"] * 60)).groups)


def test_a_second_start_matches_nothing_until_something_changes(read, monkeypatch):
    photos, cache = read([*scenes(5), ImageOps.mirror(scene(0))])
    labels = np.zeros(6, np.int64)
    families.find_families(photos, labels, cache)
    with monkeypatch.context() as patch:
        patch.delattr(families, "Matcher")
        assert families.find_families(photos, labels, cache).twins.tolist() == [[0, 5]]
    assert not len(families.find_families(photos, np.arange(6) // 5, cache).twins)
    for path in Path("cache").glob("*/result.npy"):
        path.write_bytes(path.read_bytes()[:-5])
    assert families.find_families(photos, labels, cache).twins.tolist() == [[0, 5]]


def test_identify_agrees_with_the_facts():
    photo(0, (300, 200)).save("photo.jpg")
    decoded = View(32, None).decode("photo.jpg")
    (facts,) = np.array([describe("photo.jpg", decoded, None, 0)], FACTS)
    np.testing.assert_equal(identify("photo.jpg", decoded), (facts["digest"], facts["grey"]))
