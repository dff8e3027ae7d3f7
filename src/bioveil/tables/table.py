"""A planned table: where its rates come from, and the files that it leaves."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

import pandas as pd

from bioveil import files, rates
from bioveil.callbacks.scoring import palm_plots
from bioveil.metrics.protocols import flagged
from bioveil.rates import Cell, Columns
from bioveil.reports import documents, latex, plots
from bioveil.results.records import read_metrics
from bioveil.runs.jobs import Job
from bioveil.tables import layout
from bioveil.tables.coverage import Coverage
from bioveil.tables.definition import Column, Definition

TABLE_FORMAT = 1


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
    _frame: pd.DataFrame | None = field(default=None, init=False)

    def is_finished(self) -> bool:
        return self._frame is not None or self.job.is_finished()

    def frame(self) -> pd.DataFrame:
        """Its rates, which are read once. There are none until the job has finished."""
        if self._frame is None:
            if not self.job.is_finished():
                return rates.joined([])
            frame = rates.read(self.job.run.path, self.row, self.seed, self.job.sets)
            frame = frame.assign(trials=frame["trials"] + self.trials)
            renamed = frame.assign(rate=frame["rate"].map(self.aliases)).dropna(subset="rate")
            self._frame = rates.joined([frame, renamed])
        return self._frame

    def entries(self) -> dict[str, dict[str, Any]]:
        """What metrics.json has of the job's sets, once it has finished."""
        scored = self.job.run.sets() if self.is_finished() else {}
        return {name: scored[name] for name in self.job.sets if name in scored}


class Costs(NamedTuple):
    """What was measured of the rows' clients, as a DataFrame of rates, and the notes on it."""

    frame: pd.DataFrame
    notes: list[str]


