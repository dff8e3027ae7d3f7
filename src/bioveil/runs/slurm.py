"""Jobs as SLURM arrays that checkpoint, requeue and resume."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bioveil import files
from bioveil.datamodules.dataloaders import batch_share
from bioveil.errors import BioveilError
from bioveil.results.environment import output_of
from bioveil.runs.identity import short_hash
from bioveil.runs.jobs import BIOVEIL, Cluster, Job, stages

# Where a job finds its data and caches, and logs to. Keys and tokens are never written down.
_VARIABLES = (
    "BIOVEIL_DATA HF_HOME HF_HUB_CACHE XDG_CACHE_HOME WANDB_MODE WANDB_PROJECT WANDB_ENTITY"
)
_LEAST_SHARE = 32  # images on a GPU, below which it mostly waits for BatchNorm's exchanges
_NOTE = ".slurm-job"  # in a run's folder: the number of its latest job
_AFTER_FAILURE = """\
# SLURM does not requeue a pre-empted job that saves and ends within its grace time.
scontrol show job "{job}" | grep -q 'PreemptTime=[0-9]' && scontrol requeue "{job}"
exit 1
"""


class Batch(NamedTuple):
    """One submission. `tasks` above 1 make it an array.

    Attributes:
        after: The places, in the list of batches, of those that must end first.
        after_success: Those that must succeed first, each with the suffix of an array's task.
    """

    name: str
    script: str
    tasks: int = 1
    jobs: Sequence[Job] = ()
    after: Sequence[int] = ()
    after_success: Sequence[tuple[int, str]] = ()


def batches(
    name: str, jobs: Sequence[Job], cluster: Cluster, collect: Sequence[str] = ()
) -> list[Batch]:
    """An array for the jobs that ask for the same resources and wait for the same jobs.

    `collect` are the arguments of a last `bioveil` command, which gathers the results.
    """
    name = re.sub(r"[^\w.-]", "-", f"bioveil-{name}", flags=re.ASCII)
    planned: list[Batch] = []
    places: dict[Job, tuple[int, str]] = {}
    for stage in stages(jobs):
        groups: dict[tuple[str, str, tuple[tuple[int, str], ...]], list[Job]] = {}
        for job in stage:
            needs = tuple(sorted({places[needed] for needed in job.needs if needed in places}))
            groups.setdefault((job.command, repr(cluster.fitted_to(job)), needs), []).append(job)
        first = len(planned)
        for (command, _, needs), alike in groups.items():
            title = name if command == "fit" else f"{name}-{command}"
            if any(batch.name == title for batch in planned):
                title += f"-{len(planned) + 1}"
            asked = cluster.fitted_to(alike[0])
            for message in {note for job in alike for note in _waste(job, cluster, asked)}:
                warnings.warn(message, stacklevel=2)
            script = _script(title, asked, [_on_ranks(job, asked) for job in alike])
            # Each audit waits for its own training, and so is no array's task. The limit holds too.
            turn = len(planned) - (cluster.array_limit or len(planned) + 1)
            for task, job in enumerate(alike):
                places[job] = len(planned), f"_{task}" if len(alike) > 1 else ""
            planned.append(
                Batch(title, script, len(alike), alike, [turn] if turn >= first else [], needs)
            )
    if planned and collect:
        title = f"{name}-collect"
        script = _script(title, cluster.for_collecting("30"), [collect], resumes=False)
        planned.append(Batch(title, script, after=range(len(planned))))
    return planned


def shared_out(
    name: str, parts: Sequence[Sequence[str]], last: Sequence[str], cluster: Cluster
) -> list[Batch]:
    """An array of `bioveil` commands of one process each, and then one that needs no GPU."""
    if cluster.ranks > 1:
        raise BioveilError("Each part is one process: give --gpus 1, no --nodes, and more --parts.")
    cluster, then = replace(cluster, cpus=cluster.cpus or 1 + cluster.gpus), f"{name}-collect"
    array = Batch(name, _script(name, cluster, parts, resumes=False), len(parts))
    script = _script(then, cluster.for_collecting("120"), [last], resumes=False)
    return [array, Batch(then, script, after_success=[(0, "")])]


def _on_ranks(job: Job, cluster: Cluster) -> list[str]:
    if job.command != "fit":
        return list(job.arguments)
    ranks = f"--trainer.num_nodes={cluster.nodes}", f"--trainer.devices={cluster.ranks_per_node}"
    return [*job.arguments, *ranks, *(["--trainer.accelerator=cuda"] if cluster.gpus else [])]


def _waste(job: Job, given: Cluster, asked: Cluster) -> Iterator[str]:
    """Refuses a batch that the ranks cannot share now, and not after a day in the queue."""
    if asked.ranks < given.ranks and job.command == "fit":
        yield (
            f"Some runs ask for {asked.ranks} of the {given.ranks} ranks, since more would be "
            "idle. A federation uses a rank for each client, and HED uses one."
        )
    share = job.resources.batch_size and batch_share(job.resources.batch_size, asked.ranks)
    if share and share < _LEAST_SHARE and asked.gpus and asked.ranks > 1:
        yield (
            f"Each of {asked.ranks} GPUs gets {share} images of the batch, and will mostly wait "
            f"for the others. Ask for {max(1, share * asked.ranks // _LEAST_SHARE)} or fewer in "
            "all: the runs of an array work side by side anyway."
        )


def _script(
    name: str, cluster: Cluster, commands: Sequence[Sequence[str]], resumes: bool = True
) -> str:
    array = len(commands) > 1
    limit = f"%{cluster.array_limit}" if cluster.array_limit else ""
    options = {
        "job-name": name,
        "nodes": cluster.nodes,
        "ntasks-per-node": cluster.ranks_per_node,
        "gres": cluster.gpus and f"gpu:{cluster.gpus}",
        "cpus-per-task": cluster.cpus,
        "mem": cluster.memory,
        "partition": cluster.partition,
        "account": cluster.account,
        "time": cluster.time,
        "array": array and f"0-{len(commands) - 1}{limit}",
        "signal": resumes and f"USR1@{cluster.notice}",
        "output": _log_name(len(commands)),
        "open-mode": "append",
        "requeue": True,
    } | cluster.extras
    lines = ["#!/bin/bash"]
    for key, value in options.items():
        text = f'"{value}"' if " " in str(value) else value
        if value:
            lines.append(f"#SBATCH --{key}" if value is True else f"#SBATCH --{key}={text}")
    lines += _setting_up(cluster)
    # Without --export, a job that was submitted with none would not pass those variables on.
    srun = ["srun", "--kill-on-bad-exit=1", "--export=ALL"]
    if cluster.cpus:
        srun.append(f"--cpus-per-task={cluster.cpus}")  # some versions' srun does not inherit it
    starts = [f"{shlex.join([*srun, *BIOVEIL, *command])} && exit" for command in commands]
    if array:
        cases = [f"{index}) {start} ;;" for index, start in enumerate(starts)]
        starts = ['case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac"]
    job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if array else "$SLURM_JOB_ID"
    return "\n".join([*lines, *starts, _AFTER_FAILURE.format(job=job)])


def _setting_up(cluster: Cluster) -> list[str]:
    """The lines that give a job what this process has, whatever environment it starts from."""
    lines = [f"cd {shlex.quote(str(Path.cwd()))} || exit"]
    # The submitter's own W&B process: out of a node's reach, or still holding a requeued run.
    lines.append("unset WANDB_SERVICE")
    variables = {name: os.environ.get(name) for name in _VARIABLES.split()}
    variables["OMP_NUM_THREADS"] = str(cluster.cpus or "")
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items() if value]
    if cluster.prologue:
        lines += ["set -e", *cluster.prologue, "set +e"]
    builtin = [*site.getsitepackages(), sysconfig.get_path("stdlib")]
    folders = (Path(entry).absolute() for entry in sys.path if Path(entry).exists())
    added = [path for path in folders if not any(map(path.is_relative_to, builtin))]
    if added:
        search = shlex.quote(os.pathsep.join(map(str, dict.fromkeys(added))))
        lines.append(f'export PYTHONPATH={search}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    return lines


def _log_name(commands: int) -> str:
    return "%x-%A_%a.log" if commands > 1 else "%x-%j.log"


def _sbatch(batch: Batch, folder: Path) -> list[str]:
    logs = str(folder.absolute()).replace("%", "%%")
    if "\\" in logs:
        raise BioveilError(f"SLURM cannot log to {folder}, because of its backslash.")
    return ["sbatch", "--parsable", f"--output={logs}/{_log_name(batch.tasks)}"]


def _waiting(batch: Batch, numbers: Sequence[str], queued: Sequence[str] = ()) -> list[str]:
    """sbatch's options for the order. `numbers` are those of the batches before this one."""
    ended = [*(numbers[place] for place in batch.after), *queued]
    succeeded = [numbers[place] + task for place, task in batch.after_success]
    kinds = {"afterok": succeeded, "afterany": ended}
    conditions = [":".join([kind, *earlier]) for kind, earlier in kinds.items() if earlier]
    # A job whose need has failed would stay in the queue, and keep the last one waiting.
    options = [f"--dependency={','.join(conditions)}", "--kill-on-invalid-dep=yes"]
    return options if conditions else []


