"""Runs a model over a whole split, with each photo counted once however many processes share the work."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from quickvit.checkpoint import Checkpoint
from quickvit.data.augment import augment, centre_crops
from quickvit.data.dataset import Datasets
from quickvit.data.loader import Loader, in_batches
from quickvit.data.normalise import Normalise, channels_first
from quickvit.data.preprocess import Preprocessing
from quickvit.memory import BatchLimit
from quickvit.messages import progress_bar
from quickvit.metrics.scores import Scores
from quickvit.model.familiarity import Observation, observe
from quickvit.model.kernels import any_shape_attention
from quickvit.model.vit import VisionTransformer, Watch
from quickvit.runtime import Runtime, photos_to_score
from quickvit.task import Task
from quickvit.training.familiarity import companions, fit_familiarity
from quickvit.training.run import Run


def plain_views(loader: Loader, batches: list[np.ndarray]) -> Iterator[Tensor]:
    """The validation view of any split's photos: float [B, 3, S, S] on the device, from 0 to 255."""
    photos = loader.photos
    for batch, pixels in zip(batches, loader.batches(batches), strict=True):
        if photos.view.whole_frame and photos.view.crop_fraction:
            crops = torch.from_numpy(centre_crops(photos.facts["size"][batch], photos.view.crop_fraction))
            yield augment(pixels, loader.runtime.send(crops), photos.view.image_size, jitter=False)
        else:
            yield channels_first(pixels)


def run_over(function: Callable[[Tensor], Tensor], normalise: Normalise, loader: Loader, limit: BatchLimit) -> Tensor:
    """`function` of the validation view of every photo, in order, on the host."""
    runtime, processes = loader.runtime, loader.runtime.processes
    share = np.array_split(np.arange(len(loader.photos)), processes.size)[processes.rank]

    @torch.no_grad()
    def run_my_share(batch_size: int) -> list[Tensor]:
        results = []
        with progress_bar("scoring", len(share)) as bar, any_shape_attention():
            for images in map(normalise, plain_views(loader, in_batches(share, batch_size))):
                with runtime.autocast():
                    results.append(function(images).float())
                bar.update(len(images))
        return [torch.cat(results).cpu()] if results else []

    return torch.cat([part for parts in processes.gather(limit.run(run_my_share)) for part in parts])


@dataclass(frozen=True)
class Observer:
    """Gives a model's outputs, and its descriptors from the same pass."""

    model: VisionTransformer
    normalise: Normalise
    limit: BatchLimit

    @classmethod
    def of(cls, checkpoint: Checkpoint, runtime: Runtime) -> "Observer":
        model, normalise = checkpoint.build_model().to(runtime.device), Normalise(checkpoint.preprocessing)
        limit = BatchLimit(photos_to_score(runtime.device, model.architecture.kept_patches))
        return cls(model, normalise.to(runtime.device), limit)

    def features(self, loader: Loader) -> Tensor:
        return run_over(self.model.features, self.normalise, loader, self.limit)

    def __call__(self, loader: Loader, function: Callable[[Tensor, Watch], Tensor] | None = None) -> Observation:
        def side_by_side(images: Tensor) -> Tensor:
            return torch.cat([part.flatten(1).float() for part in observe(self.model, images, function)], dim=1)

        self.model.eval()
        dim, rows = self.model.architecture.embed_dim, run_over(side_by_side, self.normalise, loader, self.limit)
        return Observation(rows[:, : -2 * dim].contiguous(), rows[:, -2 * dim :].unflatten(1, (2, dim)))

    def familiarity(
        self, data: Datasets, runtime: Runtime, val: Observation, train: Observation | None = None
    ) -> dict[str, Tensor]:
        """The few training photos that it needs are run now, unless `train` has them all."""
        chosen, others = companions(data.train, data.val), val.descriptors[:0]
        if train:
            others = train.descriptors[chosen]
        elif len(chosen):
            others = self(Loader(data.train.photos.subset(chosen), runtime, gpu_share=0)).descriptors
        return fit_familiarity(val, data.families("val"), others, data.task.is_multi_label)


@torch.no_grad()
def scoring_seconds(model: VisionTransformer, runtime: Runtime, limit: BatchLimit) -> float:
    """For one photo, with all the processes sharing the work."""

    def timed(size: int) -> float:
        images = torch.zeros(size, 3, *[model.architecture.image_size] * 2, device=runtime.device)
        started = time.perf_counter()
        with runtime.autocast(), any_shape_attention():
            model.features(images).sum().item()  # waits for the device
        return (time.perf_counter() - started) / size

    model.eval()
    seconds = limit.run(lambda size: min(timed(size), timed(size)))  # the first pass may have to warm up
    return max(runtime.processes.gather(seconds)) / runtime.processes.size


class Validator:
    """Scores the model that is being trained. It holds each split's loader, so the photos go to the GPU only once."""

    def __init__(self, run: Run, model: VisionTransformer, data: Datasets, preprocessing: Preprocessing) -> None:
        self.model, self.data, self.preprocessing, self.runtime = model, data, preprocessing, run.runtime
        self.normalise = Normalise(preprocessing).to(run.runtime.device)
        self.loaders = {name: Loader(data.splits[name].photos, run.runtime) for name in ("train", "val")}
        size = photos_to_score(run.runtime.device, model.architecture.num_patches)
        self.limit = BatchLimit(
            size if run.runtime.device.type == "cuda" else min(size, run.settings.training.batch_size)
        )
        self.observer = Observer(model, self.normalise, self.limit)

    def run(self, function: Callable[[Tensor], Tensor], split: str) -> Tensor:
        self.model.eval()
        loader = self.loaders.get(split) or Loader(self.data.splits[split].photos, self.runtime, gpu_share=0)
        return run_over(function, self.normalise, loader, self.limit)

    @cached_property
    def seconds_a_photo(self) -> float:
        return scoring_seconds(self.model, self.runtime, self.limit)

    def observe_val(self) -> Observation:
        return self.observer(self.loaders["val"])

    def logits(self, split: str) -> Tensor:
        return self.run(self.model, split)

    def scores(self, split: str, logits: Tensor, task: Task, candidates: int = 1) -> Scores:
        folder, probabilities = self.data.splits[split], task.probabilities(logits).numpy()
        return task.scores(folder.classes, folder.photos.paths, folder.labels, probabilities, candidates)
