"""What training minimises: from cached bytes to one loss, in one module that can be compiled whole."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.data.augment import augment
from quickvit.data.normalise import Normalise
from quickvit.data.preprocess import Preprocessing
from quickvit.messages import notice
from quickvit.model.vit import VisionTransformer
from quickvit.runtime import Runtime
from quickvit.settings import Settings
from quickvit.training.reconstruction import BLOCKS_READ, FINAL_WEIGHT, Decoder
from quickvit.training.schedule import cosine_fall, training_grid


class Objective(nn.Module):
    mae_weight: Tensor  # a tensor, since a changing number would be compiled again at each update

    def __init__(
        self, model: VisionTransformer, preprocessing: Preprocessing, settings: Settings, runtime: Runtime
    ) -> None:
        super().__init__()
        self.model = model
        self.normalise = Normalise(preprocessing).to(runtime.device)
        self.jitter = settings.view.jitter > 0
        self.label_smoothing = settings.training.label_smoothing
        self.runtime, self.view_size = runtime, preprocessing.view.image_size
        self.start_scale = settings.training.start_scale
        if self.start_scale < 1 and (model.shape.drops_patches or preprocessing.shrink_from):
            notice("start_scale is off, since this model leaves out a set number of patches or rows.")
            self.start_scale = 1.0
        self.first_mae_weight = settings.training.mae_weight
        self.decoder = Decoder(model.shape).to(runtime.device) if self.first_mae_weight else None
        self.register_buffer("mae_weight", torch.tensor(self.first_mae_weight, device=runtime.device))

    def set_progress(self, share_done: float) -> None:
        if self.start_scale < 1:
            shape = self.model.shape
            self.view_size = shape.patch_size * training_grid(share_done, shape.grid_size, self.start_scale)
        if self.decoder:
            self.mae_weight.fill_(self.first_mae_weight * (FINAL_WEIGHT + (1 - FINAL_WEIGHT) * cosine_fall(share_done)))

    def forward(self, frames: Tensor, draws: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Each photo's weight is 1 over the size of its whole update, so the parts add up to the mean loss."""
        images = self.normalise(augment(frames, draws, self.view_size, self.jitter))
        with self.runtime.autocast():
            logits, errors = self.classify_and_redraw(images) if self.decoder else (self.model(images), 0.0)
        losses = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=self.label_smoothing)
        return ((losses + self.mae_weight * errors) * weights).sum()

    def classify_and_redraw(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and each photo's error in redrawing its dropped patches, from one pass."""
        model = self.model
        assert model.router is not None and self.decoder is not None
        early = min(BLOCKS_READ, model.shape.depth - 1)  # the last block leaves only the CLS token
        tokens, kept = model.router(model.embed(images))
        tokens = model.encode(tokens, part=slice(early))
        errors = self.decoder(tokens, kept, images)
        return model.head(model.pool(model.encode(tokens, part=slice(early, None)))), errors
