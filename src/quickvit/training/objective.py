"""What training minimises: from cached bytes to one loss, in one module that can be compiled whole."""

import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.data.augment import augment
from quickvit.data.normalise import Normalise
from quickvit.data.preprocess import Preprocessing
from quickvit.model.vit import VisionTransformer
from quickvit.runtime import Runtime
from quickvit.settings import Settings


class Objective(nn.Module):
    def __init__(
        self, model: VisionTransformer, preprocessing: Preprocessing, settings: Settings, runtime: Runtime
    ) -> None:
        super().__init__()
        self.model = model
        self.normalise = Normalise(preprocessing).to(runtime.device)
        self.jitter = settings.view.jitter > 0
        self.label_smoothing = settings.training.label_smoothing
        self.runtime = runtime

    def forward(self, frames: Tensor, draws: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Each photo's weight is 1 over the size of its whole update, so the parts add up to the mean loss."""
        images = self.normalise(augment(frames, draws, self.model.shape.image_size, self.jitter))
        with self.runtime.autocast():
            logits = self.model(images)
        losses = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=self.label_smoothing)
        return (losses * weights).sum()
