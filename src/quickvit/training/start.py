"""Where a run starts from: random weights, a pretrained model, or its own last.pth."""

from dataclasses import replace

import torch

from quickvit.analysis.cost import multiply_adds
from quickvit.checkpoint import Checkpoint, load_weights
from quickvit.data.dataset import Datasets
from quickvit.data.preprocess import Preprocessing
from quickvit.data.statistics import mean_and_std
from quickvit.messages import UserError, notice
from quickvit.model.architecture import Architecture
from quickvit.model.vit import VisionTransformer
from quickvit.settings import Settings
from quickvit.tokens.dropout import PatchDropout

FEW_PHOTOS_A_CLASS = 1500


def choose_preprocessing(
    shape: Architecture, data: Datasets, settings: Settings, start: Checkpoint | None
) -> Preprocessing:
    """Trained weights keep the mean and std that they know. New ones take the training set's."""
    photos = data.train.photos
    mean, std = (start.preprocessing.mean, start.preprocessing.std) if start else mean_and_std(photos.facts)
    if start and start.preprocessing.centre < 1:
        notice("These weights were taught on the middle of each photo. From here on they see all of it.")
    view, source_size = photos.view, settings.view.drop_rows_from
    plain = Preprocessing(shape.image_size, view.crop_fraction, view.value_range, mean, std, settings.view.grayscale)
    return replace(plain, shrink_from=source_size, drop_rows=True) if source_size else plain


def make_model(shape: Architecture, data: Datasets, settings: Settings, start: Checkpoint | None) -> VisionTransformer:
    training = settings.training
    torch.manual_seed(training.seed)
    model = VisionTransformer(shape, len(data.classes), training.dropout, training.drop_path)
    if not shape.drops_patches:  # frozen blocks cannot adapt to missing patches, so they get all
        model.patch_drop = PatchDropout(training.patch_dropout, before_block=training.frozen_blocks(shape.depth))
    elif training.patch_dropout:
        notice("patch_dropout is off, since this model already leaves patches out.")
    model.initialise(settings.model.position_std, settings.model.positions)
    if start:
        fresh_router = {name: value for name, value in model.state_dict().items() if name.startswith("router.")}
        weights = fresh_router | (start if fresh_router else start.plain()).at_size(shape.image_size).model
        if start.classes != data.classes:
            if not (training.epochs or training.linear_fit):
                raise UserError("epochs is 0, but these classes need a new head. Use 1 or more, or --linear-fit.")
            weights |= {f"head.{name}": torch.zeros_like(value) for name, value in model.head.state_dict().items()}
        load_weights(model, weights)
    elif len(data.train) < FEW_PHOTOS_A_CLASS * len(data.classes):
        notice("That is few photos to learn from scratch: --preset probe or --preset finetune should do far better.")
    notice(
        f"Model: {settings.model.pretrained or 'from scratch'}, {shape.depth} blocks of width {shape.embed_dim}, "
        f"{shape.image_size} px in patches of {shape.patch_size}, "
        f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters, "
        f"{multiply_adds(shape, len(data.classes)) / 1e9:.3g} billion multiply-adds a photo."
    )
    return model
