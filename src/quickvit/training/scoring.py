"""Runs a model over a whole split, with each photo counted once however many processes share the work."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from quickvit.data.augment import augment, centre_draws
from quickvit.data.loader import Loader, in_batches
from quickvit.data.normalise import Normalise, channels_first
from quickvit.messages import progress_bar


def plain_views(loader: Loader, batches: list[np.ndarray]) -> Iterator[Tensor]:
    """The validation view of any split's photos: float [B, 3, S, S] on the device, from 0 to 255."""
    photos = loader.photos
    for batch, pixels in zip(batches, loader.batches(batches), strict=True):
        if photos.view.whole_frame:
            draws = torch.from_numpy(centre_draws(photos.facts["size"][batch], photos.view.crop_fraction))
            yield augment(pixels, loader.runtime.send(draws), photos.view.image_size, jitter=False)
        else:
            yield channels_first(pixels)


@torch.no_grad()
def run_over(function: Callable[[Tensor], Tensor], normalise: Normalise, loader: Loader, batch_size: int) -> Tensor:
    """`function` of the validation view of every photo, in order, on the host."""
    runtime, team, photos = loader.runtime, loader.runtime.team, loader.photos
    shares = np.array_split(np.arange(len(photos)), team.size)
    batches = in_batches(shares[team.rank], batch_size)
    results = []
    with progress_bar("scoring", len(shares[team.rank])) as bar:
        for images in map(normalise, plain_views(loader, batches)):
            with runtime.autocast():
                results.append(function(images).float())
            bar.update(len(images))
    mine = [torch.cat(results).cpu()] if results else []
    return torch.cat([part for share in team.gather(mine) for part in share])
