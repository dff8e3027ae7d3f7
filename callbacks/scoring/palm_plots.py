"""A federation's figures. They show no palm."""

from collections.abc import Container
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from bioveil.metrics import measures
from bioveil.reports import plots

_READINGS = {"loss": "Training loss", "lambda": "λ", "w": "Mean of W"}
_MOST_IN_A_LEGEND = 12


def literal(text: str) -> str:
    """A client's name, which matplotlib must neither typeset as a formula nor hide."""
    return text.replace("$", r"\$").replace("_", "\N{ZERO WIDTH SPACE}_", text.startswith("_"))


def styles() -> Any:
    """Colour and dashes that do not repeat within sixteen lines."""
    colours, dashes = zip(*plots.STYLES, strict=True)
    count = len(colours)
    return cycle((colours[i % count], dashes[(i + i // count) % count]) for i in range(count**2))


def validation_rate(names: Container[str]) -> tuple[str, str]:
    """The one of these rates that chooses the round, and its label."""
    if "val/eer" in names:
        return "val/eer", "Validation EER (%)"
    return "val/f1", "Validation macro-F1 (%)"


def rounds(
    path: Path,
    title: str,
    clients: list[str],
    history: list[dict[str, float]],
    validations: list[dict[str, float]],
) -> None:
    """The validation rate, then each client's loss, λ and W."""
    shown = {
        key: label
        for key, label in _READINGS.items()
        if any(f"{client}/{key}" in record for record in history for client in clients)
    }
    with plots.canvas(path, (9, 6.4 if len(shown) > 1 else 3.8)) as figure:
        plots.heading(figure, title)
        grid = figure.subplots(2 if len(shown) > 1 else 1, 2, squeeze=False).ravel()
        rate, label = validation_rate({key for entry in validations for key in entry})
        scores = [[entry[key] for entry in validations] for key in ("step", rate)]
        grid[0].plot(*scores, "o-", color="#000000", markersize=3)
        grid[0].set(ylabel=label, ylim=(0, 101 if rate == "val/f1" else None))
        for plot, (key, label) in zip(grid[1:], shown.items(), strict=False):
            for client, (colour, dashes) in zip(clients, styles(), strict=False):
                name = f"{client}/{key}"
                points = [(record["round"], record[name]) for record in history if name in record]
                x, y = np.reshape(points, (-1, 2)).T
                plot.plot(x, y, dashes, color=colour, marker=".", ms=3, label=literal(client))
            plot.set(ylabel=label)
            plot.ticklabel_format(axis="y", useOffset=False)
        if not shown:
            trained = [record for record in history if "loss" in record]  # a late site has none
            grid[1].plot(*([record[key] for record in trained] for key in ("round", "loss")), "k.-")
            grid[1].set(ylabel=_READINGS["loss"])
        elif len(clients) <= _MOST_IN_A_LEGEND:
            entries = grid[1].get_legend_handles_labels()
            figure.legend(*entries, loc="outside lower center", ncols=4, frameon=False)
        for plot in grid:
            plot.set(xlabel="Round", xlim=(0, len(history) + 0.5), visible=bool(plot.get_ylabel()))
            plot.xaxis.set_major_locator(MaxNLocator(integer=True))
            plot.grid(alpha=0.3)


def roc(path: Path, title: str, curves: dict[str, Any]) -> None:
    """`curves` has each model's FAR and TAR, in percent."""
    with plots.axes(path, title, "False accept rate (%)", "True accept rate (%)") as plot:
        _lines(plot, curves)
        plot.set(xscale="log", xlim=(0.01, 100))
        plot.xaxis.set_major_formatter("{x:g}")


def learning(path: Path, title: str, label: str, curves: dict[str, Any]) -> None:
    """`curves` has each row's rounds and rates. A rate at round 0 holds throughout."""
    last = max(1, *(x[-1] for x, _ in curves.values()))
    lines = {n: (x, y) if x[-1] else ([0, last], [y[0]] * 2) for n, (x, y) in curves.items()}
    with plots.axes(path, title, "Round", label) as plot:
        _lines(plot, lines, marker=".")
        plot.xaxis.set_major_locator(MaxNLocator(integer=True))


def _lines(plot: Axes, curves: dict[str, Any], marker: str = "") -> None:
    for (name, curve), (colour, dashes) in zip(curves.items(), styles(), strict=False):
        plot.plot(*curve, ls=dashes, marker=marker, color=colour, label=literal(name))
    if len(curves) <= len(plots.STYLES) ** 2:
        plot.figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)


def matrix(path: Path, title: str, clients: list[str], accuracies: list[list[float]]) -> None:
    with plots.axes(path, title, "Tested on the images of", "Model of") as plot:
        shades = plot.imshow(accuracies, cmap="cividis", vmin=0, vmax=100)
        plot.figure.colorbar(shades, label="Accuracy (%)")
        plot.grid(False)
        if len(clients) <= _MOST_IN_A_LEGEND:
            names = list(map(literal, clients))
            plot.set_xticks(range(len(names)), names, rotation=30, ha="right")
            plot.set_yticks(range(len(names)), names)
            for (row, column), value in np.ndenumerate(accuracies):
                colour = "black" if value > 55 else "white"
                plot.text(column, row, f"{value:.0f}", ha="center", va="center", color=colour)


def histograms(
    plot: Axes, title: str, groups: list[str], means: Tensor, weights: np.ndarray
) -> None:
    values = torch.stack([measures.standardised_values(branch) for branch in means], 1).numpy()
    edges = np.linspace(values.min(), np.quantile(values, 0.999) + 1e-6, 50)
    percents = np.broadcast_to(100 * weights[:, None] / values.shape[2], values.shape[1:])
    for group, sample, (colour, dashes) in zip(groups, values, styles(), strict=False):
        shares = np.histogram(sample, edges, weights=percents)[0]
        plot.stairs(shares, edges, color=colour, ls=dashes, lw=1.5, label=literal(group))
    plot.set_title(title, fontsize=10, parse_math=False)
    plot.set(xlabel="Feature value (standard deviations)", ylabel="Values (%)")
    plot.grid(alpha=0.3)
    plot.legend(frameon=False)
