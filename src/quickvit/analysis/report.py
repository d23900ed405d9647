"""One self-contained HTML page on how a model did."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from quickvit.data.image import UnreadableImage
from quickvit.data.preprocess import View
from quickvit.files import write_text
from quickvit.messages import UserError, notice, require
from quickvit.metrics.multi_label import USUAL_CUTOFF, MultiLabelScores
from quickvit.metrics.scores import Scores, describe_gap
from quickvit.metrics.single_label import SingleLabelScores

MISTAKES, ATTENTION_MAPS, MATRIX_CLASSES, CONFUSED_PAIRS = 24, 6, 100, 12
THUMBNAIL_SIDE = 160


def write_report(
    path: Path,
    scores: dict[str, Scores],
    view: View,
    temperature: float,
    cutoffs: Sequence[float] | None,
    draw_attention: Callable[[np.ndarray], Image.Image] | None,
    summary: str,
    settings: dict[str, Any],
    history: Sequence[Mapping[str, Any]],
) -> None:
    """Every split in `scores` gets its headline figures, and then a part of its own."""
    try:
        jinja = require("jinja2", "it")
        charts = require("quickvit.analysis.charts", "it")
    except UserError as error:
        notice(f"Skipped the report: {error}")
        return
    whole_photo = View(THUMBNAIL_SIDE, None, view.value_range)

    def details(shown: Scores) -> dict[str, Any]:
        examples = np.linspace(0, len(shown.paths) - 1, min(ATTENTION_MAPS, len(shown.paths)), dtype=int).tolist()
        attention = draw_attention and _pictures(shown, examples, lambda photo: draw_attention(view.pixels(photo)))
        return _by_class(shown, cutoffs) | {
            "scores": shown,
            "calibration": _data_url("svg+xml", charts.calibration_chart(shown)),
            "mistakes": _pictures(shown, shown.confident_mistakes(MISTAKES), lambda p: whole_photo.decode(p).image),
            "attention": attention,
        }

    template = jinja.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(
        scores=scores,
        details={name: details(result) for name, result in scores.items()},
        gap=describe_gap(scores),
        classes=(first := next(iter(scores.values()))).classes,
        is_multi_label=isinstance(first, MultiLabelScores),
        temperature=temperature,
        curves=_data_url("svg+xml", charts.training_curves(history)) if len(history) > 1 else None,
        summary=summary,
        settings=settings,
    )
    write_text(path, page)
    notice(f"Wrote {path}.")


def _by_class(scores: Scores, cutoffs: Sequence[float] | None) -> dict[str, Any]:
    """A row for each class, the weakest first. Only single labels can be confused with each other."""
    shares, more = {"Precision": scores.precision, "Recall": scores.recall}, {}
    if isinstance(scores, MultiLabelScores):
        shares = {"Cut-off": np.resize(cutoffs or USUAL_CUTOFF, len(scores.classes))} | shares
        shares["Average precision"] = scores.average_precision
    if isinstance(scores, SingleLabelScores):
        confusions = scores.confusions()
        confused = [cell for cell in confusions if cell[0] != cell[1]][:CONFUSED_PAIRS]
        more = {"matrix": _matrix(confusions, scores.support), "confused": confused}
    rows = zip(scores.classes, scores.support, np.column_stack(list(shares.values())), strict=True)
    return {"columns": list(shares), "by_class": sorted(rows, key=lambda row: np.nan_to_num(row[2][-1], nan=2)), **more}


def _matrix(confusions: list[tuple[int, int, int]], support: np.ndarray) -> dict[str, Any]:
    """The cells to draw. Past what a page can show, keep the classes that are most often confused."""
    errors: Counter[int] = Counter()
    for true, predicted, count in confusions:
        errors.update({true: count, predicted: count} if true != predicted else {})
    labels = sorted(sorted(range(len(support)), key=lambda label: -errors[label])[:MATRIX_CLASSES])
    place = {label: index for index, label in enumerate(labels)}
    cells = [
        {"row": place[true], "column": place[predicted], "count": count, "share": count / support[true]}
        for true, predicted, count in confusions
        if true in place and predicted in place
    ]
    return {"labels": labels, "cells": cells}


def _pictures(scores: Scores, indices: Iterable[int], draw: Callable[[str], Image.Image]) -> list[dict[str, Any]]:
    pictures = []
    for index in indices:
        with suppress(UnreadableImage):  # it was moved after it was scored
            image = draw(scores.paths[index])
            scale = THUMBNAIL_SIDE / max(image.size)
            small = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
            small.info = {}  # a report gets shared, and a photo's comments should not go with it
            small.save(jpeg := io.BytesIO(), "JPEG", quality=85)
            pictures.append({"index": index, "url": _data_url("jpeg", jpeg.getvalue())})
    return pictures


def _data_url(kind: str, picture: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
