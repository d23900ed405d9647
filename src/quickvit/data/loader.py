"""Gets batches of bytes to the device: from the GPU's own memory if they fit, else from the cache or the files."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from quickvit.data.cache import Photos
from quickvit.runtime import Runtime

GPU_SHARE = 0.4  # of the free memory, for one split; the model needs the rest


def in_batches(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


class Loader:
    def __init__(self, photos: Photos, runtime: Runtime, gpu_share: float = GPU_SHARE) -> None:
        self.photos, self.runtime = photos, runtime
        self.resident: Tensor | None = None
        shape = (len(photos), photos.view.side, photos.view.side, 3)
        if runtime.device.type == "cuda" and np.prod(shape) < gpu_share * torch.cuda.mem_get_info(runtime.device)[0]:
            try:
                resident = torch.empty(shape, dtype=torch.uint8, device=runtime.device)
            except torch.OutOfMemoryError:  # another program has just taken it
                return
            parts = in_batches(np.arange(len(photos)), 256)
            for part, pixels in zip(parts, photos.read(parts), strict=True):
                resident[part[0] : part[-1] + 1] = torch.from_numpy(pixels)
            self.resident = resident

    def batches(self, batches: list[np.ndarray]) -> Iterator[Tensor]:
        """uint8 [B, side, side, 3] on the device, for each batch of indices."""
        if (resident := self.resident) is not None:
            return (resident[self.runtime.send(torch.tensor(batch))] for batch in batches)
        return (self.runtime.send(torch.from_numpy(pixels)) for pixels in self.photos.read(batches))

    @property
    def place(self) -> str:
        if self.resident is not None:
            return "held on the GPU"
        if self.photos.mapped is not None:
            return "read from the cache"
        return "streaming from their files, since the cache has no room for them (see cache_gb and cache_dir)"
