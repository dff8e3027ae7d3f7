"""`rescore`: other scorers' options on a run's embeddings, in a folder inside the run's."""

from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor

from bioveil.callbacks.scoring.evaluation import restore
from bioveil.errors import BioveilError
from bioveil.metrics import EvaluationSet
from bioveil.results.embeddings import read_scored
from bioveil.results.records import Outputs
from bioveil.runs import identity
from bioveil.runs.build import Built, build
from bioveil.runs.options import Options
from bioveil.runs.run import Run
from bioveil.runs.spec import RunSpec, resolve
from bioveil.runs.training import recording


def run(options: Options) -> Run:
    """Returns the folder of the new rates. The run's own stay as they are."""
    names = [name.strip() for name in (options.get("set") or "val").split(",")]
    spec = resolve(options.without("set"))
    source = Run(spec.folder)
    if spec.kind != "face":
        raise BioveilError("`rescore` is for face runs. Repeat `fit` with the new options.")
    entries = {name: scored_set(source, name) for name in names}
    changed = identity.changes(source.read_config(), spec.config)
    if changed:
        raise BioveilError(f"Saved embeddings cannot show another --{min(changed)}. Use `fit`.")
    if spec.checkpoint:
        raise BioveilError("`rescore` reads a run's embeddings, and no --ckpt_path. Use `test`.")

    built, checkpoint = build(spec, on_cpu=True, adapt=False), source.checkpoint()
    step = restore(built.model, built.datamodule, checkpoint)
    saved = {name: _read(built, name, entry) for name, entry in entries.items()}
    if built.scorers["groups"] and names != ["val"]:
        built.scorers["groups"].check([dataset for dataset, _ in saved.values()])
    target = folder_for(source, source.read_config(), names, spec)
    with recording(built, target, source.read_record()["data"], None):
        for name, (dataset, embeddings) in saved.items():
            facts = {key: entries[name][key] for key in ("checkpoint", "pairs")}
            restored = checkpoint is not None and step == facts["checkpoint"]["step"]
            scored = dataset, embeddings, facts, Outputs(target.path)
            built.evaluation.rescore(built.trainer, built.model, *scored, restored=restored)
        target.note(finished=True)
    return target


def folder_for(source: Run, config: identity.Config, names: list[str], spec: RunSpec) -> Run:
    """Named after the 1:N settings, and after whatever else differs from the run's `config`."""
    parts = ["Identification", spec.settings("val").get("Identification")]
    if _other_scorers(spec.config, spec) != _other_scorers(config, spec):
        parts.append(_other_scorers(spec.config, spec))
    if spec.scoring_code:
        parts.append(spec.scoring_code)
    return Run(source.path / "rescores" / f"{'-'.join(names)}-{identity.short_hash(parts)}")


def _other_scorers(config: identity.Config, spec: RunSpec) -> list[object]:
    names = [name for name in spec.task.scorers if name not in ("identification", "groups")]
    scorers = [config.get(name) for name in names]
    # Left out while it is off, so that the folders from before that option are found.
    if config.get("groups"):
        scorers += config["groups"], config["data"].get("init_args", {}).get("groups")
    return [*scorers, *identity.own_scorers(config)]


def scored_set(source: Run, name: str) -> dict[str, Any]:
    """The set's entry in the run's metrics.json."""
    sets = source.sets()
    if name not in sets:
        remedy = f"It has {', '.join(sets)}" if sets else "Run `bioveil fit` with these configs"
        raise BioveilError(f"{source.path} has no scored embeddings of {name}. {remedy}.")
    return sets[name]


def _read(built: Built, name: str, entry: dict[str, Any]) -> tuple[EvaluationSet, Tensor]:
    """The data set itself is read only for a scorer that needs more than the run has saved."""
    spec, data = built.spec, built.datamodule
    scored = read_scored(spec.folder, name, entry)
    if scored is None:
        raise BioveilError(f"The saved embeddings of {name} are stale. Test or validate it again.")

    @cache
    def live() -> Any:
        spec.task.adapt(spec, data, built.model)
        for dataset in data.evaluation_sets("validate" if name == "val" else "test"):
            if built.run.has_entries({name: replace(dataset, groups={}).facts()}):
                return dataset
        raise BioveilError(f"The data's {name} is not what {spec.folder} has embedded.")

    dataset = replace(scored[0], images=lambda indices, size: live().images(indices, size))
    grouped = built.scorers["groups"] and name != "val"
    if (built.scorers["verification"] or grouped) and dataset.facts()["pairs"] != entry["pairs"]:
        dataset = replace(dataset, pairs=live().pairs, templates=live().templates)
    if grouped and name in getattr(data, "groups", ()):
        dataset = replace(dataset, groups=live().groups)
    return dataset, scored[1]
