"""`reproduce privacy-frontier`: accuracy against leakage, as one option of each row varies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from bioveil.errors import BioveilError
from bioveil.runs.jobs import Job
from bioveil.runs.options import SCALES, Options
from bioveil.runs.planner import Planner
from bioveil.runs.spec import RunSpec, resolve
from bioveil.tables import FRONTIER
from bioveil.tables.definition import LEAKS, Column, Definition

JUDGE = "arcface"  # the baseline too
ROWS = "dctdp", "dctdp-ff", "hfcf-dlbp-concat"
BUDGETS = 4.0, 0.03, 0.003, 0.0003, 0.00003, 0.000003
NOISE = "model.budget_mean"
_ATTACKS = "white-box", "black-box", "mean image"
# Below paper scale a noisier point is fine-tuned from the one before, for this many epochs.
_FINE_TUNING = {"demo": 2, "desk": 4, "adapted": 1}


@dataclass(frozen=True)
class Frontier:
    """The `option` that varies, and its value at each point."""

    scale: str
    option: str
    values: Sequence[Any]

    @classmethod
    def of(
        cls,
        scale: str,
        vary: str | None = None,
        values: Sequence[Any] = (),
        budgets: Sequence[float] = (),
    ) -> Self:
        if bool(vary) != bool(values) or (vary and budgets):
            raise BioveilError("Give either --vary OPTION with --values A,B,…, or --budgets.")
        option = (vary or NOISE).removeprefix("--").replace(".init_args.", ".")
        if not option.startswith(("model.", "data.", "trainer.")):
            raise BioveilError(
                f"--vary takes an option such as model.protection.sigma, not {vary}."
            )
        if option != NOISE:
            return cls(scale, option, values)
        try:
            numbers = sorted(set(map(float, values or budgets or BUDGETS)), reverse=True)
        except (TypeError, ValueError) as error:
            raise BioveilError(f"The values of {option} are numbers: {error}.") from error
        return cls(scale, option, numbers)

    def definition(self) -> Definition:
        note = f"Each line varies {self.option}, and each point is trained anew."
        if self.option == NOISE:
            note = "A lower budget is noisier."
        if self.option == NOISE and self.scale in _FINE_TUNING:
            epochs = _FINE_TUNING[self.scale]
            note += f" Each later point is fine-tuned from the one before, for {epochs} epochs."
        photos = [[f"{attack}/{kind} photo" for attack in _ATTACKS] for kind in ("same", "other")]
        groups = [["accuracy", *group] for group in (LEAKS, *photos)]
        return Definition(
            FRONTIER,
            "Accuracy against leakage",
            baseline=JUDGE,
            columns=[[Column.of(name, "face") for name in group] for group in groups],
            plotted=["accuracy"],
            against=list(LEAKS),
            sets={scale: ["synthetic" if scale == "demo" else "lfw"] for scale in SCALES},
            notes=[note],
        )

    def names(self, row: str) -> list[str]:
        """Of the row's points."""
        word = "budget" if self.option == NOISE else self.option.rpartition(".")[2]
        texts = [f"{value:g}" if isinstance(value, float) else value for value in self.values]
        return [f"{row}, {word} {text}" for text in texts]

    def points(self, planner: Planner, row: str, options: Options, ending: str) -> list[Job]:
        """One seed's jobs of a row, whose names have that `ending`."""
        jobs: list[Job] = []
        for name, value in zip(self.names(row), self.values, strict=True):
            try:
                if self.option == NOISE:
                    job = self._noisier(planner, name + ending, options, value, jobs[-1:])
                else:
                    job = planner.training(name + ending, options | {self.option: value})
                if self.option == "model.sensitivity":
                    _require_noise(resolve(options))
            except BioveilError as error:
                raise BioveilError(f"For {name}: {error}") from error
            if any(job.training.run == earlier.training.run for earlier in jobs):
                raise BioveilError(
                    f"{name} is the same run as an earlier point. Vary another option."
                )
            jobs.append(job)
        return jobs

    def _noisier(
        self, planner: Planner, name: str, options: Options, budget: float, before: list[Job]
    ) -> Job:
        """A first point at the row's own budget is the run of HFCF's Table 1."""
        spec = resolve(options)
        _require_noise(spec)
        model = spec.model_options
        if model["budget_mean"] == budget and not before:
            return planner.training(name, options)
        options |= {NOISE: budget, "identification": None}
        if not before or self.scale not in _FINE_TUNING:
            return planner.training(name, options)
        epochs = min(_FINE_TUNING[self.scale], spec.config["trainer"]["max_epochs"])
        options |= {"start_from": before[0].training.run.path, "trainer.max_epochs": epochs}
        options |= {"model.lr": model["lr"] / 4, "model.lr_milestones": [max(1, epochs - 1)]}
        if "stem_epochs" in model:
            options |= {"model.stem_epochs": 0}
        return planner.training(name, options, needs=before)


def _require_noise(spec: RunSpec) -> None:
    noise = spec.model_options.get("noise")
    if noise is None:
        noise = spec.method != JUDGE
    if spec.model_options.get("protection") or not noise:
        raise BioveilError(
            "The row has none of the built-in noise. Name one of its options with --vary, as in "
            "--vary model.protection.sigma --values 0.02,0.04,0.08."
        )
