"""Lays out public data sets as class folders, through torchvision's downloaders."""

import shutil
import tarfile
from collections.abc import Callable, Iterator
from http.client import HTTPException
from pathlib import Path

from PIL import Image
from torchvision import datasets

from quickvit.datasets.demo import demo_photos
from quickvit.messages import UserError, first_line, notice, suggestion

Entry = tuple[str, str, str, Path | Image.Image]  # split, class, file name, and the file or its picture


def _files(split: str, classes: list[str], paths: list[Path], labels: list[int]) -> Iterator[Entry]:
    for path, label in zip(paths, labels, strict=True):
        yield split, classes[label], path.name, path


def _pets(root: Path, by_breed: bool = True) -> Iterator[Entry]:
    for split, theirs in (("train", "trainval"), ("test", "test")):
        pets = datasets.OxfordIIITPet(root, theirs, download=True)
        classes, labels = (pets.classes, pets._labels) if by_breed else (["cat", "dog"], pets._bin_labels)
        yield from _files(split, classes, pets._images, labels)


def _food101(root: Path) -> Iterator[Entry]:
    for split in ("train", "test"):
        food = datasets.Food101(root, split, download=True)
        yield from _files(split, food.classes, food._image_files, food._labels)


def _dtd(root: Path) -> Iterator[Entry]:
    for split in ("train", "val", "test"):
        textures = datasets.DTD(root, split, download=True)
        yield from _files(split, textures.classes, textures._image_files, textures._labels)


def _cifar100(root: Path) -> Iterator[Entry]:
    for split in ("train", "test"):
        cifar = datasets.CIFAR100(root, train=split == "train", download=True)
        for index, (image, label) in enumerate(cifar):
            yield split, cifar.classes[label], f"{index}.png", image


SETS: dict[str, tuple[Callable[[Path], Iterator[Entry]], str]] = {
    "pets": (_pets, "Oxford-IIIT Pet, by Parkhi, Vedaldi, Zisserman and Jawahar (CC BY-SA 4.0)"),
    "pets-cat-dog": (lambda root: _pets(root, by_breed=False), "Oxford-IIIT Pet as cat and dog (CC BY-SA 4.0)"),
    "food101": (_food101, "Food-101, by Bossard, Guillaumin and Van Gool (for research use)"),
    "dtd": (_dtd, "Describable Textures, by Cimpoi, Maji, Kokkinos, Mohamed and Vedaldi (for research use)"),
    "cifar100": (_cifar100, "CIFAR-100, by Krizhevsky (for research use)"),
    "demo": (lambda _: demo_photos(), "synthetic cat and dog faces, drawn by quickvit"),
}


def download_set(name: str, folder: Path) -> None:
    """The folder appears whole or not at all, and one that holds anything else is never touched."""
    if name not in SETS:
        raise UserError(f"there is no data set {name}.{suggestion(name, SETS)} Data sets: {', '.join(SETS)}.")
    entries, credit = SETS[name]
    source = folder / ".source.txt"
    if source.is_file() and source.read_text().strip() == credit:
        notice(f"{folder} already holds {credit}.")
        return
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Name a new folder with --out.")

    notice(f"Laying out {credit}.")
    work = folder.resolve().with_name(f".{folder.resolve().name}.download")  # hidden, so never taken for a class
    shutil.rmtree(work, ignore_errors=True)
    try:
        for split, label, file_name, photo in entries(work / "archive"):
            target = work / "set" / split / label / file_name
            target.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(photo, Path):
                shutil.copyfile(photo, target)
            else:
                photo.save(target)
        (work / "set" / source.name).write_text(credit + "\n")
        if folder.exists():
            folder.rmdir()
        (work / "set").rename(folder)
    except (OSError, RuntimeError, HTTPException, tarfile.TarError) as error:
        raise UserError(f"could not fetch {name} ({first_line(error)}). Check the network and the disk.") from error
    finally:
        shutil.rmtree(work, ignore_errors=True)
