"""The report's charts, as SVG. They hold no class names, so they need no font for the user's language."""

import io
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from quickvit.analysis.metrics import Scores

BLUE, ORANGE = "#2563eb", "#ea580c"
CURVES = {
    "Loss": {"train_loss": "train", "val_loss": "val"},
    "Val accuracy": {"val_accuracy": "plain", "val_balanced_accuracy": "balanced"},
    "Learning rate at the epoch's end": {"lr": "lr"},
}


def training_curves(history: list[dict[str, Any]]) -> bytes:
    figure = Figure(figsize=(11, 3))
    epochs = [row["epoch"] for row in history]
    for axes, (title, series) in zip(figure.subplots(1, 3), CURVES.items(), strict=True):
        for (key, label), colour, line in zip(series.items(), (BLUE, ORANGE), ("-", "--"), strict=False):
            axes.plot(epochs, [row[key] for row in history], line, marker=".", color=colour, label=label)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=8, integer=True, min_n_ticks=1))
        if len(series) > 1:
            axes.legend(frameon=False)
        if "val_accuracy" in series:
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


def _svg(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.tight_layout()
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None, "Creator": None})
    return picture.getvalue()
