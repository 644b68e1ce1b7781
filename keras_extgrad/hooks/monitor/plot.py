"""Draws what a `Monitor` has recorded."""

from typing import Any

import numpy as np

from keras_extgrad import plotting
from keras_extgrad.hooks.monitor.statistics import Timeline

_TITLES = {
    "norm": "gradient norm",
    "zeros": "share of zeros",
    "nonfinite": "non-finite values",
    "dead": "share of dead units",
    "activation_rms": "activation, root mean square",
    "update_ratio": "update over weight",
}
_LOGARITHMIC = ("norm", "activation_rms", "update_ratio")
_MOST_LINES, _MOST_LABELS, _MOST_COLUMNS = 12, 24, 400
_MARK, _MARK_LABEL = "red", "NaN or infinite"


def draw(run: Timeline, names: list[str], statistic: str) -> Any:
    """A figure of one statistic, for `names` from the input to the output."""
    names = [name for name in names if f"{name}/{statistic}" in run.series]
    values, broken = run.table(names, statistic), run.broken(names)
    values[broken if statistic != "nonfinite" else np.isinf(values)] = np.nan
    is_log = statistic in _LOGARITHMIC and bool((values > 0).any())
    kind = _lines if len(names) <= _MOST_LINES else _heatmap
    return kind(run, list(map(_short, names)), values, broken, _TITLES[statistic], is_log)


def _short(name: str) -> str:
    return name if len(name) <= 36 else f"…{name[-35:]}"


def _whole_numbers() -> Any:
    from matplotlib import ticker

    return ticker.MaxNLocator(integer=True, min_n_ticks=1)


def _edges(times: np.ndarray) -> np.ndarray:
    half = np.diff(times).min() / 2 if len(times) > 1 else 0.5
    return np.r_[times[0] - half, (times[1:] + times[:-1]) / 2, times[-1] + half]


def _lines(
    run: Timeline,
    names: list[str],
    values: np.ndarray,
    broken: np.ndarray,
    title: str,
    is_log: bool,
) -> Any:
    """Two panels of the same values: against depth, and against time."""
    figure, (by_depth, over_time) = plotting.subplots(1, 2, (11, 4), sharey=True)
    from matplotlib import cm, colors

    depths, edges = np.arange(len(names)), _edges(run.times)
    of_time = cm.ScalarMappable(colors.Normalize(edges[0], edges[-1]), "viridis")
    of_depth = cm.ScalarMappable(colors.Normalize(-0.5, len(names) - 0.5), "plasma")

    for column in np.unique(np.linspace(0, len(run.times) - 1, 50).round().astype(int)):
        by_depth.plot(depths, values[:, column], ".-", color=of_time.to_rgba(run.times[column]))
    by_depth.set(title="By depth, from input to output", ylabel=title)
    by_depth.set_xticks(depths, names, rotation=45, ha="right", rotation_mode="anchor")
    figure.colorbar(of_time, ax=by_depth, label=run.unit, ticks=_whole_numbers())

    style = {"marker": "."} if len(run.times) <= 50 else {"linewidth": 0.8}
    for depth, (name, row) in enumerate(zip(names, values, strict=True)):
        over_time.plot(run.times, row, color=of_depth.to_rgba(depth), label=name, **style)
    starts_and_ends = np.flatnonzero(np.diff(np.r_[0, broken.any(axis=0), 0])).reshape(-1, 2)
    spans = [over_time.axvspan(*edges[ends], color=_MARK, alpha=0.25) for ends in starts_and_ends]
    if spans:
        over_time.legend(spans[:1], [_MARK_LABEL])
    over_time.set(title="Over time", xlabel=run.unit, xlim=edges[[0, -1]])
    over_time.xaxis.set_major_locator(_whole_numbers())
    figure.colorbar(of_depth, ax=over_time).set_ticks(depths, labels=names)

    if is_log:
        by_depth.set_yscale("log")
    for panel in (by_depth, over_time):
        panel.grid(alpha=0.3)
    return figure


def _heatmap(
    run: Timeline,
    names: list[str],
    values: np.ndarray,
    broken: np.ndarray,
    title: str,
    is_log: bool,
) -> Any:
    """Depth against time. Where steps have to share a column, it shows the largest."""
    figure, panel = plotting.subplots(1, 1, (10, 6))
    from matplotlib import colormaps, colors, patches

    starts = np.arange(0, len(run.times), -(-len(run.times) // _MOST_COLUMNS))
    values = np.fmax.reduceat(values, starts, axis=1)
    broken = np.logical_or.reduceat(broken, starts, axis=1)
    grid = _edges(run.times)[np.r_[starts, -1]], np.arange(len(names) + 1) - 0.5

    scale, legend = colors.Normalize(0), []
    if is_log:
        scale = colors.LogNorm(values[values > 0].min(), np.nanmax(values))
        legend += [patches.Patch(color="black", label="zero")] if (values == 0).any() else []
        values = np.where(values == 0, scale.vmin / 2, values)
    shades = colormaps["viridis"].with_extremes(under="black")
    mesh = panel.pcolormesh(*grid, values, cmap=shades, norm=scale, rasterized=True)
    figure.colorbar(mesh, label=title)
    if broken.any():
        marks = np.ma.masked_array(broken, ~broken)
        panel.pcolormesh(*grid, marks, cmap=colors.ListedColormap([_MARK]), rasterized=True)
        legend.append(patches.Patch(color=_MARK, label=_MARK_LABEL))
    if legend:
        figure.legend(handles=legend, loc="outside upper right", ncols=2, frameon=False)

    labelled = np.unique(np.linspace(0, len(names) - 1, _MOST_LABELS).round().astype(int))
    panel.set_yticks(labelled, [names[depth] for depth in labelled])
    panel.set(xlabel=run.unit, ylabel="from the input, at the top, to the output")
    panel.xaxis.set_major_locator(_whole_numbers())
    panel.invert_yaxis()
    return figure
