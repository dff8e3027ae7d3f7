"""The columns of leakage and cost: each row's audit, and the timing of its client."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
import torch.nn.functional as F

from bioveil import files, rates
from bioveil._progress import progress
from bioveil.audit.options import AuditOptions
from bioveil.datamodules.formats.image_set import square_pixels
from bioveil.drawing import draw_face
from bioveil.errors import BioveilError
from bioveil.recognizers.base import load_recognizer, source_of
from bioveil.results import environment
from bioveil.runs.jobs import Job, Resources
from bioveil.runs.spec import RunSpec
from bioveil.tables.definition import LEAKS, SEALED, TEACHER, Definition
from bioveil.tables.table import Source, Table

COST_FORMAT = 1
BYTES, MILLISECONDS = "upload bytes", "client ms"
# What a table calls the rates of the attack on the server's transcript.
_OF_SEALED = {"sealed/linked": "linked", "sealed/other photo": "reconstructed"}
_SEND_NO_MODEL = "local", "centralised", "fedml"
_WARM_UP, _TIMED = 2, 21  # calls
_GALLERY = 1000  # where the table's set names no people


@dataclass(frozen=True)
class Audits:
    """How a table audits its rows. `models` has the judge's and the attacker's fingerprints."""

    set_name: str
    options: AuditOptions
    models: dict[str, str]
    data: Path | None

    @classmethod
    def of(
        cls,
        table: Definition,
        sets: Sequence[str],
        given: dict[str, Any],
        first: RunSpec,
        data: str | None,
    ) -> Self:
        """Checked now, and not once the rows have trained. `first` is the first row's."""
        faces = table.kind == "face"
        if not faces and len(sets) > 1:
            raise BioveilError("A table of palms audits its rows on one set. Name it with --sets.")
        if faces and not first.inputs.protocols.get(sets[0]):
            raise BioveilError(
                f"The victims come from {sets[0]}. --data must hold it as a .bin, or as a folder "
                "of that name that names its people, as lfw does."
            )
        for option in "only", "set":
            if option in given:
                raise BioveilError(
                    f"A table audits the uploads of its first set, so drop {option}."
                )
        named = {role: source_of(given[role]) for role in ("judge", "attacker") if given.get(role)}
        # A palm run has a model for each client, and the audit chooses among them.
        models = {
            role: load_recognizer(named[role], kind="face").fingerprint for role in named if faces
        }
        others = {
            "attacker": models.get("attacker"),
            TEACHER: first.model_options.get("fingerprint"),
        }
        for role, fingerprint in others.items():
            if fingerprint and fingerprint == models.get("judge"):
                raise BioveilError(f"--judge must be another model than the {role}.")
        try:
            options = AuditOptions.of(**given | named, set=sets[0] if faces else None)
            options.own_attacks()
        except BioveilError as error:
            raise BioveilError(f"{table.file or table.name}: {error}") from error
        return cls(sets[0], options, models, Path(data).expanduser().absolute() if data else None)

    def source(self, fit: Source, judge: Job | None) -> Source | None:
        """The audit of a row's run. The teacher has no upload, and a judge cannot judge itself."""
        if fit.row == SEALED:
            return self._of_transcripts(fit)
        spec, is_judge = fit.job.spec, judge and judge.run == fit.job.run
        if is_judge or not spec or not spec.trains or spec.method in _SEND_NO_MODEL:
            return None
        faces = bool(self.options.set)
        options = replace(self.options, only="upload" if faces else None)
        if judge:
            options = replace(options, judge=str(judge.training.run.path))
        models = {role: {"fingerprint": value} for role, value in self.models.items()}
        job = self._job(fit.job, options, LEAKS if faces else ["reconstructed"], models, judge)
        return Source(fit.row, fit.seed, job)

    def _of_transcripts(self, fit: Source) -> Source:
        from bioveil.audit.sealed import MOST_VICTIMS  # CrypTen is slow to import

        victims, fmr = self.options.victims, self.options.fmr
        if victims > MOST_VICTIMS:
            raise BioveilError(f"With the row {SEALED}, --victims is at most {MOST_VICTIMS}.")
        options = AuditOptions(set=self.set_name, only="templates", victims=victims, fmr=fmr)
        job = self._job(fit.job, options, list(_OF_SEALED), {}, None)
        return Source(fit.row, fit.seed, replace(job, name=f"{job.name}, {SEALED}"), _OF_SEALED)

    def _job(
        self,
        fit: Job,
        options: AuditOptions,
        needed: Sequence[str],
        models: dict[str, Any],
        judge: Job | None,
    ) -> Job:
        """An audit that lacks a `needed` rate is from an earlier release, and is repeated."""
        run = fit.training.run
        flags = options.arguments() | ({"data": self.data} if self.data else {})
        size = fit.spec.config["data"]["init_args"].get("image_size", 112) if fit.spec else 112
        entry = {"settings": options.settings(), **models}
        entry["rates"] = {f"{self.set_name}/{rate}": {} for rate in needed}
        return Job(
            f"the audit of {fit.name}",
            ("audit", str(run.path), *flags.arguments()),
            options.folder(run),
            expects={options.only or "updates": entry},
            needs=tuple(dict.fromkeys(job for job in (fit.training, fit, judge) if job)),
            resources=Resources(memory_gb=options.memory_gb(size)),
        )


