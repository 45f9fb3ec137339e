"""Computes the coordinates of line charts, which the report renders as SVG."""

import math
from dataclasses import dataclass

import numpy as np

from ocd.training.metrics_log import LogRecord

LEFT, RIGHT, TOP, BOTTOM = 48, 340, 10, 160  # the plot's edges, in a 360 x 184 viewBox
MAX_POINTS = 300

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: Ticks
    y_ticks: Ticks


def make_chart(title: str, records: list[LogRecord], keys: dict[str, str]) -> Chart | None:
    """Returns a chart of `records`, or None if no record has any of the metrics.

    `keys` maps each line's label to its metric key.
    """
    series = {
        label: _downsample_points(np.array(points))
        for label, key in keys.items()
        if (points := [(record["step"], record[key]) for record in records if key in record])
    }
    if not series:
        return None
    steps, values = np.concatenate(list(series.values())).T
    step_ticks = _compute_ticks(0, max(steps.max(), 4))
    value_ticks = _compute_ticks(values.min(), values.max())

    def map_step_to_x(step: float) -> float:
        return round(float(np.interp(step, step_ticks[[0, -1]], [LEFT, RIGHT])), 1)

    def map_value_to_y(value: float) -> float:
        return round(float(np.interp(value, value_ticks[[0, -1]], [BOTTOM, TOP])), 1)

    return Chart(
        title,
        {
            label: [(map_step_to_x(x), map_value_to_y(y)) for x, y in points]
            for label, points in series.items()
        },
        [(map_step_to_x(x), f"{x:,.0f}") for x in step_ticks],
        [(map_value_to_y(y), f"{y:.5g}") for y in value_ticks],
    )


def _downsample_points(points: np.ndarray) -> np.ndarray:
    """Averages adjacent points down to `MAX_POINTS`, which bounds the size of the report."""
    bins = np.array_split(points, min(len(points), MAX_POINTS))
    return np.array([points_in_bin.mean(axis=0) for points_in_bin in bins])


def _compute_ticks(minimum: float, maximum: float) -> np.ndarray:
    maximum = max(maximum, minimum + max(abs(minimum), 1e-3) / 100)
    power = 10 ** math.floor(math.log10((maximum - minimum) / 5))
    spacing = next(m * power for m in (1, 2, 5, 10) if (maximum - minimum) / (m * power) <= 5)
    return np.arange(math.floor(minimum / spacing), math.ceil(maximum / spacing) + 1) * spacing
