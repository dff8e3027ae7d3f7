"""The kinds of figure that the scorers draw: grids of pictures, heat maps and curves."""

import math
from collections.abc import Container, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from bioveil.metrics.leakage import stretched
from bioveil.reports import plots

STRETCHED = "Each tile is stretched to its own range."
_READINGS = {"loss": "Training loss", "lambda": "λ", "w": "Mean of W"}
_MOST_NAMED, _MOST_TILES, _TILES_ACROSS = 16, 256, 16
_DASHES = [dashes for _, dashes in plots.STYLES]
_STYLES = [(plots.COLOURS[n % 4], _DASHES[(n + n // 4) % 4]) for n in range(_MOST_NAMED)]


class Tile(NamedTuple):
    """A grey (H, W) or RGB (3, H, W) picture in 0..255, with a frame if it has a `colour`."""

    image: Tensor
    title: str
    colour: str = ""


def tiles(path: Path, title: str, note: str, rows: dict[str, list[Tile]]) -> None:
    """A labelled row of pictures for each of `rows`."""
    columns = max(map(len, rows.values()))
    with plots.canvas(path, (7.4, 1 + len(rows) * (0.3 + 6.4 / columns))) as figure:
        plots.heading(figure, title)
        plots.footnote(figure, note)
        for line, name in zip(figure.subplots(len(rows), columns), rows, strict=True):
            line[0].set_ylabel(name)
            for plot, tile in zip(line, rows[name], strict=True):
                plots.picture(plot, tile.image)
                plot.set_title(tile.title, fontsize=8.5)
                if tile.colour:
                    plot.spines[:].set(visible=True, color=tile.colour, linewidth=3.5)


def mosaics(path: Path, title: str, stacks: dict[str, Tensor], abreast: int = 1) -> None:
    """Each stack of channels (C, H, W) as one sheet, with `abreast` sheets side by side."""
    columns = min(_TILES_ACROSS // abreast, max(map(len, stacks.values())))
    heights = [math.ceil(len(maps[:_MOST_TILES]) / columns) for maps in stacks.values()][::abreast]
    size = 7.4, 0.7 + 0.75 * len(heights) + 6.4 * sum(heights) / columns / abreast
    with plots.canvas(path, size) as figure:
        plots.heading(figure, title)
        plots.footnote(figure, STRETCHED)
        grid = figure.subplots(len(heights), abreast, squeeze=False, height_ratios=heights)
        for plot, (name, maps) in zip(grid.flat, stacks.items(), strict=True):
            # One picture of all tiles, since matplotlib takes seconds to lay out hundreds.
            shown = stretched(maps[:_MOST_TILES])
            shown = F.pad(shown, (0, 1, 0, 1, 0, -len(shown) % columns), value=torch.nan)
            rows = [torch.cat(list(row), 1) for row in shown.split(columns)]
            extent = -0.5, columns - 0.5, len(rows) - 0.5, -0.5
            plot.imshow(torch.cat(rows).numpy(), cmap="gray", vmin=0, vmax=255, extent=extent)
            plot.set_title(f"{name}: {len(maps)} channels", fontsize=9, parse_math=False)
            plot.set_yticks(range(len(rows)), [str(row * columns) for row in range(len(rows))])
            plot.set(xticks=range(columns), xlabel="Offset in the row", ylabel="First channel")


def heat_map(plot: Axes, table: Any, names: Sequence[str], label: str, scale: Normalize) -> None:
    """A square table with its values written in. `names` are of its rows and of its columns."""
    plot.figure.colorbar(plot.imshow(table, cmap="cividis", norm=scale), label=label)
    plot.grid(False)
    if len(names) <= _MOST_NAMED:
        plot.set_xticks(range(len(names)), map(_literal, names), rotation=30, ha="right")
        plot.set_yticks(range(len(names)), map(_literal, names))
        for (row, column), value in np.ndenumerate(table):
            colour = "black" if scale(value) > 0.55 else "white"
            text = f"{value:.3g}" if value >= 0.1 or not value else f"{value:.0e}"
            plot.text(column, row, text, ha="center", va="center", fontsize=7, color=colour)


def lines(plot: Axes, curves: dict[str, Any], **style: Any) -> None:
    """Each of `curves` is its x and its y. All the panels of a figure share the first's legend."""
    for (name, curve), (colour, dashes) in zip(curves.items(), cycle(_STYLES)):
        plot.plot(*curve, ls=dashes, color=colour, label=_literal(name), **style)
    plot.grid(alpha=0.3)
    if len(curves) <= _MOST_NAMED and not plot.figure.legends:
        plot.figure.legend(handles=plot.lines, loc="outside lower center", ncols=4, frameon=False)


def roc(path: Path, title: str, curves: dict[str, Any]) -> None:
    """`curves` has each model's FAR and TAR, in percent."""
    with plots.axes(path, title, "False accept rate (%)", "True accept rate (%)") as plot:
        lines(plot, curves)
        plot.set(xscale="log", xlim=(0.01, 100))
        plot.xaxis.set_major_formatter("{x:g}")


def learning(path: Path, title: str, label: str, curves: dict[str, Any]) -> None:
    """`curves` has each row's rounds and rates. A rate at round 0 holds throughout."""
    last = max(1, *(x[-1] for x, _ in curves.values()))
    curves = {n: (x, y) if x[-1] else ([0, last], [y[0]] * 2) for n, (x, y) in curves.items()}
    with plots.axes(path, title, "Round", label) as plot:
        lines(plot, curves, marker=".")
        plot.xaxis.set_major_locator(MaxNLocator(integer=True))


def validation_rate(names: Container[str]) -> tuple[str, str]:
    """The one of these rates that chooses the round, and its label."""
    if "val/eer" in names:
        return "val/eer", "Validation EER (%)"
    return "val/f1", "Validation macro-F1 (%)"


def rounds(
    path: Path, title: str, clients: list[str], history: pd.DataFrame, validations: pd.DataFrame
) -> None:
    """The validation rate, then each client's loss, λ and W."""
    panels = {
        label: {client: _curve(history, "round", f"{client}/{key}") for client in clients}
        for key, label in _READINGS.items()
        if any(f"{client}/{key}" in history for client in clients)
    } or {_READINGS["loss"]: {"all clients": _curve(history, "round", "loss")}}
    rate, label = validation_rate(validations.columns)
    with plots.canvas(path, (6.4, 2.6 + 1.8 * len(panels))) as figure:
        plots.heading(figure, title)
        top, *others = figure.subplots(1 + len(panels), sharex=True)
        top.plot(*_curve(validations, "step", rate), "k.-")
        top.set(ylabel=label)
        for plot, name in zip(others, panels, strict=True):
            lines(plot, panels[name], marker=".")
            plot.set(ylabel=name)
        plot.set(xlabel="Round", xlim=(0, len(history) + 0.5))
        plot.xaxis.set_major_locator(MaxNLocator(integer=True))


def _curve(records: pd.DataFrame, x: str, y: str) -> Any:
    return records.reindex(columns=[x, y]).dropna().to_numpy().T


def _literal(text: str) -> str:
    """A user's name, which matplotlib must neither typeset as a formula nor hide."""
    return text.replace("$", r"\$").replace("_", "\N{ZERO WIDTH SPACE}_", text.startswith("_"))