def listing(batches: Sequence[Batch], folder: Path) -> str:
    """One job's script, for `sbatch`. For several, a shell script that submits them in order."""
    if len(batches) == 1:
        return batches[0].script
    lines = ["#!/bin/sh", "set -e", "umask 077", f"mkdir -p {shlex.quote(str(folder.absolute()))}"]
    numbers = [f"${{job{place}%%;*}}" for place in range(len(batches))]
    for place, batch in enumerate(batches):
        end = f"END_{short_hash(batch.script)}"  # which no text in the script can be
        waiting = (f'"{option}"' for option in _waiting(batch, numbers))
        command = " ".join([shlex.join(_sbatch(batch, folder)), *waiting])
        lines += f"\njob{place}=$({command} <<'{end}'", f"{batch.script}{end}", ")"
        lines.append(f'echo "Submitted {batch.name} as job {numbers[place]}."')
    return "\n".join(lines)


def submit(batches: Sequence[Batch], folder: Path) -> str:
    """Scripts and logs go to `folder`. Returns what to tell the user."""
    if not shutil.which("sbatch"):
        raise BioveilError("--slurm needs sbatch, which is not on the PATH. Try --dry-run.")
    lines: list[str] = []
    numbers: list[str] = []
    for batch in batches:
        file, waiting = f"{batch.name}.sbatch", _waiting(batch, numbers, _still_queued(batch.jobs))
        command = [*_sbatch(batch, folder), *waiting, file]
        files.write_text(folder / file, batch.script)
        with files.private(folder):  # a job inherits the umask, for its log too
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            refusal = f"SLURM refused {batch.name}: {done.stderr.strip()}"
            if batch.jobs or not numbers:
                raise BioveilError(" ".join([refusal, *lines]))
            lines += refusal, f"Run the command in {file} later, or give --cpu-partition."
            break
        numbers.append(done.stdout.strip().partition(";")[0])
        for job in batch.jobs:
            files.write_text(job.run.path / _NOTE, numbers[-1])
        earlier = re.findall(r"\d[\d_]*", " ".join(waiting))
        order = f", after {', '.join(earlier)}" if earlier else ""
        lines.append(f"Submitted {batch.name} as job {numbers[-1]}{order}.")
    return "\n".join([*lines, f"Scripts and logs are in {folder}."])


def _still_queued(jobs: Sequence[Job]) -> list[str]:
    """Earlier submissions of these runs, as Table 1's are of Table 2's."""
    notes = (job.run.path / _NOTE for job in jobs)
    earlier = {note.read_text(encoding="utf-8") for note in notes if note.exists()}
    listed = output_of("squeue", "--noheader", "--all", "--format=%F") if earlier else ""
    return sorted(earlier.intersection((listed or "").split()))
