"""`build`: the model, data and Trainer of a spec, placed on this machine or in this SLURM job."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Callback, Trainer, seed_everything
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.callbacks import ProgressBar

from bioveil.callbacks import Evaluation
from bioveil.callbacks.lifecycle.checkpoints import (
    NamedCheckpoint,
    Preemption,
    SafeCheckpointIO,
    SeedEachEpoch,
)
from bioveil.callbacks.lifecycle.speed import Progress, Speed, TrimMemory, Waiting
from bioveil.errors import BioveilError
from bioveil.results.environment import accelerator, tasks
from bioveil.runs import evidence
from bioveil.runs.identity import as_list
from bioveil.runs.parsing import blaming_the_options
from bioveil.runs.run import Run
from bioveil.runs.spec import RunSpec

_ON_ONE_CPU = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"}
_SCRIPT = """Put these lines in the script, with your own numbers, or submit with --slurm:
  #SBATCH --nodes={nodes}
  #SBATCH --ntasks-per-node={devices}
  #SBATCH --gres=gpu:{devices}
  srun bioveil fit ..."""


@dataclass(frozen=True)
class Built:
    """What computes a run. The classes of `model` and `datamodule` follow from `spec.kind`.

    Attributes:
        scorers: The callbacks that are options of the command, by the options' names.
        evaluation: The callback that embeds each set and hands it to the scorers.
    """

    spec: RunSpec
    model: Any
    datamodule: Any
    trainer: Trainer
    scorers: dict[str, Any]
    evaluation: Evaluation
    speed: Speed

    @property
    def run(self) -> Run:
        return Run(self.spec.folder)


def build(spec: RunSpec, on_cpu: bool = False, adapt: bool = True) -> Built:
    """Seed, and make the objects. Without `adapt`, no pretrained model's file is needed yet."""
    evidence.own_code(spec.config, as_imported=True)
    seed_everything(spec.seed, workers=True, verbose=False)
    objects = spec.parsed.objects(with_model=True)
    model, data = objects["model"], objects["data"]
    options = objects["trainer"] | (_ON_ONE_CPU if on_cpu else {})
    speed, evaluation = Speed(), spec.evaluation()
    scorers = {name: objects[name] for name in spec.task.scorers}

    given = as_list(options["callbacks"])
    callbacks = [*given, speed, evaluation, SeedEachEpoch(), TrimMemory()]
    callbacks += [scorer for scorer in scorers.values() if scorer is not None]
    if options["enable_checkpointing"] is not False:
        callbacks += _checkpoints(spec, data)
    has_bar = any(isinstance(callback, ProgressBar) for callback in given)
    if options["enable_progress_bar"] is not False and not has_bar:
        callbacks.append(Progress(speed))

    placed = _placement(options)
    options |= placed | {
        "default_root_dir": spec.folder,
        "plugins": [*placed["plugins"], *as_list(options["plugins"]), SafeCheckpointIO()],
        # torch has it for GPUs only.
        "sync_batchnorm": options["sync_batchnorm"] and placed["accelerator"] != "cpu",
        # W&B starts later, once the data and the folder are known to be in order.
        "logger": False if options["logger"] in (None, True) else options["logger"],
        "callbacks": callbacks,
        "profiler": options["profiler"] or Waiting(),
    }
    with blaming_the_options():
        trainer = Trainer(**options)
    if adapt:
        spec.task.adapt(spec, data, model)
    return Built(spec, model, data, trainer, scorers, evaluation, speed)


def _checkpoints(spec: RunSpec, data: Any) -> list[Callback]:
    run, monitor = Run(spec.folder), spec.task.monitor(spec, data)
    # As text, since Lightning takes 1 for one batch and 1.0 for all of them.
    whole = repr(spec.config["trainer"]["limit_val_batches"]) in ("None", "1.0")
    best = [NamedCheckpoint(run.best, *monitor)] if whole and monitor else []
    # A federation's checkpoints are large. But a real site can repeat only the round it stopped in.
    seldom = spec.kind == "palm" and not getattr(data, "site", None)
    last = NamedCheckpoint(run.last, when_validated=seldom)
    return [*best, last, Preemption(run.last, within_epochs=spec.kind == "face")]


class _Tasks(SLURMEnvironment):
    """Lightning's own checks refuse `--ntasks`, however the tasks are spread."""

    @staticmethod
    def _validate_srun_variables() -> None:
        return

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        return

    def world_size(self) -> int:
        return tasks()


def _placement(trainer: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer's arguments that this machine or job decides, from those that were asked for."""
    placed = {"accelerator": accelerator(trainer["accelerator"]), "plugins": []}
    chosen = any(isinstance(plugin, ClusterEnvironment) for plugin in as_list(trainer["plugins"]))
    if chosen or "SLURM_JOB_ID" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return placed
    asked, nodes = trainer["devices"], trainer["num_nodes"]
    listed = isinstance(asked, list) or "," in str(asked)
    devices = int(asked) if str(asked).isdigit() else 1
    if tasks() == 1:
        if nodes > 1:
            script = _SCRIPT.format(nodes=nodes, devices=devices)
            raise BioveilError(f"One task cannot train on {nodes} nodes. {script}")
        # Lightning then starts a process for each device, as it does outside SLURM.
        return placed | {"plugins": [LightningEnvironment()]}

    spread = os.environ["SLURM_STEP_TASKS_PER_NODE"]  # such as 4(x2), or 2,1
    counts = {int(count) for count in re.sub(r"\(x\d+\)", "", spread).split(",")}
    per_node, given = max(counts), int(os.environ["SLURM_STEP_NUM_NODES"])
    fault = None
    if len(counts) > 1:
        fault = f"SLURM has spread the tasks unevenly over the nodes, as {spread}."
    elif listed or devices not in (1, per_node) or nodes not in (1, given):
        fault = f"--trainer.num_nodes {nodes} and --trainer.devices {asked} do not fit {given} "
        fault += f"nodes of {per_node} tasks. Leave those options out, and each task is a rank."
    elif placed["accelerator"] == "cuda" and torch.cuda.device_count() < per_node:
        fault = f"Each of a node's {per_node} tasks must see {per_node} GPUs, and this one sees "
        fault += f"{torch.cuda.device_count()}. --gpus-per-task hides the others."
    if fault:
        raise BioveilError(f"{fault} {_SCRIPT.format(nodes=given, devices=per_node)}")
    return placed | {"plugins": [_Tasks()], "devices": per_node, "num_nodes": given}
