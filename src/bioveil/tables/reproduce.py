"""`reproduce`: from a table's name to its jobs, and from those to its files."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from bioveil import benchmarks
from bioveil.datamodules.roots import data_root
from bioveil.errors import BioveilError, require_at_least
from bioveil.recognizers import Untrained
from bioveil.runs.jobs import Job, require_finished
from bioveil.runs.options import SCALES, Options
from bioveil.runs.planner import Launch, Planner
from bioveil.runs.spec import RunSpec
from bioveil.runs.tasks import KINDS
from bioveil.tables import ALL, FRONTIER, PAPERS, coverage, frontier, leaderboard
from bioveil.tables.definition import SEALED, TEACHER, Definition, packaged_row, row_options
from bioveil.tables.table import Source, Table

_JUDGE, _JUDGES_SEED = "the judge", 1000  # no row's seed, whatever --seeds is
_OF_THE_FRONTIER = "vary", "values", "budgets"
_PALMS_OF_THE_SCALE = {"desk": "tongji", "paper": "xjtu-up"}  # whose clients its config names


@dataclass(frozen=True)
class Request:
    """`rows`, `sets` and `baseline` replace the table's own. `overrides` go to every `fit`.

    `effort` has the options of each row's audit, and those of the frontier.
    """

    table: str
    scale: str
    out: Path
    data: str | None = None
    rows: Sequence[str] = ()
    sets: Sequence[str] = ()
    baseline: str | None = None
    seeds: int = 1
    overrides: Options = field(default_factory=Options)
    teacher: Any = None
    effort: dict[str, Any] = field(default_factory=dict)


def run(request: Request, launch: Launch, show: Callable[[str], object]) -> pd.DataFrame:
    """Run or submit what the tables lack, and return the lines of their table.csv."""
    command = (
        shlex.join(["bioveil", *launch.command]) if launch.command else "bioveil.api.reproduce"
    )
    tables = plan(request, command)
    jobs = [job for table in tables for job in table.jobs]
    name = f"{Path(request.table).stem}-{request.scale}".lower()
    message = launch.hand_over(name, jobs, request.out / "slurm")
    if message:
        show(message)
        return _stacked([table.lines(table.columns()) for table in tables])
    launch.run(jobs, lambda: [table.write() for table in tables])
    texts, lines, empty = [], [], []
    for table in tables:
        costs = leaderboard.costs(table)
        texts.append(f"{table.write(costs).text()}\nThe files are in {table.folder}.")
        columns = table.columns(costs)
        lines.append(table.lines(columns))
        # Only the runs can show what a user's own scorer calls its rates.
        empty += [name for name in columns if table.definition.file and not columns[name]]
    show("\n\n".join(texts))
    require_finished(jobs)
    if empty:
        raise BioveilError(
            f"Every run has finished, but none gave {', '.join(empty)}. A run's report.html shows "
            "what it has."
        )
    return _stacked(lines)


def _stacked(lines: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(lines).drop_duplicates(ignore_index=True)


def plan(request: Request, command: str = "") -> list[Table]:
    """Every option and data set is checked here, before anything trains."""
    request, varied = _checked(request)
    definitions = [varied.definition()] if varied else _definitions(request)
    # Under `all`, both face tables name the benchmarks of both, so that they share their jobs.
    located = _benchmarks([table for table in definitions if table.kind == "face"], request)
    planner, tables, faults = Planner(request.out), [], []
    for definition in definitions:
        try:
            tables.append(_Planning(definition, request, planner, located, varied).table(command))
        except BioveilError as error:
            faults.append(str(error))
    if faults:
        raise BioveilError("\n".join(dict.fromkeys(faults)))
    return tables


def _checked(request: Request) -> tuple[Request, frontier.Frontier | None]:
    """The request with the audit's options alone in `effort`, and what the frontier varies."""
    require_at_least("--", 1, seeds=request.seeds)
    name, scale = request.table.lower(), request.scale.lower()
    if scale not in SCALES:
        raise BioveilError(f"Unknown scale {scale}. Choose from {', '.join(SCALES)}.")
    if (scale == "adapted") != bool(request.teacher):
        raise BioveilError(
            "--scale adapted needs --teacher, a pretrained model, and no other does."
        )
    effort = {option: value for option, value in request.effort.items() if value is not None}
    given = {option: effort.pop(option) for option in _OF_THE_FRONTIER if option in effort}
    request = replace(request, scale=scale, effort=effort)
    if name != FRONTIER:
        if given:
            raise BioveilError(f"--{next(iter(given))} is an option of {FRONTIER}.")
        return replace(request, table=ALL) if name == ALL else request, None
    varied, rows = frontier.Frontier.of(scale, **given), [row.lower() for row in request.rows]
    if len(request.sets) > 1 or request.baseline or frontier.JUDGE in rows:
        raise BioveilError(f"{name} takes one set, and {frontier.JUDGE} is its baseline and judge.")
    if SEALED in rows:
        raise BioveilError(f"The row {SEALED} has no option to vary.")
    if request.overrides.get(varied.option):
        flag = "--budgets" if varied.option == frontier.NOISE else "--values"
        raise BioveilError(f"{flag} sets --{varied.option} here.")
    baseline = TEACHER if request.teacher else frontier.JUDGE
    return replace(request, rows=[baseline, *(request.rows or frontier.ROWS)]), varied


