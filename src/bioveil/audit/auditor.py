"""`audit`: find the run's judge, do each part, and record what is found."""

import inspect
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from lightning import seed_everything

from bioveil import files, rates
from bioveil.audit import faces, palms
from bioveil.audit.judge import Audited
from bioveil.audit.options import AuditOptions
from bioveil.callbacks.lifecycle.speed import keep_freed_memory
from bioveil.components import class_path
from bioveil.errors import BioveilError
from bioveil.lightning_modules import FaceRecognizer, Federation
from bioveil.recognizers import Recognizer, load_recognizer
from bioveil.reports.run_report import write_report
from bioveil.results import environment
from bioveil.results.records import Outputs, write_set
from bioveil.runs.build import build
from bioveil.runs.jobs import Job, run_here
from bioveil.runs.options import Options
from bioveil.runs.planner import Planner
from bioveil.runs.run import Run
from bioveil.runs.spec import RunSpec, resolve

# What makes a row of a scale, and so what its judge goes without.
_PROTECTION = {"encoder", "channel_order", "noise", "budget_mean", "sensitivity", "algorithm"}
_PROTECTION |= {"protection", "protection_lr"}
_PROTECTION |= {"privacy", "epsilon", "delta", "privacy_clip", "secure_aggregation"}
_PARTS = {"face": faces.parts, "palm": palms.parts}
_UNPROTECTED_MODELS = {"face": FaceRecognizer, "palm": Federation}


def run(path: Path, data: str | None, options: AuditOptions) -> Path:
    """Returns the audit's folder, inside the run's."""
    source = Run(path.expanduser().absolute())
    spec = _spec(source, data, options)
    built = build(spec, on_cpu=True)
    description = spec.task.describe(built.datamodule)
    if not description:
        raise BioveilError("An audit needs a threshold. Evaluate the model with --calibrate.")
    if not source.trained_on(description):
        raise BioveilError(
            f"The data is not what {path} was trained on, so the victims may not be unseen. Give "
            "--data the run's own, and audit the run that trained the checkpoint."
        )
    checkpoint = source.chosen_checkpoint() if spec.trains else None
    saved = files.read_checkpoint(checkpoint, "`bioveil fit`") if checkpoint else {}
    options = options if checkpoint else replace(options, only="templates")
    step = saved.get("global_step", 0)
    shared: dict[str, Any] = {
        "checkpoint": {"file": checkpoint and checkpoint.name, "step": step},
        "settings": options.settings(),
    }

    def judge(client: str | None) -> Recognizer:
        named = options.judge or _trained_judge(spec, source)
        recognizer = load_recognizer(named, client, spec.kind)
        file: Path | None = getattr(recognizer, "checkpoint", None)
        same_run = file and checkpoint and file.resolve().parent == checkpoint.resolve().parent
        if same_run or recognizer.fingerprint == spec.model_options.get("fingerprint"):
            raise BioveilError(
                "--judge must be another run, and not this one's teacher: it would share its blind "
                "spots."
            )
        place = str(file.absolute() if file else named)
        shared["judge"] = {"file": place, "fingerprint": recognizer.fingerprint}
        return recognizer

    parts = _PARTS[spec.kind](Audited(built, checkpoint, saved, options, judge))
    audit = options.folder(source)
    if environment.best_device().type == "cpu":
        keep_freed_memory()
    with audit.locked():
        audit.begin(spec, source.read_record()["data"])
        for part in parts:
            seed_everything(0, verbose=False)
            outputs = Outputs(audit.path)
            estimates = {f"{part.source}/{name}": rate for name, rate in part.work(outputs).items()}
            facts = {"flags": part.flags, "images": len(part.victims.files), **shared, **part.facts}
            # So that a table repeats the audit once the run has been scored on other images.
            facts["content"] = source.sets().get(part.source, {}).get("content")
            write_set(part.name, facts, estimates, outputs)
        audit.note(finished=True)
        rates.write_table(audit.path, rates.read(audit.path, spec.name))
        write_report(audit.path)
    write_report(source.path)
    return audit.path


def _spec(source: Run, data: str | None, options: AuditOptions) -> RunSpec:
    """The run's own, once it is known to suit the audit's options."""
    given = Options.of(source.path) | ({"data.root": data} if data else {})
    # config.yaml names only the benchmarks of the latest fit.
    earlier = source.benchmarks()
    if options.set in earlier:
        given |= {f"data.benchmarks.{options.set}": earlier[options.set]}
    spec = resolve(given)
    if spec.kind not in _PARTS:
        raise BioveilError(f"{source.path} is neither a face run nor a palm run.")
    if spec.kind != "face" and (options.attacker or options.perceptual):
        raise BioveilError("--attacker and --perceptual are for face runs.")
    if spec.kind != "face" and (options.set or options.only):
        raise BioveilError("--set and --only are for face runs.")
    if not spec.trains and (spec.kind != "face" or options.only == "upload"):
        raise BioveilError("This model takes the image itself, so it has no upload to audit.")
    source.require(spec)
    return spec


def judge_job(spec: RunSpec, source: Run) -> Job:
    """The unprotected row on the same data, under another seed if the run is that row."""
    stock = _UNPROTECTED_MODELS[spec.kind]
    taken = inspect.signature(stock).parameters.keys() - _PROTECTION
    kept = {name: value for name, value in spec.model_options.items() if name in taken}
    config = {
        "seed_everything": spec.seed,
        "data": spec.config["data"],
        # The audit's machine need not be the one that trained the run.
        "trainer": spec.config["trainer"] | {"accelerator": "auto", "devices": 1},
        "model": {"class_path": class_path(stock), "init_args": kept},
    }
    file = source.path / "audits/judge.yaml"
    files.write_text(file, yaml.safe_dump(config))
    options = Options.of(file, spec.task.unprotected)
    if spec.method == "arcface":
        options |= {"seed_everything": spec.seed + 1}
    return Planner(source.path.parent).training("the judge", options)


def _trained_judge(spec: RunSpec, source: Run) -> Path:
    if spec.config["start_from"] or spec.model_options.get("fingerprint"):
        raise BioveilError(
            f"{source.path} started from trained weights, and its schedule is too short to train "
            "a judge. Name an unprotected run or a pretrained model with --judge."
        )
    job = judge_job(spec, source)
    if not job.is_finished():
        print("The audit trains its judge first. --judge names another run.", file=sys.stderr)
        run_here([job], lambda: None)
    if not job.is_finished():
        raise BioveilError(f"The judge in {job.run.path} did not finish. Repeat the command.")
    return job.run.source.path