def costs(table: Table) -> tuple[list[pd.DataFrame], list[str]]:
    """The clients' rates and their notes, from cost.json. All are timed anew if it lacks one."""
    sources = table.sources if table.definition.needs("cost") else []
    fits = {fit.row: fit for fit in sources if fit.job.spec and fit.seed == 0 and fit.is_finished()}
    chosen = {row: fit.job.run.source.checkpoint() for row, fit in fits.items()}
    checkpoints = {row: path for row, path in chosen.items() if path}
    if not checkpoints:
        return [], []
    entry = fits[next(iter(checkpoints))].entries().get(table.sets[0], {})
    people = entry.get("identities") or _GALLERY
    stamps = {row: [str(path), path.stat().st_mtime_ns] for row, path in checkpoints.items()}
    subject, path = {"gallery": people, "checkpoints": stamps}, table.folder / "cost.json"
    record = files.read_json(path, COST_FORMAT) if path.exists() else {}
    if record.get("of") != subject:
        record = {"format": COST_FORMAT, "of": subject} | _on_one_thread(checkpoints, people)
        files.write_json(path, record)
    frames = []
    for row, measured in record["rows"].items():
        numbers = {f"{table.sets[0]}/{name}": rates.plain(measured[name]) for name in measured}
        frames += [rates.tidy(row, numbers, seed=seed) for seed in range(table.seeds)]
    notes = [
        "Bytes are those of one face's upload as the client makes it, uncompressed. The rates also "
        f"use the upload of its mirror image. Milliseconds are the median of {_TIMED} calls, on "
        f"one thread of {record['hardware']['cpu']}."
    ]
    sealed = record["rows"].get(SEALED)
    if sealed:
        notes.append(
            f"The {SEALED} client embeds the face and its mirror image, and searches {people:,} "
            f"people. It also receives {sealed['received']:,} bytes for each face, and exchanges "
            f"{sealed['setup']:,} once a session. Its time leaves out the waits for the server."
        )
    return frames, notes


def _on_one_thread(checkpoints: dict[str, Path], people: int) -> dict[str, Any]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):  # noise draws from the caller's
            listed = progress(list(checkpoints), "timing the clients", unit="row")
            rows = {row: _timed(checkpoints[row], people if row == SEALED else 0) for row in listed}
        return {"hardware": environment.hardware(), "rows": rows}
    finally:
        torch.set_num_threads(threads)


def _timed(checkpoint: Path, people: int) -> dict[str, float]:
    """With `people` in a gallery, the client embeds the face and searches that in secret."""
    model: Any = load_recognizer(checkpoint, kind="face")
    face = torch.from_numpy(square_pixels(draw_face(0, 0), model.size))[None]
    if not people:
        protection = model.network.client_side()

        def upload() -> Any:
            # Not its `upload`, which repeats a random protection in order to seed it.
            return protection.send(protection.encode(face), None)

        return {BYTES: upload().nbytes, MILLISECONDS: _median(upload)}
    from bioveil.audit.sealed import session  # CrypTen is slow to import

    query = model.embed(face)
    with session(F.normalize(torch.randn(people, query.shape[1])), 0.5) as (client, link):
        setup, before = link.bytes, link.sent
        client.decisions(query)
        sent = link.sent - before
        traffic = {BYTES: sent, "received": link.bytes - setup - sent, "setup": setup}
        # The other parties are threads of this process, so the clock is this thread's alone.
        searching = _median(partial(client.decisions, query), time.thread_time)
    return traffic | {MILLISECONDS: searching + _median(partial(model.embed, face))}


def _median(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    milliseconds = []
    for _ in range(_WARM_UP + _TIMED):
        start = clock()
        work()
        milliseconds.append(1000 * (clock() - start))
    return statistics.median(milliseconds[_WARM_UP:])