@dataclass(frozen=True)
class Table:
    """A definition with its jobs.

    Attributes:
        sources: Those that train or score, and then the audits.
        changes: The options that go to every run, as typed.
        curves: Rows that the plot joins, by the name of their line.
    """

    definition: Definition
    scale: str | None
    sets: Sequence[str]
    baseline: str
    sources: Sequence[Source]
    folder: Path
    command: str
    changes: Sequence[str] = ()
    coverage: Coverage = field(default_factory=Coverage)
    curves: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def jobs(self) -> list[Job]:
        return [source.job for source in self.sources]

    @property
    def rows(self) -> dict[str, Source]:
        """Each row's first source, which trains or scores."""
        rows: dict[str, Source] = {}
        for source in self.sources:
            rows.setdefault(source.row, source)
        return rows

    @property
    def seeds(self) -> int:
        return len({source.seed for source in self.sources})

    def has(self, set_name: str, column: Column) -> bool:
        """A column without a set, and any of the audit, belongs to the first set."""
        if (set_name, column.name) in self.coverage.lacking:
            return False
        return set_name == self.sets[0] or (column.has_set and column.source != "audit")

    def columns(self, costs: Costs | None = None) -> Columns:
        """From the runs that have finished so far."""
        frames = [source.frame() for source in self.sources]
        frame = rates.joined([*frames, costs.frame] if costs else frames)
        for name in self.coverage.drawn:
            drawn = frame[frame["set"] == f"{name}-drawn"]
            flags = [(*flags, "drawn pairs") for flags in drawn["flags"]]
            frame = rates.joined([frame, drawn.assign(set=name, flags=flags)])
        wanted = {
            self.definition.column(name, column): (name, column.name)
            for name in self.sets
            for column in self.definition.by_name.values()
            if self.has(name, column) and not column.texts
        }
        columns = rates.pivot(frame, wanted, self.baseline)
        return {
            name: cells for name, cells in columns.items() if cells or not self.definition.sparse
        }

    def paper(self) -> dict[str, dict[str, float]]:
        """The published values, by column and then by row."""
        published: dict[str, dict[str, float]] = {}
        for place, name in enumerate(self.definition.paper_columns):
            for row, values in self.definition.paper.items():
                value = values[place]
                if row in self.rows and value is not None:
                    published.setdefault(name, {})[row] = value
        return published

    def lines(self, columns: Columns) -> pd.DataFrame:
        """Of table.csv: one for each cell that is to be measured or that the paper has."""
        paper, lines = self.paper(), []
        for row in self.rows:
            for name in dict.fromkeys([*columns, *paper]):
                cell, published = columns.get(name, {}).get(row), paper.get(name, {}).get(row)
                if name in columns or published is not None:
                    lines.append(rates.table_line(row, name, cell, published))
        return rates.table_frame(lines)

    def write(self, costs: Costs | None = None) -> documents.Document:
        columns, title = self.columns(costs), self._at_scale(self.definition.title)
        notes, blocks = self._notes(columns, costs), self._blocks(columns)
        shown = [column for block in blocks for column in block.shown]
        differences = layout.differences(columns)
        document = documents.Document(
            title,
            notes,
            [layout.as_text(block) for block in blocks],
            layout.appendix(differences, self.baseline),
            self._plots(columns),
            {"command": self.command} | listings(self.sources),
            layout.findings(list(self.rows), self.sets, self.baseline, shown),
            {column.name: column.title for column in shown},
        )
        rates.write_lines(self.folder, self.lines(columns))
        files.write_rows(self.folder / "differences.csv", layout.DIFFERENCE_COLUMNS, differences)
        record = {"format": TABLE_FORMAT, "command": self.command, "notes": notes}
        runs = {job.name: str(job.run.path) for job in self.jobs}
        files.write_json(self.folder / "table.json", record | {"runs": runs})
        files.write_text(self.folder / "table.md", document.markdown())
        floats = [layout.as_float(block) for block in blocks]
        source = latex.floats(self.folder.name, title, notes, floats)
        files.write_text(self.folder / "table.tex", source)
        files.write_text(self.folder / "report.html", document.html())
        return document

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

    def _notes(self, columns: Columns, costs: Costs | None) -> list[str]:
        notes = [layout.SCALES[self.scale]] if self.scale else []
        notes += self.definition.notes
        specs = {row: source.job.spec for row, source in self.rows.items() if source.job.spec}
        if self.scale == "adapted":
            notes.append(f"The teacher is {next(iter(specs.values())).method}.")
        notes += [f"{sign} {text}" for text, sign in self._signs().items()]
        for row, spec in specs.items():
            if spec.own_classes:
                notes.append(f"The row {row} uses {', '.join(spec.own_classes)}.")
        entries = [source.entries() for source in self.sources]
        folders = {*self.sets, *map(self.definition.folder_of, self.sets)}
        for name, entry in next(filter(None, entries), {}).items():
            if name in folders and entry.get("identities") and self.definition.kind == "face":
                notes.append(
                    f"{name} has {entry['images']:,} images of {entry['identities']:,} people."
                )
        notes += layout.notes_on_audits(self.sets[0], entries)
        notes += costs.notes if costs else []
        if self.changes:
            notes.append(f"Changed from that scale: {' '.join(self.changes)}.")
        notes += layout.notes_on_tests(columns, self.seeds, self.baseline, self.rows)
        notes += layout.notes_on_flags(columns, common=False)
        if self.definition.paper:
            notes.append("Paper columns are the authors' values.")
        return [*notes, "An empty cell was not measured."]

    def _blocks(self, columns: Columns) -> list[layout.Block]:
        """A group of several columns has a block for each set, unless some column has no set."""
        paper, labels = self.paper(), {row: self._label(row) for row in self.rows}
        published = dict.fromkeys(name.partition("/")[0] for name in paper)
        blocks = []
        for group in self.definition.columns:
            whole = len(group) == 1 or not all(column.has_set for column in group)
            parts = [list(self.sets)] if whole else [[name] for name in self.sets]
            parts[-1] += [name for name in published if name not in self.sets]
            for set_names in parts:
                pairs = [(name, column) for name in set_names for column in group]
                shown = []
                for name, column in sorted(pairs, key=lambda pair: not pair[1].has_set):
                    key = self.definition.column(name, column)
                    if self.has(name, column) and (key in columns or key in paper or column.texts):
                        cells, values = columns.get(key), paper.get(key, {})
                        shown.append(layout.Shown(key, name, column, cells, values))
                if shown:
                    blocks.append(layout.Block(labels, shown, self.seeds))
        return blocks

    def _plots(self, columns: Columns) -> list[Path]:
        table, paths = self.definition, []

        def measured(set_name: str, names: list[str]) -> Columns:
            keys = {name: table.column(set_name, table.by_name[name]) for name in names}
            return {name: columns.get(key, {}) for name, key in keys.items()}

        for name in self.sets[:1] if table.against else self.sets:
            series = {rate: cells for rate, cells in measured(name, table.plotted).items() if cells}
            if not series:
                continue
            flags = layout.common_flags(
                cell for cells in series.values() for cell in cells.values()
            )
            title, leaks = self._at_scale(flagged(name, flags)), measured(name, table.against)
            if any(leaks.values()):
                paths.append(self._plot_trade_off(title, *next(iter(series.items())), leaks))
                continue
            paths.append(self.folder / f"figures/{name}.png")
            plots.intervals(paths[-1], title, layout.estimates(series))
            if table.kind == "palm":
                paths += self._plot_curves(name, title)
        return paths

    def _plot_trade_off(self, title: str, name: str, kept: dict[str, Cell], leaks: Columns) -> Path:
        attacked = [row for row in self.rows if any(row in cells for cells in leaks.values())]
        curves = self.curves or {self._label(row): [row] for row in attacked}
        titles = {
            key: column.title(self.sets[0]) for key, column in self.definition.by_name.items()
        }
        panels: dict[str, plots.Curves] = {titles[leak]: {} for leak in leaks}
        for leak, cells in leaks.items():
            for line, rows in curves.items():
                both = [row for row in rows if row in cells and row in kept]
                panels[titles[leak]][line] = [(cells[r].estimate, kept[r].estimate) for r in both]
        path = self.folder / f"figures/{'frontier' if self.curves else 'leakage'}.png"
        plots.trade_offs(path, f"{title}. Bars are 95% intervals", titles[name], panels)
        return path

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
                rate, label = palm_plots.validation_rate(chosen)
                # A row that does not train has a level curve.
                steps = metrics["history"] or [{"step": 0, rate: chosen[rate]["value"]}]
                points = [(step["step"], step[rate]) for step in steps if rate in step]
                histories.setdefault(source.row, []).extend(points)
            if file in entry["files"]:
                rocs.setdefault(source.row, []).extend(pd.read_csv(run.path / file).to_numpy())
        paths = []
        if any(histories.values()):
            paths.append(self.folder / f"figures/{set_name}.learning.png")
            palm_plots.learning(paths[-1], title, label, _mean_curves(histories))
        if rocs:
            paths.append(self.folder / f"figures/{set_name}.roc.png")
            palm_plots.roc(paths[-1], title, _mean_curves(rocs))
        return paths


def _mean_curves(points: dict[str, list[Any]]) -> dict[str, Any]:
    """Each row's points (x, y) as an array (2, N), with the mean y at each x."""
    frames = {row: pd.DataFrame(pairs) for row, pairs in points.items() if pairs}
    return {
        row: frame.groupby(0).mean().reset_index().to_numpy().T for row, frame in frames.items()
    }


def listings(sources: Iterable[Source]) -> dict[str, str]:
    """Each finished run's options, versions and hardware."""
    jobs = [source.job for source in sources if source.is_finished()]
    return {
        f"{job.name}: {job.run.path.name}": documents.listed(
            {"options": job.run.read_config(), "record": job.run.read_record()}
        )
        for job in jobs
    }
