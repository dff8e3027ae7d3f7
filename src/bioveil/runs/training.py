"""`fit`, `validate`, `test` and `predict`, recorded in a run folder and in W&B."""

import math
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import filelock
import torch
import wandb
from lightning import Trainer, seed_everything
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn

from bioveil import files
from bioveil.callbacks.lifecycle.checkpoints import PREEMPTED, preemptible
from bioveil.callbacks.lifecycle.speed import keep_freed_memory
from bioveil.errors import BioveilError
from bioveil.reports.run_report import write_report
from bioveil.results import environment
from bioveil.runs.build import Built, build
from bioveil.runs.options import Options
from bioveil.runs.run import Run
from bioveil.runs.spec import RunSpec, resolve, survey

_CONNECT_SECONDS = 30
_TAGS = "synthetic", "simulated devices"
_OUT_OF_MEMORY = (
    "The GPU ran out of memory. Lower --data.batch_size, or --data.eval_batch_size if it was "
    "evaluating. For faces, half the batch with --trainer.accumulate_grad_batches 2 keeps the "
    "images of a step."
)


def run(command: str, options: Options) -> Run:
    return carry_out(build(resolve(options, command)))


def carry_out(built: Built) -> Run:
    if built.trainer.strategy.root_device.type == "cpu":
        keep_freed_memory()
    given = built.spec.checkpoint
    if given and not given.is_file():
        raise BioveilError(f"--ckpt_path {given} is not a file.")
    if built.spec.command == "fit":
        _fit(built)
    else:
        _score_checkpoint(built)
    return built.run


def is_rank_zero() -> bool:
    """From the launcher's variables, so it holds before the ranks have joined."""
    return bool(rank_zero_only.rank == 0)  # type: ignore[attr-defined]


def _fit(built: Built) -> None:
    spec, run, trainer, data = built.spec, built.run, built.trainer, built.datamodule
    inputs = survey(spec, data, built.scorers)
    status = run.status(spec, inputs)
    if status.state == "other":
        raise run.refusal(status.reason)
    trains = spec.trains and (status.state in ("new", "training") or not run.checkpoint())
    checkpoint = run.latest_checkpoint()
    if spec.checkpoint and not (checkpoint and run.began_with(spec.checkpoint)):
        _require_own(run, spec.checkpoint, checkpoint)
        checkpoint = spec.checkpoint
    if trains and checkpoint:
        _check_resumption(checkpoint, trainer, run)
    elif trains:
        if spec.prerequisite:
            _pretrain_edges(spec.prerequisite)
            seed_everything(spec.seed, workers=True, verbose=False)  # whether or not HED trained
        spec.task.start(spec, built.model, data)
    if status.state == "new" and spec.folder.absolute() != spec.home.absolute():
        _say(f"{spec.home} holds a run of other code, and stays. This one is in {spec.folder}.")

    with preemptible(), recording(built, run, inputs.data, checkpoint, trains):
        rank_zero_only(run.adopt)(spec, inputs)
        if trains:
            if checkpoint:
                _say(f"Resuming from {checkpoint}")
            trainer.fit(built.model, datamodule=data, ckpt_path=checkpoint)
            rank_zero_only(run.note)(trained=True)
        if not spec.config["trainer"]["fast_dev_run"]:
            chosen = None if trains and not trainer.checkpoint_callback else run.checkpoint()
            for stage in spec.task.stages(spec, data):
                _evaluate(built, stage, chosen, [] if trains else [run])
        rank_zero_only(run.note)(finished=True)


