"""The top five gallery images for the hardest queries (HFCF Fig. 10).

Q queries, N gallery rows.
"""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from bioveil import files
from bioveil.callbacks.scoring.identification import Enrolment, GalleryStudy
from bioveil.errors import BioveilError
from bioveil.metrics import EvaluationSet
from bioveil.metrics.protocols import flagged
from bioveil.metrics.search import cosine_search, unit_length
from bioveil.reports import plots
from bioveil.results.records import Outputs

MAX_QUERIES = 20
_TOP, _SIDE = 5, 112
_QUERY_COLOUR, _HIT_COLOUR = "#E69F00", "#0072B2"


class Retrieval(GalleryStudy):
    """The queries whose mates rank worst on original embeddings, one for each person.

    Args:
        queries: How many to show.
        upload_faces: Whether W&B may have the figure although it shows real people.
    """

    def __init__(self, queries: int = 3, upload_faces: bool = False) -> None:
        if not 1 <= queries <= MAX_QUERIES:
            raise BioveilError(f"--retrieval.queries must be from 1 to {MAX_QUERIES}: {queries}.")
        self.queries, self.upload_faces = queries, upload_faces

    def settings(self) -> dict[str, Any]:
        return {"queries": self.queries}

    def study(self, dataset: EvaluationSet, enrolment: Enrolment, outputs: Outputs) -> None:
        if dataset.images is None:
            return
        chosen = _hardest(enrolment, self.queries)
        mates, scores = enrolment.mates[chosen].tolist(), _scores(enrolment, chosen)
        top, records = min(_TOP, len(enrolment.gallery)), []
        upload = self.upload_faces or "synthetic" in dataset.flags
        path = outputs.figure(f"{dataset.name}.retrieval", upload=upload)
        with plots.canvas(path, (7.4, 1 + 3.5 * len(chosen))) as figure:
            name = flagged(dataset.name, dataset.flags)
            plots.heading(figure, f"{name}: hardest queries, gallery of {len(enrolment.gallery):,}")
            plots.footnote(figure, "Above the mate: its rank. Above each result: rank and cosine.")
            grids = figure.subfigures(len(chosen), squeeze=False, hspace=0.03)[:, 0]
            for n, (grid, mate) in enumerate(zip(grids, mates, strict=True)):
                query = int(enrolment.searched[chosen[n]])
                for line, scenario in zip(grid.subplots(len(scores), 2 + top), scores, strict=True):
                    cosines = scores[scenario][n]
                    best = cosines.topk(top).indices.tolist()
                    shown = [query, *enrolment.enrolled[[mate, *best]].tolist()]
                    _draw(line, dataset.images(shown, _SIDE), cosines, mate, best)
                    line[0].set_ylabel(scenario)
                    for rank, (row, image) in enumerate(zip(best, shown[2:], strict=True), 1):
                        result = dataset.files[image], float(cosines[row]), int(row == mate)
                        records.append((dataset.files[query], scenario, rank, *result))
        header = "query", "scenario", "rank", "result", "cosine", "hit"
        files.write_rows(outputs.path(f"scores/{dataset.name}.retrieval.csv"), header, records)


def _hardest(enrolment: Enrolment, count: int) -> Tensor:
    """By the mate's rank, and then by its margin over the best other row."""
    searches = cosine_search(enrolment.queries, enrolment.gallery, enrolment.mates)
    order = np.lexsort((searches.mate_score - searches.best_other, -searches.rank))
    _, firsts = np.unique(enrolment.mates.numpy()[order], return_index=True)
    return torch.from_numpy(order[np.sort(firsts)[:count]])


def _scores(enrolment: Enrolment, chosen: Tensor) -> dict[str, Tensor]:
    """Cosines (Q, N) in each scenario."""
    queries, protected = enrolment.queries[chosen], enrolment.protected
    keyed = protected.under_own_key(queries, enrolment.mates[chosen])
    with torch.autocast("cpu", enabled=False):
        return {
            "original": unit_length(queries) @ unit_length(enrolment.gallery).T,
            "own-key": unit_length(keyed) @ unit_length(protected.templates).T,
            "stolen-key": protected.protection.stolen_key_scores(
                queries, protected.templates, protected.keys
            ),
        }


def _draw(line: list[Axes], images: Tensor, cosines: Tensor, mate: int, best: list[int]) -> None:
    """The query, its enrolled mate, and the results. Words repeat what the frames say."""
    labels = [("query", _QUERY_COLOUR), (f"mate: {(cosines >= cosines[mate]).sum():,}", "")]
    for rank, row in enumerate(best, 1):
        label = f"{rank}: {cosines[row]:.2f}"
        labels.append((f"{label} hit", _HIT_COLOUR) if row == mate else (label, ""))
    for plot, image, (label, colour) in zip(line, images, labels, strict=True):
        plots.picture(plot, image)
        plot.set_title(label, fontsize=8.5, pad=4, fontweight="bold" if colour else "normal")
        if colour:
            for spine in plot.spines.values():
                spine.set(visible=True, color=colour, linewidth=3.5)
