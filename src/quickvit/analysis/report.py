"""One self-contained HTML page on how a model did."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from quickvit.analysis.pages import THUMBNAIL_SIDE, data_url, render, thumbnail_url
from quickvit.data.image import UnreadableImage
from quickvit.data.preprocess import View
from quickvit.files import write_text
from quickvit.messages import UserError, notice, require
from quickvit.metrics.multi_label import USUAL_CUTOFF, MultiLabelScores
from quickvit.metrics.scores import Scores, describe_gap
from quickvit.metrics.single_label import SingleLabelScores

MISTAKES, ATTENTION_MAPS, MATRIX_CLASSES, CONFUSED_PAIRS = 24, 6, 100, 12
CURVE_POINTS = 40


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
        require("jinja2", "it")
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
            "curves": _curves(shown),
            "calibration": data_url("svg+xml", charts.calibration_chart(shown)),
            "mistakes": _pictures(shown, shown.confident_mistakes(MISTAKES), lambda p: whole_photo.decode(p).image),
            "attention": attention,
        }

    page = render(
        Path(__file__).with_name("report.html"),
        scores=scores,
        details={name: details(result) for name, result in scores.items()},
        gap=describe_gap(scores),
        classes=(first := next(iter(scores.values()))).classes,
        is_multi_label=isinstance(first, MultiLabelScores),
        temperature=temperature,
        curves=data_url("svg+xml", charts.training_curves(history)) if len(history) > 1 else None,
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


def _curves(scores: Scores) -> list[dict[str, Any]]:
    """Each class's precision against its recall, in a box of 100 whose top is at 0."""
    curves, now = [], np.stack([100 * scores.recall, 100 - 100 * scores.precision], axis=1).round(1)
    for label in np.flatnonzero(scores.support).tolist():
        recall, precision = scores.precision_recall_curve(label, CURVE_POINTS)
        corners = zip(np.repeat([0, *recall], 2)[1:-1], precision.repeat(2), strict=True)
        points = " ".join(f"{100 * x:.0f},{100 - 100 * y:.0f}" for x, y in corners)
        dot = None if np.isnan(now[label]).any() else now[label].tolist()
        curves.append({"name": scores.classes[label], "points": points, "now": dot, "area": precision.mean()})
    return sorted(curves, key=lambda curve: curve["area"])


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
            pictures.append({"index": index, "url": thumbnail_url(draw(scores.paths[index]))})
    return pictures
