"""A planned table: where its rates come from, and the files that it leaves."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import pandas as pd

from bioveil import benchmarks, files, rates
from bioveil.callbacks.scoring import figures
from bioveil.metrics.protocols import flagged
from bioveil.rates import Columns
from bioveil.reports import documents, plots
from bioveil.reports.documents import Entry, Shown
from bioveil.results.records import read_metrics
from bioveil.runs.jobs import Job
from bioveil.tables import layout
from bioveil.tables.definition import TEACHER, Column, Definition

TABLE_FORMAT = 1
Block = dict[str, tuple[str, Column]]  # columns with their sets, by their names in table.csv


@dataclass(eq=False)
class Source:
    """A job that gives a row its rates under one seed.

    Attributes:
        aliases: Rates that the table also knows by another name.
        trials: What else must be equal for a paired test, beyond the data.
    """

    row: str
    seed: int
    job: Job
    aliases: Mapping[str, str] = field(default_factory=dict)
    trials: str = ""
    _finished: bool = field(default=False, init=False)

    def is_finished(self) -> bool:
        """It stays so. A sweep asks about every trial after each one."""
        self._finished = self._finished or self.job.is_finished()
        return self._finished

    def frame(self) -> pd.DataFrame:
        """Its rates. There are none until the job has finished."""
        return self._rates if self.is_finished() else rates.joined([])

    @cached_property
    def _rates(self) -> pd.DataFrame:
        frame = rates.read(self.job.run.path, self.row, self.seed, self.job.sets)
        frame["trials"] += self.trials
        # Drawn pairs take their set's name, unless that would pass for a published list.
        for name in self.job.sets:
            drawn = (frame["set"] == f"{name}-drawn") & (not benchmarks.known(name).has_pairs)
            flags = frame["flags"].map(lambda flags: (*flags, "drawn pairs"))
            frame.loc[drawn, "set"], frame.loc[drawn, "flags"] = name, flags[drawn]
        renamed = frame.assign(rate=frame["rate"].map(self.aliases)).dropna(subset="rate")
        return rates.joined([frame, renamed])

    def entries(self) -> dict[str, dict[str, Any]]:
        """What metrics.json has of the job's sets, once it has finished."""
        scored = self.job.run.sets() if self.is_finished() else {}
        return {name: scored[name] for name in self.job.sets if name in scored}


