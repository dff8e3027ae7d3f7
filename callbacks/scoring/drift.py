"""AdaptPFL's Figs. 4 and 5: the same palms' features by device and by light."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from matplotlib.axes import Axes
from torch import Tensor

from bioveil import files
from bioveil.callbacks.scoring import palm_plots
from bioveil.callbacks.scoring.palm_scorers import ClientsScorer
from bioveil.errors import BioveilError
from bioveil.metrics import Estimate, measures
from bioveil.metrics.palms import PalmSet
from bioveil.metrics.protocols import flagged
from bioveil.reports import plots
from bioveil.results.records import EMBEDDINGS_FORMAT, Outputs


class Drift(ClientsScorer):
    """Histograms of each known palm's mean test features, with their distances.

    Each client's model embeds every client's images, so that only the condition differs. The
    result is the mean over the models, and within an ensemble over its branches by λ.

    Args:
        baseline: A tested run on the same data, such as FedAvg's, to draw beside this one.
    """

    def __init__(self, baseline: str | None = None) -> None:
        self.baseline = baseline

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        data = trainer.datamodule  # type: ignore[attr-defined]
        if self.baseline and data:  # a wrong baseline is refused before any training
            self._read_baseline(*data.evaluation_sets("test"))

    def score_clients(
        self, dataset: PalmSet, features: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
        if outputs is None or dataset.name == "val" or not dataset.protocol.classifies:
            return {}
        run: dict[str, Any] = {"format": EMBEDDINGS_FORMAT, "fingerprint": dataset.fingerprint}
        run |= {"content": dataset.content, "method": flagged(dataset.method, dataset.caveats)}
        factors = _groups(dataset)
        for factor, groups in factors.items():
            places = [groups.index(conditions[factor]) for conditions in dataset.conditions]
            run["weights"], run[factor] = _means(dataset, features, places)
        files.write_arrays(outputs.path(f"embeddings/{dataset.name}.drift.npz"), run)
        runs = {"/baseline": self._read_baseline(dataset)} if self.baseline else {}
        for factor, groups in factors.items():
            if run[factor].shape[2] > 1:  # or else the groups have no palms in common
                _draw(dataset, factor, groups, runs | {"": run}, outputs)
        return {}

    def _read_baseline(self, dataset: PalmSet) -> dict[str, Any]:
        path = Path(str(self.baseline)).expanduser() / f"embeddings/{dataset.name}.drift.npz"
        if not path.is_file():
            raise BioveilError(f"--drift.baseline has no {path}. Name a run that has been tested.")
        arrays = files.read_arrays(path, EMBEDDINGS_FORMAT)
        same_split = arrays.get("fingerprint") == dataset.fingerprint
        if not same_split or arrays.get("content", dataset.content) != dataset.content:
            raise BioveilError(f"--drift.baseline {self.baseline} was tested on other data.")
        return arrays


def _groups(dataset: PalmSet) -> dict[str, list[str]]:
    """The devices and the lights, where there are several."""
    factors = {
        factor: sorted({client[factor] for client in dataset.conditions if client.get(factor)})
        for factor in ("device", "light")
    }
    return {factor: groups for factor, groups in factors.items() if len(groups) > 1}


def _means(dataset: PalmSet, features: Tensor, groups: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """For each branch of each model: its weight, and each group's mean features of each palm."""
    weights, means = [], []
    for model in dataset.clients:
        rows = dataset.rows(model, "known")
        sizes = [len(dataset.blocks[model, "known", source]) for source in dataset.clients]
        places = torch.tensor(groups).repeat_interleave(torch.tensor(sizes))
        for weight, branch in measures.by_branch(features[rows], dataset.branches):
            weights.append(weight / len(dataset.clients))
            means.append(measures.palm_means(branch, dataset.identities[rows], places).float())
    return np.array(weights), torch.stack(means).numpy()


def _draw(
    dataset: PalmSet, factor: str, groups: list[str], runs: dict[str, Any], outputs: Outputs
) -> None:
    """A panel and two measures for each of `runs`, whose keys end the measures' names."""
    name = flagged(dataset.name, [flag for flag in dataset.flags if flag not in dataset.caveats])
    path = outputs.figure(f"{dataset.name}.drift-{factor}", upload=True)
    with plots.canvas(path, (0.8 + 4.8 * len(runs), 4.2)) as figure:
        plots.heading(figure, f"{name}: features by {factor}")
        grid = figure.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False)[0]
        for plot, (ending, run) in zip(grid, runs.items(), strict=True):
            means, weights = torch.from_numpy(run[factor]).double(), run["weights"]
            distance = float(weights @ [measures.wasserstein(branch) for branch in means])
            shift = float(weights @ [measures.palm_shift(branch) for branch in means])
            row = f"{dataset.name}/drift/{factor}{ending}"
            outputs.measures |= {f"{row}/wasserstein": distance, f"{row}/palm shift": shift}
            title = f"{run['method']}\nWasserstein {distance:.3f}, palm shift {shift:.2f}"
            _histograms(plot, title, groups, means, weights)


def _histograms(
    plot: Axes, title: str, groups: list[str], means: Tensor, weights: np.ndarray
) -> None:
    values = torch.stack([measures.standardised_values(branch) for branch in means], 1).numpy()
    edges = np.linspace(values.min(), np.quantile(values, 0.999) + 1e-6, 50)
    percents = np.broadcast_to(100 * weights[:, None] / values.shape[2], values.shape[1:])
    for group, sample, (colour, dashes) in zip(groups, values, palm_plots.styles(), strict=False):
        shares = np.histogram(sample, edges, weights=percents)[0]
        plot.stairs(shares, edges, color=colour, ls=dashes, lw=1.5, label=palm_plots.literal(group))
    plot.set_title(title, fontsize=10, parse_math=False)
    plot.set(xlabel="Feature value (standard deviations)", ylabel="Values (%)")
    plot.grid(alpha=0.3)
    plot.legend(frameon=False)