def _score_checkpoint(built: Built) -> None:
    spec, run, data = built.spec, built.run, built.datamodule
    checkpoint = spec.checkpoint or (run.chosen_checkpoint() if spec.trains else None)
    spec.task.check_data(spec, data, built.scorers)
    run.require(spec)
    if checkpoint:
        _require_own(run, checkpoint, run.checkpoint())
    holders = [run]
    if checkpoint and checkpoint.parent.name == "checkpoints":
        source = Run(checkpoint.parents[1])
        if source.exists() and not source.differences(spec):
            holders.append(source)
    # The ranks must agree on what is left to embed, and one may be writing already.
    if spec.command == "predict" or built.trainer.world_size > 1:
        holders = []
    elif any(holder.sets() for holder in holders):
        # A command that changes no scorer can only be meant to look at the images again.
        names = getattr(data, "benchmarks", None) or [getattr(data, "set_name", "")]
        names = ["val"] if spec.command == "validate" else names
        wanted = spec.with_settings({name: {} for name in names})
        if any(holder.has_entries(wanted) for holder in holders):
            holders = []
    with preemptible(), recording(built, run, None, checkpoint):
        _evaluate(built, spec.command, checkpoint, holders)


def _require_own(run: Run, checkpoint: Path, own_checkpoint: Path | None) -> None:
    """A folder holds the figures of one checkpoint."""
    if not run.holds_results():
        return
    if run.read_record()["data"] is None:
        same = run.began_with(checkpoint)
    else:
        same = own_checkpoint is not None and checkpoint.resolve() == own_checkpoint.resolve()
    if not same:
        raise run.refusal(f"holds a run with another checkpoint than {checkpoint}")


def _evaluate(built: Built, stage: str, checkpoint: Path | None, holders: list[Run]) -> None:
    """Embed and score. What `holders` have embedded with this checkpoint is only scored."""
    trainer, model, data = built.trainer, built.model, built.datamodule
    scored = []
    if holders:
        paths = [holder.path for holder in holders]
        scored = built.evaluation.score_saved(trainer, model, data, stage, checkpoint, paths)
    if scored and len(scored) == len(data.evaluation_sets(stage)):
        return
    if scored:  # of several, and so they are benchmarks
        data.benchmarks = {name: at for name, at in data.benchmarks.items() if name not in scored}
    quiet = {"return_predictions" if stage == "predict" else "verbose": False}
    getattr(trainer, stage)(model, datamodule=data, ckpt_path=checkpoint, **quiet)


def _pretrain_edges(edges: RunSpec) -> None:
    """Of the agents that come here side by side, one trains HED and the others wait for it."""
    config, run = edges.options.configs[0], Run(edges.folder)
    if "val" in run.sets():
        return
    remedy = f"`bioveil fit -c {config} --out RUN` first, and pass --model.edges RUN."
    if environment.tasks() > 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        raise BioveilError(f"The ranks of this job would each pretrain HED. Run {remedy}")
    _say(f"Pretraining HED with -c {config} in {run.path}")
    try:
        with files.private(run.path), filelock.FileLock(run.path / ".queue"):
            run.wait_until_free()
            if "val" not in run.sets():
                carry_out(build(edges))
    except BioveilError as error:
        message = f"While pretraining HED: {error} To give it options, run {remedy}"
        raise BioveilError(message) from error


def _check_resumption(checkpoint: Path, trainer: Trainer, run: Run) -> None:
    saved = files.read_checkpoint(checkpoint, "--ckpt_path")
    if not saved.get("optimizer_states"):
        raise BioveilError(f"{checkpoint} has no optimiser state, so training cannot resume.")
    rounds = saved.get("hyper_parameters", {}).get("rounds")
    if rounds not in (None, trainer.max_epochs):
        raise BioveilError(
            f"{checkpoint} is on a schedule of {rounds} rounds, which cannot change midway. Keep "
            f"--trainer.max_epochs {rounds}, or choose another --out."
        )
    within_epoch = PREEMPTED in saved
    epochs, steps = saved["epoch"] + (0 if within_epoch else 1), saved["global_step"]
    left = min(_limit(trainer.max_epochs) - epochs, _limit(trainer.max_steps) - steps)
    if left < 0 or (left == 0 and not run.latest_checkpoint()):
        raise BioveilError(
            f"{checkpoint} has had {epochs} epochs and {steps} steps already. Raise "
            "--trainer.max_epochs to train on, or score it with `bioveil test`."
        )
    if checkpoint == run.best:
        _say(f"{run.last} is missing, so training goes on from {checkpoint}.")
    if within_epoch:
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
    elif left and not saved["loops"]["fit_loop"]["epoch_loop.batch_progress"]["is_last_batch"]:
        rank_zero_warn(f"{checkpoint} stopped within an epoch, whose rest is skipped.")


