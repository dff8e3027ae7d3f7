"""Score an edge detector on the validation images."""

from collections.abc import Sequence
from typing import Any

from lightning import Trainer
from torch import Tensor

from bioveil.callbacks.scoring.evaluation import Evaluation, Scorer
from bioveil.metrics import Estimate, EvaluationSet, edges
from bioveil.results.records import Outputs


class EdgeEvaluation(Evaluation):
    """Logs `val/ods` and `val/ois`, and writes them to metrics.json in `default_root_dir`.

    An image's counts of matched pixels take the place of its embedding.
    """

    def recorded_settings(self, scorers: Sequence[Scorer]) -> dict[str, Any]:
        return {"EdgeEvaluation": {}}

    def _gather(self, outputs: Any, batch: Any, place: int) -> None:
        counts = edges.match_counts(edges.thin(outputs[0]), batch["boundaries"][0])
        self._gathered[place].update(counts[None].to(outputs.device), batch["index"])

    def _save(
        self, trainer: Trainer, dataset: EvaluationSet, embeddings: Tensor, outputs: Outputs
    ) -> None:
        """Nothing scores the counts again, so they are not kept."""

    def _score(
        self,
        scorers: Sequence[Scorer],
        dataset: EvaluationSet,
        embeddings: Tensor,
        outputs: Outputs | None,
    ) -> dict[str, Estimate]:
        return {f"val/{name}": rate for name, rate in edges.f_scores(embeddings.cpu()).items()}
