"""The stages before the first update: the photos, the model, the schedule and the optimiser."""

from dataclasses import replace

import torch

from quickvit.checkpoint import Checkpoint, load_weights
from quickvit.data.dataset import Datasets, load_datasets
from quickvit.data.mirror import mirrored_classes
from quickvit.data.preprocess import Preprocessing, View
from quickvit.data.samples import save_samples
from quickvit.data.seen import PARTIAL_RECORD
from quickvit.data.split_table import write_split
from quickvit.data.statistics import mean_and_std
from quickvit.data.summary import summarise
from quickvit.files import write_text
from quickvit.messages import UserError, notice
from quickvit.model.architecture import Architecture
from quickvit.model.cost import multiply_adds
from quickvit.model.factory import create_model
from quickvit.model.vit import VisionTransformer
from quickvit.runtime import micro_batch_size
from quickvit.settings import Settings
from quickvit.training.batches import Augment
from quickvit.training.loop import Updater
from quickvit.training.objective import Objective
from quickvit.training.optimizer import add_to_optimizer, freeze, make_optimizer
from quickvit.training.run import Run
from quickvit.training.schedule import Schedule, growing_sizes

FEW_PHOTOS_A_CLASS = 1500


def keeping_the_view(settings: Settings, start: Checkpoint | None) -> Settings:
    """One of our own checkpoints goes on seeing photos as it learned to, except where the user has said otherwise."""
    if not (start and start.classes):
        return settings
    learned, overrides = start.preprocessing, settings.overrides

    def is_named(*names: str) -> bool:
        """A preset does not count: its sizes are meant for the backbone that it names."""
        values = settings.flat()
        return any(name in overrides.chosen or (values[name] and name not in overrides.preset) for name in names)

    kept: dict[str, object] = {}
    if not is_named("image_size", "grid_size", "drop_rows_from"):
        kept |= {"image_size": learned.image_size, "drop_rows_from": learned.shrink_from if learned.drop_rows else None}
    kept |= {name: getattr(learned, name) for name in ("crop_fraction", "grayscale") if not is_named(name)}
    if start.architecture.mirror_view and not is_named("mirror_view"):
        kept["mirror_view"] = True
    return settings.settled(kept)


def datasets_for(
    settings: Settings, image_size: int, start: Checkpoint | None, in_name_order: bool = False
) -> Datasets:
    if (source_size := settings.view.drop_rows_from or image_size) < image_size:
        raise UserError(f"drop_rows_from is {source_size}, which is under image_size {image_size}. Raise it.")
    view = View(source_size, settings.view.crop_fraction)
    if not start:
        return load_datasets(settings.data, view, settings.training.seed)
    view = replace(view, value_range=start.preprocessing.value_range)
    return load_datasets(settings.data, view, settings.training.seed, start.seen, start.classes, in_name_order)


def load_data(run: Run, image_size: int, start: Checkpoint | None) -> Datasets:
    settings = run.settings
    data = datasets_for(settings, image_size, start, bool(run.state and run.state.progress.in_name_order))
    notice(summarise(data))
    if (
        data.is_imbalanced
        and settings.training.epochs
        and not (settings.data.rebalance or settings.training.balanced_loss)
    ):
        notice("--balanced-loss makes a rare class count as much as a common one.")
    if not data.seen.is_complete:
        notice(PARTIAL_RECORD)
    if len(set(run.runtime.processes.gather(data.signature))) > 1:
        raise UserError("the machines see different photos in data_dir. Give each the same copy.")
    if run.resumed and run.state:
        if changed := sorted(set(run.resumed.classes) ^ set(data.classes)):
            raise UserError(f"cannot resume: the classes have changed ({', '.join(changed[:10])}). Drop --resume.")
        if run.resumed.task.is_multi_label != data.task.is_multi_label:
            raise UserError("cannot resume: the photos have changed between one label and several. Drop --resume.")
        if run.state.data not in (None, data.signature):
            notice("The photos have changed since this run began, so its epochs are not strictly comparable.")
    return data


def choosing_the_flip(run: Run, data: Datasets) -> Settings:
    settings = run.settings
    is_open = settings.view.flip is None and (settings.training.epochs or settings.model.mirror_view)
    if is_open and (pair := mirrored_classes(data.train.photos, data.train.strata)):
        first, second = ([*data.classes, "no label"][label] for label in pair)
        notice(f"Classes {first} and {second} look like mirror images of each other, so training does not flip photos.")
        settings = settings.settled({"flip": False})
    if settings.view.flip is False and settings.model.mirror_view and not run.resumed:
        notice("mirror_view is off, since these photos must not be flipped.")
        return settings.settled({"mirror_view": False})
    return settings


def choose_preprocessing(
    architecture: Architecture, data: Datasets, settings: Settings, start: Checkpoint | None
) -> Preprocessing:
    """Trained weights keep the mean and std that they know. New ones take the training set's."""
    photos = data.train.photos
    mean, std = (start.preprocessing.mean, start.preprocessing.std) if start else mean_and_std(photos.facts)
    if start and start.preprocessing.centre < 1:
        notice("These weights were trained on the middle of each photo. From here on they see all of it.")
    view, source_size = photos.view, settings.view.drop_rows_from
    plain = Preprocessing(
        architecture.image_size, view.crop_fraction, view.value_range, mean, std, settings.view.grayscale
    )
    return replace(plain, shrink_from=source_size, drop_rows=True) if source_size else plain


