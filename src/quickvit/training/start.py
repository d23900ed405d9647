"""Where a run starts from: random weights, a pretrained model, or its own last.pth."""

import torch

from quickvit.checkpoint import Checkpoint, load_weights
from quickvit.data.dataset import Datasets
from quickvit.data.preprocess import Preprocessing
from quickvit.data.statistics import mean_and_std
from quickvit.messages import notice
from quickvit.model.architecture import Architecture
from quickvit.model.vit import VisionTransformer
from quickvit.settings import Settings
from quickvit.tokens.dropout import PatchDropout

FEW_PHOTOS_A_CLASS = 1500


def choose_preprocessing(data: Datasets, start: Checkpoint | None) -> Preprocessing:
    """Trained weights keep the mean and std that they know. New ones take the training set's."""
    photos = data.train.photos
    mean, std = (start.preprocessing.mean, start.preprocessing.std) if start else mean_and_std(photos.facts)
    return Preprocessing(photos.view.image_size, photos.view.crop_fraction, photos.view.value_range, mean, std)


def make_model(shape: Architecture, data: Datasets, settings: Settings, start: Checkpoint | None) -> VisionTransformer:
    training = settings.training
    torch.manual_seed(training.seed)
    model = VisionTransformer(shape, len(data.classes), training.dropout, training.drop_path)
    model.select = PatchDropout(training.patch_dropout)
    model.select_before = training.frozen_blocks(shape.depth)  # frozen blocks cannot adapt to missing patches
    model.initialise(settings.model.position_std)
    if start:
        weights = start.at_size(shape.image_size).model
        if start.classes != data.classes:
            weights |= {f"head.{name}": torch.zeros_like(value) for name, value in model.head.state_dict().items()}
        load_weights(model, weights)
    elif len(data.train) < FEW_PHOTOS_A_CLASS * len(data.classes):
        notice("That is few photos to learn from scratch: --preset probe or --preset finetune should do far better.")
    notice(
        f"Model: {settings.model.pretrained or 'from scratch'}, {shape.depth} blocks of width {shape.embed_dim}, "
        f"{shape.image_size} px in patches of {shape.patch_size}, "
        f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters."
    )
    return model