@dataclass(frozen=True)
class Table:
    """A definition with its jobs. `sources` has those that train or score, and then the audits.

    `lacking` names the columns that their set cannot have.
    """

    definition: Definition
    scale: str | None
    sets: Sequence[str]
    baseline: str
    sources: Sequence[Source]
    folder: Path
    command: str
    lacking: Sequence[str] = ()

    @property
    def jobs(self) -> list[Job]:
        return [source.job for source in self.sources]

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(source.row for source in self.sources))

    @property
    def seeds(self) -> int:
        return len({source.seed for source in self.sources})

    @cached_property
    def blocks(self) -> list[Block]:
        """A group of several columns has a block for each set, unless some column has no set."""
        table, blocks = self.definition, []
        published = dict.fromkeys(name.partition("/")[0] for name in table.published)
        for group in table.columns:
            whole = len(group) == 1 or not all(column.has_set for column in group)
            parts = [list(self.sets)] if whole else [[name] for name in self.sets]
            parts[-1] += [name for name in published if name not in self.sets]
            for names in parts:
                pairs = sorted(product(names, group), key=lambda pair: not pair[1].has_set)
                blocks.append({table.column(*pair): pair for pair in pairs if self._has(*pair)})
        return blocks

    def _has(self, set_name: str, column: Column) -> bool:
        """A column without a set, and any of the audit, belongs to the first set."""
        suits = set_name == self.sets[0] or (column.has_set and column.source != "audit")
        return suits and self.definition.column(set_name, column) not in self.lacking

    def columns(self, costs: Sequence[pd.DataFrame] = ()) -> Columns:
        """From the runs that have finished so far."""
        frame = rates.joined([*(source.frame() for source in self.sources), *costs])
        wanted = {
            name: (set_name, column.name)
            for block in self.blocks
            for name, (set_name, column) in block.items()
            if set_name in self.sets and not column.texts
        }
        columns, sparse = rates.pivot(frame, wanted, self.baseline), self.definition.sparse
        return {name: cells for name, cells in columns.items() if cells or not sparse}

    def lines(self, columns: Columns) -> pd.DataFrame:
        return rates.table_lines(columns, self.rows, self.definition.published)

    def write(
        self, costs: Sequence[pd.DataFrame] = (), remarks: Sequence[str] = ()
    ) -> tuple[str, pd.DataFrame]:
        """Returns it as text, and as table.csv. `costs` are further rates, with their `remarks`."""
        columns, title = self.columns(costs), self._at_scale(self.definition.title)
        notes, lines = self._notes(columns, remarks), self.lines(columns)
        blocks = [self._shown(block, columns) for block in self.blocks]
        blocks = [block for block in blocks if len(block) > 1]
        shown = list(chain.from_iterable(blocks))
        differences, appendix = layout.differences(columns)
        subject = f"This table compares {', '.join(self.rows)}, on {', '.join(self.sets)}."
        document = documents.Document(
            title,
            notes,
            [documents.as_table(block) for block in blocks],
            {f"Differences from {self.baseline}": appendix} if differences else {},
            self._plots(columns),
            {"command": self.command} | listings(self.sources),
            [subject, *layout.findings(shown)],
            {column.header: flagged(column.title, column.flags) for column in shown},
        )
        files.write_frame(self.folder / "table.csv", lines)
        files.write_rows(self.folder / "differences.csv", layout.DIFFERENCE_COLUMNS, differences)
        record = {"format": TABLE_FORMAT, "command": self.command, "notes": notes}
        runs = {job.name: str(job.run.path) for job in self.jobs}
        files.write_json(self.folder / "table.json", record | {"runs": runs})
        files.write_text(self.folder / "table.md", document.markdown())
        latex = documents.latex(self.folder.name, title, notes, blocks)
        files.write_text(self.folder / "table.tex", latex)
        files.write_text(self.folder / "report.html", document.html())
        return f"{document.text()}\nThe files are in {self.folder}.", lines

    def _shown(self, block: Block, columns: Columns) -> list[Shown]:
        """The rows' names, and each measured column beside the paper's."""
        shown = [Shown("Row", "Method", {row: Entry(self._label(row)) for row in self.rows})]
        for name, (set_name, column) in block.items():
            if name in columns or column.texts:
                cells = columns.get(name, {})
                shown.append(layout.measured(name, column, set_name, cells, self.seeds))
            paper = self.definition.published.get(name, {})
            entries = {row: Entry(f"{paper[row]:.2f}") for row in self.rows if row in paper}
            if entries:
                shown.append(Shown(f"Paper: {name}", f"Paper: {column.title(set_name)}", entries))
        return shown

    def _at_scale(self, title: str) -> str:
        return f"{title}, at {self.scale} scale" if self.scale else title

    def _signs(self) -> dict[str, str]:
        """Each note on some rows, and its sign."""
        marks = self.definition.marks
        texts = dict.fromkeys(marks[row] for row in self.rows if row in marks)
        return {text: f"({letter})" for text, letter in zip(texts, ascii_lowercase, strict=False)}

    def _label(self, row: str) -> str:
        text = self.definition.marks.get(row)
        return f"{row} {self._signs()[text]}" if text else row

    def _notes(self, columns: Columns, remarks: Sequence[str]) -> list[str]:
        notes = [layout.SCALES[self.scale]] if self.scale else []
        notes += self.definition.notes + [f"{sign} {text}" for text, sign in self._signs().items()]
        specs = {source.row: source.job.spec for source in self.sources if source.job.spec}
        if self.scale == "adapted":
            notes.append(f"The teacher is {specs[TEACHER].method}.")
        for row, spec in specs.items():
            if spec.own_classes:
                notes.append(f"The row {row} uses {', '.join(spec.own_classes)}.")
        for name, entry in self.sources[0].entries().items():
            if name != "val" and entry.get("identities") and self.definition.kind == "face":
                images, people = entry["images"], entry["identities"]
                notes.append(f"{name} has {images:,} images of {people:,} people.")
        audits = [source.entries() for source in self.sources if not source.job.spec]
        notes += [*layout.notes_on_audits(self.sets[0], audits), *remarks]
        notes += layout.notes_on_tests(columns, self.seeds, self.baseline, self.rows)
        notes += layout.notes_on_flags(columns)
        if self.definition.published:
            notes.append("Paper columns are the authors' values.")
        return [*notes, "An empty cell was not measured."]

    def _plots(self, columns: Columns) -> list[Path]:
        table, paths = self.definition, []

        def titled(set_name: str, names: list[str]) -> Columns:
            chosen = [table.by_name[name] for name in names]
            cells = {c.title(set_name): columns.get(table.column(set_name, c)) for c in chosen}
            return {title: measured for title, measured in cells.items() if measured}

        for name in self.sets[:1] if table.against else self.sets:
            series, leaks = titled(name, table.plotted), titled(name, table.against)
            flags = layout.common_flags(c for cells in series.values() for c in cells.values())
            title = self._at_scale(flagged(name, flags))
            if series and leaks:
                kind = "frontier" if table.curves else "leakage"
                paths.append(self.folder / f"figures/{kind}.png")
                curves = table.curves or {self._label(row): [row] for row in self.rows}
                plots.trade_offs(paths[-1], title, series, leaks, curves)
            elif series:
                paths.append(self.folder / f"figures/{name}.png")
                plots.intervals(paths[-1], title, series)
                paths += self._plot_curves(name, title) if table.kind == "palm" else []
        return paths

    def _plot_curves(self, set_name: str, title: str) -> list[Path]:
        """Learning and ROC curves, each the mean over a row's finished seeds."""
        histories: dict[str, list[Any]] = {}
        rocs: dict[str, list[Any]] = {}
        label, file = "", f"scores/{set_name}.roc.csv"
        for source in self.sources:
            entry, run = source.entries().get(set_name), source.job.run
            if not entry:
                continue
            metrics = read_metrics(run.source.path)
            chosen = metrics["sets"].get("val", {}).get("rates", {})
            if chosen:
                rate, label = figures.validation_rate(chosen)
                # A row that does not train has a level curve.
                steps = metrics["history"] or [{"step": 0, rate: chosen[rate]["value"]}]
                points = [(step["step"], step[rate]) for step in steps if rate in step]
                histories.setdefault(source.row, []).extend(points)
            if file in entry["files"]:
                rocs.setdefault(source.row, []).extend(pd.read_csv(run.path / file).to_numpy())
        paths = []
        if any(histories.values()):
            paths.append(self.folder / f"figures/{set_name}.learning.png")
            figures.learning(paths[-1], title, label, _mean_curves(histories))
        if rocs:
            paths.append(self.folder / f"figures/{set_name}.roc.png")
            figures.roc(paths[-1], title, _mean_curves(rocs))
        return paths


def _mean_curves(points: dict[str, list[Any]]) -> dict[str, Any]:
    """Each row's points (x, y) as an array (2, N), with the mean y at each x."""
    means = {row: pd.DataFrame(pairs).groupby(0).mean() for row, pairs in points.items() if pairs}
    return {row: mean.reset_index().to_numpy().T for row, mean in means.items()}


def listings(sources: Iterable[Source]) -> dict[str, str]:
    """Each finished run's options, versions and hardware."""
    jobs = [source.job for source in sources if source.is_finished()]
    return {
        f"{job.name}: {job.run.path.name}": documents.listed(
            {"options": job.run.read_config(), "record": job.run.read_record()}
        )
        for job in jobs
    }
