"""Accuracy against speed, as a table and as a plot."""

import re
from pathlib import Path
from typing import NamedTuple

from quickvit.files import atomic_write
from quickvit.messages import UserError, notice, require


class Point(NamedTuple):
    speed: float
    accuracy: float
    low: float
    high: float


def with_interval(share: float, low: float, high: float, sign: str = "") -> str:
    return "{} ({} to {})".format(*(f"{100 * value:{sign}z.1f}" for value in (share, low, high)))


def markdown_table(rows: list[dict[str, str]]) -> str:
    """Empty columns are left out, and the others line up in a terminal too."""
    columns = [
        [re.sub(r"[\\|<>\[\]*`&]", r"\\\g<0>", cell) for cell in (title, *(row[title] for row in rows))]
        for title in rows[0]
        if any(row[title] for row in rows)
    ]
    widths = [max(map(len, column)) for column in columns]
    header, *body = ([*map(str.ljust, cells, widths)] for cells in zip(*columns, strict=True))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["-" * width for width in widths], *body))


def write_plot(path: Path, series: dict[str, list[Point]], measure: str) -> None:
    try:
        charts = require("quickvit.analysis.charts", "it")
    except UserError as error:
        notice(f"Skipped the plot: {error}")
        return
    with atomic_write(path) as file:
        file.write(charts.tradeoff_chart(series, measure))