def _definitions(request: Request) -> list[Definition]:
    names = PAPERS if request.table == ALL else [request.table]
    named = [Definition.named(name, request.scale) for name in names]
    tables = [table for table in named if request.scale in table.sets]
    if not tables:
        hint = " The scale adapted is for faces." if request.scale == "adapted" else ""
        raise BioveilError(
            f"{request.table} has no sets at the scale {request.scale}. Choose from "
            f"{', '.join(named[0].sets)}.{hint}"
        )
    if request.table != ALL:
        return tables
    if request.sets or request.baseline:
        raise BioveilError("--sets and --baseline are for one table, and not for `all`.")
    for row in request.rows:
        is_known = any(packaged_row(row, table.kind) in table.rows for table in tables)
        if not is_known and row.lower() != TEACHER:
            raise BioveilError(f"No table has the row {row}. Add your own to one table.")
    return [table for table in tables if _rows(table, request)]


def _rows(table: Definition, request: Request) -> dict[str, Options]:
    """Each row's options, by its name."""
    rows = {TEACHER: Options.of("face/pretrained")} if request.teacher else {}
    for row in request.rows or table.rows:
        built_in = packaged_row(row, table.kind)
        if row.lower() == TEACHER and request.teacher:
            continue
        if request.table == ALL and built_in not in table.rows:
            continue
        if row in table.own_rows:
            rows[row] = table.own_rows[row]
            continue
        name, options = row_options(row, table.kind)
        # A file under a built-in name would pass for that row, beside its published values.
        passes_for_another = not built_in and packaged_row(name, table.kind)
        taken = name in (*table.own_rows, _JUDGE) or passes_for_another
        if rows.setdefault(name, options) != options or taken:
            raise BioveilError(f"Another row is named {name}. Rename the file {row}.")
    return rows


def _sets(table: Definition, request: Request) -> dict[str, str]:
    """Each set as it was typed, by its name."""
    if request.sets and request.scale == "demo":
        raise BioveilError("The demo has synthetic data only, so it takes no --sets.")
    sets = {}
    for typed in request.sets or table.sets[request.scale]:
        if not re.fullmatch(r"\w[\w.-]*", typed):
            raise BioveilError(f"A set is a folder's name in --data, such as lfw, not {typed!r}.")
        name = typed.lower().removesuffix(".bin")
        sets[benchmarks.protocol_of(name) if table.needs("pairs") else name] = typed
    return sets


def _must_fill(table: Definition, request: Request) -> bool:
    """Whether the sets are the user's choice, and not a paper's list."""
    return bool(request.sets or table.file or table.name == FRONTIER)


def _benchmarks(tables: list[Definition], request: Request) -> dict[str, str]:
    """The value of --data.benchmarks."""
    located: dict[str, str] = {}
    for table in tables if request.scale != "demo" else []:
        strict = _must_fill(table, request) or table.needs("audit")
        for name, typed in _sets(table, request).items():
            options = (f"data.benchmarks.{key}" for key in (name, table.folder_of(name)))
            if not request.overrides.get(*options):
                located |= coverage.locate(table, data_root(request.data), typed, name, strict)
    return located


