"""infer.py's arguments, and the forms that its answers take."""

import argparse
import gc
import glob
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from quickvit.commands.console import Parser, model_changes
from quickvit.data.findings import Findings
from quickvit.data.image import UnreadableImage
from quickvit.data.scan.tree import photo_tree
from quickvit.files import FileInUse, atomic_write, write_csv
from quickvit.inference.predictor import Classifier, Prediction
from quickvit.messages import UserError, notice, printable

Result = Prediction | UnreadableImage
Output = Callable[[Result], None]
NO_UNFAMILIAR_MARK = (
    "This model cannot tell which photos are unfamiliar. That takes the best.pth of a run that was finished after "
    "release 0.1.0, or a file made from one, with its own image size and tokens."
)


def parse_arguments() -> argparse.Namespace:
    parser = Parser(description="Classify photos with a trained model (.pth or .onnx).")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="photos, or folders of them")
    parser.add_model_options()
    parser.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    parser.add_argument("--top-k", type=int, default=3, metavar="K", help="classes to show a photo; default: 3")
    parser.add_argument("--json", action="store_true", help="print one JSON object a photo")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write a spreadsheet")
    parser.add_argument("--attention", type=Path, metavar="DIR", help="save where the model looked in each photo")
    parser.add_argument("--rollout", action="store_true", help="trace that attention back through all the blocks")
    parser.add_argument("--patches", type=Path, metavar="DIR", help="save which patches were kept or merged")
    args = parser.parse_args()
    if args.top_k < 1:
        raise UserError(f"--top-k is {args.top_k}. Use 1 or more.")
    if args.rollout and not args.attention:
        raise UserError("--rollout changes the attention pictures. Add --attention DIR.")
    if args.csv and args.csv.exists() and args.csv.suffix.lower() != ".csv":
        raise UserError(f"--csv would overwrite {args.csv}. Give it the name of a .csv file.")
    return args


def load_classifier(args: argparse.Namespace) -> Classifier:
    gc.disable()  # importing torch makes many objects that all stay; collecting among them only takes time
    try:
        classifier = Classifier.load(args.weights, args.device, **model_changes(args))
    finally:
        gc.freeze()
        gc.enable()
    if args.device == "auto":
        notice(f"Running on {classifier.engine.place}.")
    if not classifier.engine.tells_unfamiliar:
        notice(NO_UNFAMILIAR_MARK)
    if rule := classifier.engine.task.rule:
        notice(f"This model says {classifier.classes[rule.label]} from a probability of {100 * rule.cutoff:.3g}% up.")
    return classifier


def _expanded(path: str) -> list[str]:
    """Windows' shells leave *.jpg for the program to expand. Brackets are common in names, so they stay as they are."""
    return [path] if os.path.exists(path) else sorted(glob.glob(path.replace("[", "[[]"))) or [path]


def find_photos(paths: list[str]) -> list[str]:
    photos = []
    for path in chain.from_iterable(map(_expanded, paths)):
        findings = Findings()
        found = list(photo_tree(path, findings).all_photos()) if os.path.isdir(path) else [path]
        if masks := findings.left_out:
            notice(f"Masks left out: {len(masks):,}, such as {masks[0][0]}. To classify one, name the file itself.")
        if not found:
            notice(f"There are no photos in {path}.")
        photos += found
    if not photos:
        raise UserError("there is nothing to classify. Name photos, or folders that hold some.")
    return photos


def print_text(classifier: Classifier, top_k: int, result: Result) -> None:
    """The likeliest classes; or with several labels, all that apply."""
    if not isinstance(result, Prediction):
        return notice(f"error: {result}")
    names = result.labels if classifier.engine.task.is_multi_label else [name for name, _ in result.top(top_k)]
    answer = ", ".join(f"{name} {result.probabilities[name]:.1%}" for name in names)
    return print(printable(f"{result.path}: {answer or 'no label'}{' (unfamiliar photo)' * bool(result.unfamiliar)}"))


def print_json(result: Result) -> None:
    if isinstance(result, Prediction):
        print(json.dumps(result.as_dict()))
    else:
        print(json.dumps({"path": result.source, "error": result.reason}))


@contextmanager
def csv_output(classifier: Classifier, top_k: int, path: Path) -> Iterator[Output]:
    ranks, several = min(top_k, len(classifier.classes)), int(classifier.engine.task.is_multi_label)
    runners_up = [f"{column}_{rank}" for rank in range(2, ranks + 1) for column in ("label", "probability")]
    header = ["path", "label", "probability", *runners_up, *["labels"] * several, "error", "unfamiliar"]
    with write_csv(path, header) as write_row:

        def write(result: Result) -> None:
            if isinstance(result, Prediction):
                cells = [cell for name, share in result.top(ranks) for cell in (name, f"{share:.6f}")]
                mark = {True: "true", False: "false", None: ""}[result.unfamiliar]
                write_row([str(result.path), *cells, *[";".join(result.labels)] * several, "", mark])
            else:
                write_row([str(result.source), *[""] * (2 * ranks + several), result.reason, ""])

        yield write


def painter(classifier: Classifier, kind: str, rollout: bool = False) -> Callable[[np.ndarray], Image.Image] | None:
    """`kind` is attention or patches. None for an exported model, whose graph gives out nothing but probabilities."""
    if (scorer_for := getattr(classifier.engine, "scorer_for", None)) is None:
        return None
    from quickvit.analysis.pictures import attention_picture, patches_picture

    draw = patches_picture if kind == "patches" else partial(attention_picture, rollout=rollout)
    return lambda pixels: draw(scorer_for(pixels), pixels)


def picture_output(classifier: Classifier, kind: str, folder: Path, rollout: bool = False) -> Output:
    if not (paint := painter(classifier, kind, rollout)):
        raise UserError(f"--{kind} needs the .pth checkpoint, not an exported model. Name it with --weights.")
    if folder.suffix.lower() in (".png", ".jpg") and not folder.is_dir():
        raise UserError(f"--{kind} takes a folder, in which each photo gets a picture. Try --{kind} pictures.")
    used: Counter[str] = Counter()

    def save(result: Result) -> None:
        if isinstance(result, Prediction) and result.path:
            stem = os.fsencode(Path(result.path).stem)[:200].decode(errors="ignore")
            used[stem.casefold()] += 1  # cat/1.jpg and dog/1.jpg both get a picture
            number = f"-{count}" if (count := used[stem.casefold()]) > 1 else ""
            picture = paint(classifier.view.pixels(result.path))
            try:
                with atomic_write(path := folder / f"{stem}.{kind}{number}.png") as file:
                    picture.save(file, "PNG", compress_level=1)
            except FileInUse as error:  # no reason to lose the other photos' answers
                notice(str(error))
            if number:
                notice(f"{path} shows {result.path}.")

    return save
