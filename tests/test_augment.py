from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import photo, write_set
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

from quickvit.data.augment import augment, centre_crops, draw_augmentations
from quickvit.data.preprocess import View
from quickvit.data.samples import font_for, to_image
from quickvit.settings import ViewSettings

RECIPE = ViewSettings(
    min_crop_area=0.7, flip=True, jitter=0.2, crop_fraction=0.875, grayscale=False, drop_rows_from=None
)


@given(st.integers(0, 10**6), st.sampled_from([12, 28, 48]))
def test_a_batch_matches_torchvision_for_the_same_parameters(seed, size):
    rng = np.random.default_rng(seed)
    frames = torch.from_numpy(rng.integers(0, 256, (4, 32, 32, 3), np.uint8))
    draws, expected = [], []
    for frame in frames:
        width, height = rng.integers(6, 33, 2).tolist()
        left, top, flip = (int(rng.integers(limit)) for limit in (33 - width, 33 - height, 2))
        brightness, contrast, saturation = rng.uniform(0.6, 1.4, 3).tolist()
        draws.append([left / 32, top / 32, width / 32, height / 32, flip, brightness, contrast, saturation])
        image = tv.resized_crop(frame.permute(2, 0, 1) / 255, top, left, height, width, [size, size], antialias=False)
        image = tv.horizontal_flip(image) if flip else image
        expected.append(
            tv.adjust_saturation(tv.adjust_contrast(tv.adjust_brightness(image, brightness), contrast), saturation)
        )
    torch.testing.assert_close(
        augment(frames, torch.tensor(draws), size) / 255, torch.stack(expected), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("width", "height"), [(500, 375), (300, 300), (200, 1500)])
def test_crops_are_drawn_as_torchvision_draws_them(width, height):
    torch.manual_seed(0)
    blank = torch.empty(1, height, width)
    theirs = np.array([v2.RandomResizedCrop.get_params(blank, [0.7, 1], [3 / 4, 4 / 3]) for _ in range(1500)])
    theirs = theirs[:, [1, 0, 3, 2]] / [width, height, width, height]
    ours = draw_augmentations(np.tile([width, height], (1500, 1)), RECIPE, np.random.default_rng(0))
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(ours[:, :4], axis=0), statistic(theirs, axis=0), atol=0.01)
    assert 0.45 < ours[:, 4].mean() < 0.55
    assert ours[:, 5:].min() == pytest.approx(0.8, abs=0.01)
    assert len(np.unique(ours, axis=0)) == 1500


def test_flip_can_be_turned_off():
    assert not draw_augmentations(np.ones((50, 2)), replace(RECIPE, flip=False), np.random.default_rng(0))[:, 4].any()


@pytest.mark.parametrize("size", [(500, 375), (301, 777), (100, 100)])
def test_the_validation_view_is_resize_then_centre_crop(size):
    image = photo(0, size)
    expected = v2.CenterCrop(224)(v2.Resize(256, v2.InterpolationMode.BICUBIC)(image))
    assert np.abs(View(224, 0.875).pixels(image) - np.asarray(expected, int)).max() <= 2

    frame = torch.tensor(View(224, 0.875, whole_frame=True).pixels(image))[None]
    from_frame = augment(frame, torch.from_numpy(centre_crops(np.array([size]), 0.875)), 224)[0]
    assert np.abs(to_image(from_frame) - np.asarray(expected, int)).mean() < 1.5


def test_the_sample_grid_clamps_before_it_casts():
    assert to_image(torch.tensor([-3.0, 100.0, 258.0]).view(3, 1, 1)).getpixel((0, 0)) == (0, 100, 255)


def test_names_are_never_drawn_as_boxes(clone):
    assert font_for("cat")
    assert font_for("\U0010fffd") is None
    write_set("data", ("cat", "\U0010fffd"))
    assert "calls it class 1" in clone.train("--check").err
    assert Image.open("weights/samples.png").width > 800
