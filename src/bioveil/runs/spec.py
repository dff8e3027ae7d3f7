"""`resolve`: from options to what a run is, without building a network or seeding anything."""

import json
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from bioveil import files
from bioveil.callbacks.scoring.evaluation import Evaluation, settings_of
from bioveil.errors import BioveilError
from bioveil.nn.pretrained import cached_file
from bioveil.runs import evidence, identity
from bioveil.runs.identity import Config, as_list
from bioveil.runs.options import Options, config_path
from bioveil.runs.parsing import Parsed, blaming_the_options, parse
from bioveil.runs.run import Run, Sets, Status
from bioveil.runs.tasks import Task


@dataclass(frozen=True)
class Inputs:
    """What a run's data is, once it has been indexed and checked.

    Attributes:
        data: The description of the training data that run.json holds.
        sets: For each set that `fit` scores, what its entry in metrics.json must show.
        protocols: For each face benchmark, its pair lists with their non-mated counts.
        clients: The number of a federation's clients.
    """

    data: dict[str, Any]
    sets: Sets
    protocols: dict[str, dict[str, int]]
    clients: int


@dataclass(frozen=True, eq=False)
class RunSpec:
    """A run as its options define it.

    Attributes:
        options: What resolves to this spec again, in any process.
        config: Every option with its value, as config.yaml holds them.
        method: The row that the model is, or the name of a user's method.
        name: That of its folder and of its row in a table, with a user's subclass in front.
        home: The folder that --out names, or else the one that these options hash to.
        folder: `home`, or a numbered folder beside it if that holds a run of other code.
        checkpoint: --ckpt_path, or the chosen checkpoint of the run that is to be evaluated.
        code: A digest for each of the user's classes that shapes the weights or the embeddings.
        scoring_code: A digest for each of the user's classes that only scores.
    """

    command: str
    options: Options
    config: Config = field(repr=False)
    task: Task
    method: str
    name: str
    home: Path
    folder: Path
    runs: Path
    checkpoint: Path | None
    evaluate: bool | Literal["val"]
    code: dict[str, str]
    scoring_code: dict[str, str]
    parsed: Parsed = field(repr=False)
    indexed: dict[str, Inputs] = field(repr=False)

    @property
    def kind(self) -> str:
        return self.task.kind

    @property
    def trains(self) -> bool:
        return self.task.trains

    @property
    def seed(self) -> int:
        return int(self.config["seed_everything"])

    @property
    def model_class(self) -> Any:
        return identity.model_class(self.config)

    @property
    def model_options(self) -> Config:
        return identity.model_options(self.config)

    @property
    def own_classes(self) -> list[str]:
        """The user's classes in a model that trains. One that does not is named by its row."""
        return evidence.own_classes(self.config["model"]) if self.trains else []

    @cached_property
    def inputs(self) -> Inputs:
        """Indexing can take minutes, so specs that were resolved with one `indexed` share it."""
        model = None if self.trains else self.config["model"]
        key = json.dumps([self.config["data"], self.config.get("groups"), self.evaluate, model])
        if key not in self.indexed:
            with _seeded_apart(self.seed):
                self.task.adapt(self, self._objects["data"], None)
                self.indexed[key] = survey(self, self._objects["data"], self._objects)
        inputs = self.indexed[key]
        return replace(inputs, sets=self.with_settings(inputs.sets))

    @cached_property
    def prerequisite(self) -> "RunSpec | None":
        """The run that pretrains this one's edge detector."""
        options = self.task.prerequisite(self)
        if options is None:
            return None
        spec = resolve(options, indexed=self.indexed)
        status = Status("new")
        with suppress(BioveilError):  # its images need not be kept once it has finished
            status = Run(spec.folder).status(spec)
        if status.state == "other":
            raise BioveilError(
                f"{spec.folder} {status.reason}. Move it away to pretrain HED anew, or name the "
                "run to use with --model.edges."
            )
        return spec

    @cached_property
    def _objects(self) -> dict[str, Any]:
        with _seeded_apart(self.seed):
            return self.parsed.objects(with_model=False)

    def evaluation(self) -> Evaluation:
        """A new callback that scores this run, and records the user's scorers beside its rates."""
        evaluation, scorers = self.task.evaluation(), identity.own_scorers(self.config)
        if scorers:
            evaluation.settings["own scorers"] = identity.short_hash(scorers)
        if self.scoring_code:
            evaluation.settings["own code"] = self.scoring_code
        return evaluation

    def settings(self, name: str) -> dict[str, Any]:
        """Those of the scorers of a set, as metrics.json has them."""
        scorers = [self._objects[option] for option in self.task.scorers]
        given = as_list(self._objects["trainer"]["callbacks"])
        return settings_of([*given, self.evaluation(), *scorers], name)

    def with_settings(self, sets: Sets) -> Sets:
        return {name: facts | {"settings": self.settings(name)} for name, facts in sets.items()}

    def moved_to(self, folder: Path) -> "RunSpec":
        options = self.options.without("out") | {"out": folder.absolute()}
        return replace(self, options=options, folder=folder.absolute())

    def weights(self) -> dict[str, str]:
        """By option, a digest of each file that training starts from, as far as it is here now."""
        # A teacher or a source is known by its fingerprint, and so is left out of the recipe.
        options = identity.network(self.config) | {"start_from": self.config["start_from"]}
        named = dict(_texts(options))
        if self.prerequisite:
            named["model.edges"] = str(self.prerequisite.folder)
        digests = {}
        for name, value in named.items():
            place = cached_file(value) if name == "model.weights" else Path(value)
            with suppress(BioveilError, OSError, RuntimeError):
                if place and (place.is_file() or name in ("model.edges", "start_from")):
                    digests[name] = identity.file_digest(files.checkpoint_of(place))
        return digests


