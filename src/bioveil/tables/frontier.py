"""`privacy-frontier`: a table whose rows are methods at several values of one option."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from bioveil.errors import BioveilError
from bioveil.runs.options import Options
from bioveil.runs.spec import RunSpec, resolve
from bioveil.tables import FRONTIER
from bioveil.tables.definition import LEAKS, SEALED, Column, Definition, row_options

JUDGE = "arcface"  # the baseline too
ROWS = "dctdp", "dctdp-ff", "hfcf-dlbp-concat"
BUDGETS = 4.0, 0.03, 0.003, 0.0003, 0.00003, 0.000003
NOISE = "model.budget_mean"
_ATTACKS = "white-box", "black-box", "mean image"
# Below paper scale a noisier point is fine-tuned from the one before, for this many epochs.
_FINE_TUNING = {"demo": 2, "desk": 4, "adapted": 1}


def varied(
    vary: str | None = None, values: Sequence[Any] = (), budgets: Sequence[Any] = ()
) -> tuple[str, Sequence[Any]]:
    """The option that varies, and its value at each point."""
    if bool(vary) != bool(values) or (vary and budgets):
        raise BioveilError("Give either --vary OPTION with --values A,B,…, or --budgets.")
    option = (vary or NOISE).removeprefix("--").replace(".init_args.", ".")
    if not option.startswith(("model.", "data.", "trainer.")):
        raise BioveilError(f"--vary takes an option such as model.protection.sigma, not {vary}.")
    if option != NOISE:
        return option, values
    try:
        return option, sorted(set(map(float, values or budgets or BUDGETS)), reverse=True)
    except (TypeError, ValueError) as error:
        raise BioveilError(f"The values of {option} are numbers: {error}.") from error


def definition(
    rows: Sequence[str], scale: str, changes: Options, option: str, values: Sequence[Any]
) -> Definition:
    """`changes` are the options that the command gives every run."""
    note = f"Each line varies {option}, and each point is trained anew."
    epochs = _FINE_TUNING.get(scale) if option == NOISE else None
    if epochs:
        note = f"Each noisier point is fine-tuned from the one before, for {epochs} epochs."
    photos = [[f"{attack}/{kind} photo" for attack in _ATTACKS] for kind in ("same", "other")]
    groups = [("accuracy", *group) for group in (LEAKS, *photos)]
    table = Definition(
        FRONTIER,
        "Accuracy against leakage",
        baseline=JUDGE,
        columns=[[Column.of(name, "face") for name in group] for group in groups],
        plotted=["accuracy"],
        against=list(LEAKS),
        sets={scale: ["synthetic" if scale == "demo" else "lfw"]},
        notes=[f"A lower budget is noisier. {note}" if option == NOISE else note],
    )
    word = "budget" if option == NOISE else option.rpartition(".")[2]
    labels = [f"{value:g}" if isinstance(value, float) else value for value in values]
    for row in rows:
        method, options = row_options(row, "face")
        if method in (JUDGE, SEALED):
            raise BioveilError(f"{FRONTIER} cannot vary {SEALED}, nor its baseline {JUDGE}.")
        names = [f"{method}, {word} {label}" for label in labels]
        if len({*names} - {*table.points}) < len(names):
            raise BioveilError(f"A point of {method} is the same run as another. Name each once.")
        points = [Options() | {option: value} for value in values]
        if option in (NOISE, "model.sensitivity"):
            spec = resolve(table.start(scale) | options | changes)
            _require_noise(spec, method)
            points = _noisier(spec, values, epochs) if option == NOISE else points
        table.curves[method] = names
        table.rows.update(dict.fromkeys(names, options))
        table.points.update(zip(names, points, strict=True))
        table.fine_tuned.update({later: before for before, later in pairwise(names) if epochs})
    return table


def _noisier(spec: RunSpec, budgets: Sequence[Any], epochs: int | None) -> list[Options]:
    model, tuning = spec.model_options, {}
    if epochs:
        epochs = min(epochs, spec.config["trainer"]["max_epochs"])
        tuning = {"trainer.max_epochs": epochs, "model.lr": model["lr"] / 4}
        tuning["model.lr_milestones"] = [max(1, epochs - 1)]
        if "stem_epochs" in model:
            tuning["model.stem_epochs"] = 0
    first, *later = [Options() | {NOISE: budget, "identification": None} for budget in budgets]
    if budgets[0] == model["budget_mean"]:
        first = Options()  # the run of HFCF's Table 1
    return [first, *(point | tuning for point in later)]


def _require_noise(spec: RunSpec, method: str) -> None:
    noise = spec.model_options.get("noise")
    noisy = spec.method != JUDGE if noise is None else noise
    if spec.model_options.get("protection") or not noisy:
        raise BioveilError(
            f"{method} has none of the built-in noise. Name one of its options with --vary, as in "
            "--vary model.protection.sigma --values 0.02,0.04,0.08."
        )