def make_model(
    architecture: Architecture, data: Datasets, settings: Settings, start: Checkpoint | None
) -> VisionTransformer:
    training = settings.training
    torch.manual_seed(training.seed)
    frozen_blocks = training.frozen_blocks(architecture.depth)
    model = create_model(
        architecture,
        len(data.classes),
        training.patch_dropout,
        frozen_blocks,
        dropout=training.dropout,
        drop_path=training.drop_path,
        positions=settings.model.positions,
        position_std=settings.model.position_std,
    )
    freeze(model, frozen_blocks)
    if architecture.drops_patches and training.patch_dropout:
        notice("patch_dropout is off, since this model already leaves patches out.")
    needs_new_head = not start or (start.classes, start.task.is_multi_label) != (data.classes, data.task.is_multi_label)
    if start:
        fresh_router = {name: value for name, value in model.state_dict().items() if name.startswith("router.")}
        weights = fresh_router | (start if fresh_router else start.plain()).at_size(architecture.image_size).model
        if needs_new_head:
            if not (training.epochs or training.linear_fit):
                raise UserError("epochs is 0, but these classes need a new head. Use 1 or more, or --linear-fit.")
            weights |= {f"head.{name}": torch.zeros_like(value) for name, value in model.head.state_dict().items()}
        load_weights(model, weights)
    elif len(data.train) < FEW_PHOTOS_A_CLASS * len(data.classes):
        notice("That is few photos to learn from scratch: --preset probe or --preset finetune should do far better.")
    if needs_new_head and data.task.is_multi_label:  # or the first updates would only learn that most labels are rare
        model.head.bias.detach().copy_(torch.from_numpy((data.train.class_counts + 1) / (len(data.train) + 2)).logit())
    notice(
        f"Model: {settings.model.pretrained or 'from scratch'}, "
        f"{architecture.depth} blocks of width {architecture.embed_dim}, "
        f"{architecture.image_size} px in patches of {architecture.patch_size}, "
        f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters, "
        f"{multiply_adds(architecture, len(data.classes)) / 1e9:.3g} billion multiply-adds a photo."
    )
    return model


def write_previews(run: Run, data: Datasets, preprocessing: Preprocessing) -> None:
    """All checks have passed: make room for this run, and write what there is to look at before it trains."""
    outputs, settings = run.outputs, run.settings
    outputs.claim()
    if not run.runtime.processes.is_main:
        return
    if not (run.resumed or run.check_only):
        outputs.set_aside_earlier_run()
    folder = outputs.folder / "check" if run.check_only and outputs.holds_a_run else outputs.folder
    seed = settings.training.seed
    outputs.write(lambda: save_samples(data.train, preprocessing, settings.view, seed, folder / "samples.png"))
    outputs.write(lambda: write_text(folder / "data.txt", summarise(data, complete=True) + "\n"))
    outputs.write(lambda: write_split(data, folder / "split.csv"))
    notice(f"Look at {folder / 'samples.png'} for what the model will see, and split.csv for where each photo went.")


def make_schedule(run: Run, architecture: Architecture, photos: int, suitable_lr: float) -> Schedule:
    training, source_size = run.settings.training, run.settings.view.drop_rows_from
    if training.lr is None:
        notice(f"These weights suit an lr of {suitable_lr:.1e}.")
    sizes = growing_sizes(architecture.grid_size, architecture.patch_size, training.start_scale)
    if architecture.drops_patches or source_size:
        if training.start_scale < 1:
            notice("start_scale is off, since this model leaves out a set number of patches or rows.")
        sizes = (source_size or architecture.image_size,) * len(sizes)
    return Schedule(training, photos, run.runtime.processes.size, training.lr or suitable_lr, sizes)


def make_updater(run: Run, objective: Objective, preprocessing: Preprocessing, peak_lr: float) -> Updater:
    """With --resume, the optimiser, the scaler and any decoder go on from their saved state."""
    training, runtime, model = run.settings.training, run.runtime, objective.model
    optimizer = make_optimizer(model, training.optimizer, training.weight_decay, runtime, training.layer_decay)
    for part in filter(None, (getattr(model, "router", None), objective.decoder)):
        add_to_optimizer(optimizer, part, training.router_lr / peak_lr, training.weight_decay)
    scaler = runtime.make_scaler()
    if saved := run.state:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved.optimizer})
        if objective.decoder and saved.decoder:
            objective.decoder.load_state_dict(saved.decoder)
        if saved.scaler:
            scaler.load_state_dict(saved.scaler)
    augment = Augment(preprocessing, jitter=run.settings.view.jitter > 0).to(runtime.device)
    size = micro_batch_size(runtime.device, training.batch_size, model.architecture.num_patches)
    return Updater(augment, objective, optimizer, scaler, runtime, size, training.max_grad_norm)
