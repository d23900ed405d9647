"""Charts, as SVG. They hold no class names, so they need no font for the user's language."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from quickvit.analysis.tradeoff import Point
from quickvit.metrics.scores import Scores

BLUE, ORANGE = "#2563eb", "#ea580c"
CURVES = {
    "Loss": {"train_loss": "train", "val_loss": "val"},
    "Val accuracy": {"val_accuracy": "plain", "val_balanced_accuracy": "balanced"},
    "Val mean average precision": {"val_mean_average_precision": ""},
    "Learning rate at the epoch's end": {"lr": "lr"},
}


def training_curves(history: Sequence[Mapping[str, Any]]) -> bytes:
    figure = Figure(figsize=(11, 3))
    epochs = [row["epoch"] for row in history]
    recorded = {title: series for title, series in CURVES.items() if series.keys() <= history[0].keys()}
    for axes, (title, series) in zip(figure.subplots(1, 3), recorded.items(), strict=True):
        for (key, label), colour, line in zip(series.items(), (BLUE, ORANGE), ("-", "--"), strict=False):
            axes.plot(epochs, [row[key] for row in history], line, marker=".", color=colour, label=label)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=8, integer=True, min_n_ticks=1))
        if len(series) > 1:
            axes.legend(frameon=False)
        if title.startswith("Val"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def calibration_chart(scores: Scores) -> bytes:
    counts, confidence, accuracy = scores.calibration()
    figure = Figure(figsize=(4.2, 3.8))
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
    axes.scatter(confidence, accuracy, 12 + 300 * counts / counts.sum(), color=BLUE, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="stated probability", ylabel="share that was right")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def tradeoff_chart(series: dict[str, list[Point]], measure: str) -> bytes:
    figure = Figure(figsize=(9, max(4.5, 0.25 * len(series))))
    axes = figure.subplots()
    for (name, points), marker in zip(series.items(), cycle("os^DvPX"), strict=False):
        speeds, values, _, _ = zip(*sorted(points), strict=True)
        (line,) = axes.plot(speeds, values, marker=marker, linewidth=1, label=name.replace("$", r"\$"))
        for speed, _, low, high in points:
            axes.plot([speed, speed], [low, high], color=line.get_color(), alpha=0.35)
    axes.set(xscale="log", xlabel="photos a second", ylabel=measure)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set(major_formatter="{x:,g}", minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return _svg(figure)


def _svg(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.tight_layout()
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None, "Creator": None})
    return picture.getvalue()
