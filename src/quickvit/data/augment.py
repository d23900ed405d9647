"""Crop, flip and colour jitter for a whole batch on the device, with separate parameters for each photo.

A photo's augmentation parameters are a row of eight numbers, which the host draws from the seed and the epoch.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quickvit.data.normalise import channels_first, grey
from quickvit.settings import ViewSettings

MAX_ASPECT = 4 / 3
CROP_TRIES = 10
WHOLE_SHARE = 0.5  # of the training views are not cropped, since what the label is about may lie at the edge
MAX_ZOOM = 0.15  # of the side


def draw_augmentations(sizes: np.ndarray, settings: ViewSettings, rng: np.random.Generator) -> np.ndarray:
    """[N, 2] native sizes -> [N, 8]: left, top, width, height as shares of the frame; flip; three colour factors."""
    count = len(sizes)
    # The cache holds squares. A model that sees centre crops needs true shapes; one that sees whole photos, squeezed.
    aspect = sizes[:, :1] / sizes[:, 1:] if settings.crop_fraction else np.ones((count, 1))
    box = _box_shape(aspect, aspect.clip(1 / MAX_ASPECT, MAX_ASPECT))  # for photos that no try fits
    fitted = np.zeros(count, bool)
    for _ in range(CROP_TRIES):
        area = rng.uniform(settings.min_crop_area, 1, (count, 1))
        stretch = np.sqrt(MAX_ASPECT ** rng.uniform(-1, 1, (count, 1)) / aspect)
        attempt = np.sqrt(area) * np.hstack([stretch, 1 / stretch])
        fits = ~fitted & (attempt <= 1).all(axis=1)
        box[fits] = attempt[fits]
        fitted |= fits
    corner = (1 - box) * np.where(fitted[:, None], rng.random((count, 2)), 0.5)
    flip = (rng.random((count, 1)) < 0.5) & (settings.flip is not False)
    colour = rng.uniform(1 - settings.jitter, 1 + settings.jitter, (count, 3))
    if not settings.crop_fraction:
        is_whole = rng.random(count) < WHOLE_SHARE
        corner[is_whole], box[is_whole] = 0, 1
    return np.hstack([corner, box, flip, colour]).astype(np.float32)


def centre_crops(sizes: np.ndarray, crop_fraction: float | None) -> np.ndarray:
    """Parameters that cut the validation view out of a cached frame."""
    box = _box_shape(sizes[:, :1] / sizes[:, 1:], 1.0) * crop_fraction if crop_fraction else np.ones(sizes.shape)
    return np.hstack([(1 - box) / 2, box, np.zeros((len(box), 1)), np.ones((len(box), 3))]).astype(np.float32)


def zoomed_crops(sizes: np.ndarray, crop_fraction: float | None, flip: bool, rng: np.random.Generator) -> np.ndarray:
    """Random crops from just inside the validation view, for which an answer about that view still holds."""
    parameters = centre_crops(sizes, crop_fraction)
    spare = parameters[:, 2:4] * rng.uniform(0, MAX_ZOOM, (len(parameters), 1))
    if not crop_fraction:
        spare[rng.random(len(spare)) < WHOLE_SHARE] = 0
    parameters[:, :2] += spare * rng.random(spare.shape)
    parameters[:, 2:4] -= spare
    parameters[:, 4] = (rng.random(len(parameters)) < 0.5) & flip
    return parameters


def _box_shape(aspect: np.ndarray, box_aspect: np.ndarray | float) -> np.ndarray:
    """Width and height, as shares of the photo, of the largest box with this aspect."""
    return np.hstack([box_aspect / aspect, aspect / box_aspect]).clip(max=1)


def augment(frames: Tensor, parameters: Tensor, size: int, jitter: bool = True) -> Tensor:
    """uint8 [B, F, F, 3] and [B, 8] parameters -> float [B, 3, size, size], from 0 to 255."""
    left, top, width, height, flip, brightness, contrast, saturation = parameters.unbind(dim=1)
    xs = _sample_points(left, width, frames.shape[2], size)  # [B, size]
    xs = torch.where(flip[:, None] > 0, xs.flip(1), xs)
    ys = _sample_points(top, height, frames.shape[1], size)
    # One look-up crops, resizes and flips. A frame is barely larger than its crops, so only start_scale aliases.
    grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=-1)  # [B, size, size, 2]
    images = F.grid_sample(channels_first(frames), grid, align_corners=False)
    if jitter:
        images = _blend(images, images.new_zeros(()), brightness)
        images = _blend(images, grey(images).mean(dim=(2, 3), keepdim=True), contrast)
        images = _blend(images, grey(images), saturation)
    return images


def _sample_points(start: Tensor, length: Tensor, frame_side: int, size: int) -> Tensor:
    """[B, size]: where each output pixel's centre lies in the frame, from -1 to 1, never reading outside the crop."""
    start, length, half_pixel = start[:, None], length[:, None], 0.5 / frame_side
    points = start + length * (torch.arange(size, device=start.device) + 0.5) / size
    points = points.clamp(start + half_pixel, start + length - half_pixel)
    return 2 * points.clamp(half_pixel, 1 - half_pixel) - 1


def _blend(images: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(other, images, factor[:, None, None, None]).clamp_(0, 255)
