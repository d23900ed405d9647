"""From pixel values to the model's input, on the device."""

import torch
from PIL import Image
from torch import Tensor, nn

from quickvit.data.preprocess import Preprocessing
from quickvit.resize import resize_matrix


def channels_first(pixels: Tensor) -> Tensor:
    """uint8 [B, H, W, 3] -> float [B, 3, H, W], still from 0 to 255."""
    return pixels.float().permute(0, 3, 1, 2)


def to_image(image: Tensor) -> Image.Image:
    """[3, H, W] from about 0 to 255. Unclamped, a value just past either end would wrap round to the other."""
    return Image.fromarray(image.clamp(0, 255).round().byte().permute(1, 2, 0).numpy())


def grey(images: Tensor) -> Tensor:
    """[B, 3, H, W] -> [B, 1, H, W]"""
    red, green, blue = images.split(1, dim=1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor
    kept_rows: Tensor | None
    blend: Tensor | None

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.grayscale = preprocessing.grayscale
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std).view(3, 1, 1))
        source, size = preprocessing.view.image_size, preprocessing.image_size
        kept_rows = blend = None
        if source != size and preprocessing.drop_rows:
            kept_rows = (2 * torch.arange(size) + 1) * source // (2 * size)  # the row under each new row's centre
        elif source != size or preprocessing.centre < 1:
            blend = resize_matrix(source, size, edge=round(source * (1 - preprocessing.centre) / 2))
        self.register_buffer("kept_rows", kept_rows)
        self.register_buffer("blend", blend)

    def reduce(self, images: Tensor) -> Tensor:
        """Leave out the pixels and the colour that this model does not get. Still from 0 to 255."""
        if self.kept_rows is not None:
            images = images.index_select(2, self.kept_rows).index_select(3, self.kept_rows)
        if self.blend is not None:
            images = ((images @ self.blend.T).mT @ self.blend.T).mT
        return grey(images).expand(-1, 3, -1, -1) if self.grayscale else images

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] from 0 to 255 -> [B, 3, image_size, image_size], with mean 0 and deviation 1."""
        return (self.reduce(images) - self.mean) / self.std