def _limit(option: int | None) -> float:
    return math.inf if option is None or option == -1 else option


def _say(text: str) -> None:
    rank_zero_only(print)(text, file=sys.stderr)


@contextmanager
def recording(
    built: Built, run: Run, data: Any, checkpoint: Path | None, trains: bool = False
) -> Iterator[None]:
    """Lock the folder, note the launch and start the logger. A success ends with the report."""
    spec, trainer, exit_code = built.spec, built.trainer, 1
    options = spec.config["trainer"]
    tracked = options["logger"] in (None, True) and not options["fast_dev_run"]
    with files.private(run.path), run.locked() if is_rank_zero() else nullcontext():
        rank_zero_only(run.begin)(spec, data, checkpoint, trainer.world_size, trains)
        if tracked:
            trainer.logger = _start_wandb(run, spec)
        try:
            yield
            exit_code = 0
        except (MisconfigurationException, ValueError) as error:
            # Lightning checks some options only once it knows the data.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            by_lightning = frame.f_globals["__name__"].startswith("lightning.")
            if isinstance(error, ValueError) and not by_lightning:
                raise
            raise BioveilError(str(error).strip()) from error
        except torch.OutOfMemoryError as error:
            raise BioveilError(_OUT_OF_MEMORY) from error
        finally:
            with suppress(BioveilError, OSError):  # a full disk has been reported already
                rank_zero_only(run.note_speed)(built.speed.summary(trainer))
            if isinstance(trainer.logger, WandbLogger):
                wandb.finish(exit_code)
            elif tracked:  # SLURM's SIGTERM has ended W&B's process
                with suppress(ConnectionError):
                    wandb.teardown(exit_code)
        rank_zero_only(write_report)(run.path)


def _start_wandb(run: Run, spec: RunSpec) -> WandbLogger:
    """Online if the user is logged in, and never with a prompt. A resumed run keeps its id."""
    if not is_rank_zero():
        return WandbLogger(save_dir=run.path)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    files.make_folder(run.path / "wandb")  # W&B's process may be older than our umask
    record = run.read_record()
    options: dict[str, Any] = {
        "project": os.environ.get("WANDB_PROJECT", "bioveil"),
        "id": os.environ.get("WANDB_RUN_ID", record["id"]),
        "name": os.environ.get("WANDB_NAME", run.path.resolve().name),
        "dir": run.path,
        "config": spec.config,
        "tags": [tag for tag in _TAGS if (record["data"] or {}).get(tag)] or None,
        "resume": "allow",  # offline too, where `wandb sync` then appends each launch
        # The console stays here, since its warnings can name people.
        "settings": wandb.Settings(
            console="off",
            quiet=True,
            save_code=False,
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _CONNECT_SECONDS)),
        ),
    }
    experiment = _online(options)
    if experiment is None:
        disabled = wandb.setup().settings.mode == "disabled"
        experiment = wandb.init(mode="disabled" if disabled else "offline", **options)
    experiment.define_metric("*", step_metric="trainer/global_step")
    return WandbLogger(experiment=experiment, save_dir=run.path)


def _online(options: dict[str, Any]) -> wandb.Run | None:
    if wandb.setup().settings.mode not in ("online", "shared"):
        return None
    try:
        if wandb.login(prompt=False, verify=False):
            return wandb.init(**options)
    except wandb.Error as error:
        rank_zero_warn(f"W&B did not accept the run, so it is logged offline: {error}")
        wandb.teardown()
    return None