def resolve(
    options: Options, command: str = "fit", indexed: dict[str, Inputs] | None = None
) -> RunSpec:
    """Check the options, and find the run's folder. No image is read, and nothing is written."""
    options = _with_its_run(command, options)
    parsed = parse(command, options)
    task, config, given = parsed.task, parsed.saved, parsed.config
    with _seeded_apart(config["seed_everything"]), blaming_the_options():
        task.check_options(command, config)
        config["model"].get("init_args", {}).update(task.identify(config))
        method = task.method(config)
    subclass = evidence.own_classes(config["model"]["class_path"], "class_path")
    parts = [subclass[0].rpartition(".")[2], method] if subclass and task.trains else [method]
    name = re.sub(r"[^\w-]", "-", "-".join(filter(None, parts)))

    scorers = identity.own_scorers(config)
    others = [hook for hook in as_list(config["trainer"]["callbacks"]) if hook not in scorers]
    code = evidence.own_code([config["model"], config["data"], others])
    scoring_code = evidence.own_code([scorers, *(config[option] for option in task.scorers)])

    runs = Path(given["runs"]).expanduser()
    out = given["out"] or given["trainer.default_root_dir"]
    home = Path(out).expanduser() if out else identity.default_folder(config, name, runs)
    candidates = [Run(home)] if out else Run(home).with_siblings()
    folder = next((run.path for run in candidates if not run.edited(code)), home)
    return RunSpec(
        command=command,
        # Lightning may take the seed from the environment, which a job's ranks need not share.
        options=options.without("seed_everything") | {"seed_everything": given["seed_everything"]},
        config=config,
        task=task,
        method=method,
        name=name,
        home=home,
        folder=folder,
        runs=runs,
        checkpoint=Path(given["ckpt_path"]) if given["ckpt_path"] else None,
        evaluate=given["evaluate"],
        code=code,
        scoring_code=scoring_code,
        parsed=parsed,
        indexed={} if indexed is None else indexed,
    )


def survey(spec: RunSpec, data: Any, scorers: Mapping[str, Any]) -> Inputs:
    """Index the data for a `fit`, and meet any fault of it now, not after hours of training."""
    spec.task.check_data(spec, data, scorers)
    stages = spec.task.stages(spec, data)
    datasets = [dataset for stage in stages for dataset in data.evaluation_sets(stage)]
    protocols = {
        dataset.name: {name: int((~pairs.mated).sum()) for name, pairs in dataset.pairs.items()}
        for dataset in datasets
        if spec.kind == "face" and dataset.name != "val"
    }
    sets = {dataset.name: dataset.facts() for dataset in datasets}
    return Inputs(spec.task.describe(data), sets, protocols, len(getattr(data, "client_names", ())))


def _with_its_run(command: str, options: Options) -> Options:
    """Any one of -c, --out and --ckpt_path is enough to name an existing run."""
    out, checkpoint = options.get("out", "trainer.default_root_dir"), options.get("ckpt_path")
    folders = [Path(checkpoint).absolute().parent.parent] if checkpoint else []
    folders += [
        path.parent for path in map(config_path, options.configs) if path.name == "config.yaml"
    ]
    folders += [Path(out).expanduser()] if out else []
    run = next((folder for folder in folders if (folder / "run.json").is_file()), None)
    named = {"out": out or run, "ckpt_path": checkpoint}
    if run and command != "fit" and not checkpoint:
        named["ckpt_path"] = Run(run).checkpoint()
    places = {name: Path(path).expanduser().absolute() for name, path in named.items() if path}
    options = options.without("out", "trainer.default_root_dir", "ckpt_path") | places
    return Options.of(run) | options if run and not options.configs else options


@contextmanager
def _seeded_apart(seed: int) -> Iterator[None]:
    """A user's class may draw as it is made. It draws as in its run, unseen by the caller."""
    with isolate_rng(include_cuda=False):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


def _texts(part: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Every text in a part of a config, with its dotted name."""
    if isinstance(part, dict | list):
        for key, value in part.items() if isinstance(part, dict) else enumerate(part):
            yield from _texts(value, name if key == "init_args" else f"{name}.{key}".lstrip("."))
    elif isinstance(part, str) and part:
        yield name, part