class _Planning:
    """The jobs of one table."""

    def __init__(
        self,
        definition: Definition,
        request: Request,
        planner: Planner,
        located: dict[str, str],
        varied: frontier.Frontier | None,
    ) -> None:
        self.definition, self.request, self.planner = definition, request, planner
        self.located, self.varied = located, varied
        self.rows, self.sets = _rows(definition, request), list(_sets(definition, request))
        self.taken: dict[Path, str] = {}

    def table(self, command: str) -> Table:
        definition, request, baseline = self.definition, self.request, self._baseline()
        fits, curves = [], {}
        for row in self.rows:
            if self.varied and row != baseline:
                curves[row] = self.varied.names(row)
                fits += self._points(self.varied, row)
            else:
                fits += self._fits(row)
        first = [fit.job for fit in fits if (fit.row, fit.seed) == (fits[0].row, 0)]
        specs = [job.spec for job in first if job.spec]
        covered = coverage.check(definition, self.sets, specs, _must_fill(definition, request))
        sources = [*fits, *self._audits(fits, specs[0], baseline)]
        folder = request.out / f"{definition.name}-{request.scale}"
        changes = request.overrides.arguments()
        return Table(
            definition,
            request.scale,
            self.sets,
            baseline,
            sources,
            folder,
            command,
            changes,
            covered,
            curves,
        )

    def _baseline(self) -> str:
        table, asked = self.definition, self.request.baseline
        if asked is None:
            # The teacher is not attacked, so no row's leakage could be tested against it.
            keeps_own = table.needs("audit") and table.baseline in self.rows
            return TEACHER if self.request.teacher and not keeps_own else table.baseline
        for name in asked, packaged_row(asked, table.kind), Path(asked).stem, asked.split(".")[-1]:
            if name in self.rows:
                return name
        raise BioveilError(f"--baseline {asked} is none of the rows: {', '.join(self.rows)}.")

    def _options(self, row: str, seed: int) -> dict[str, Options]:
        """Of the row's runs, by what their names end in. A palm set trains as well as tests."""
        request, kind = self.request, self.definition.kind
        data: dict[str, dict[str, Any]] = {"": {}}
        start = self.definition.start(request.scale)
        start |= Options.of(KINDS[kind].unprotected) if row == _JUDGE else self.rows[row]
        if request.scale != "demo":
            start |= {"data.root": data_root(request.data).absolute()}
            data = {"": {"data.benchmarks": self.located}} if kind == "face" else self._palm_sets()
        runs = {}
        for ending, values in data.items():
            options = start | values | request.overrides | {"seed_everything": seed}
            if request.teacher and row == TEACHER:
                options = options.without("model") | {"model.source": request.teacher}
            elif request.teacher:
                options |= {"model.teacher": request.teacher}
            runs[ending + (f", seed {seed}" if request.seeds > 1 else "")] = options
        return runs

    def _palm_sets(self) -> dict[str, dict[str, Any]]:
        usual = _PALMS_OF_THE_SCALE.get(self.request.scale)
        if self.sets == [usual]:
            return {"": {}}
        clients = {name: {} if name == usual else {"data.clients": None} for name in self.sets}
        return {f" on {name}": {"data.layout": name} | clients[name] for name in self.sets}

    def _jobs(self, row: str, seed: int) -> list[Job]:
        jobs = []
        for ending, options in self._options(row, seed).items():
            name = row + ending
            try:
                job = self.planner.training(name, options)
            except BioveilError as error:
                hint = " --sets chooses the data sets." if len(self.sets) > 1 else ""
                raise BioveilError(f"For {name}: {error}{hint}") from error
            jobs.append(job)
            if row == SEALED:
                continue
            if packaged_row(row, self.definition.kind) and job.spec and job.spec.method != row:
                raise BioveilError(
                    f"The options turn the row {row} into {job.spec.method}. Give that a "
                    "config file."
                )
            other = self.taken.setdefault(job.run.path, name)
            if other != name:
                raise BioveilError(f"With these options, {name} is the same run as {other}.")
        return jobs

    def _fits(self, row: str) -> list[Source]:
        first = self._jobs(row, 0)
        # No seed changes a hand-crafted code, so one run stands for all.
        is_fixed = first[0].spec and first[0].spec.model_class is Untrained
        sources = []
        for seed in range(self.request.seeds):
            jobs = first if is_fixed or seed == 0 else self._jobs(row, seed)
            sources += [Source(row, seed, job) for job in jobs]
        return sources

    def _points(self, varied: frontier.Frontier, row: str) -> list[Source]:
        sources = []
        for seed in range(self.request.seeds):
            ((ending, options),) = self._options(row, seed).items()
            jobs = varied.points(self.planner, row, options, ending)
            sources += [
                Source(name, seed, job) for name, job in zip(varied.names(row), jobs, strict=True)
            ]
        return sources

    def _audits(self, fits: list[Source], first: RunSpec, baseline: str) -> list[Source]:
        table, request = self.definition, self.request
        if not table.needs("audit"):
            if request.effort:
                raise BioveilError(
                    f"--{next(iter(request.effort))} is for a table that audits its rows, such as "
                    f"leaderboard or {FRONTIER}."
                )
            return []
        given, judges = table.audit | request.effort, {}
        if request.teacher and not given.get("judge"):
            raise BioveilError("At the adapted scale, name a second pretrained model with --judge.")
        audits = leaderboard.Audits.of(table, self.sets, given, first, request.data)
        if self.varied and not given.get("judge"):
            judges = {fit.seed: fit.job for fit in fits if fit.row == baseline}
        elif not given.get("judge"):
            # One judge for all, which the unprotected row cannot be if it is attacked itself.
            judges = dict.fromkeys(range(request.seeds), self._jobs(_JUDGE, _JUDGES_SEED)[0])
        sources = [audits.source(fit, judges.get(fit.seed)) for fit in fits]
        return [source for source in sources if source]
