"""How cells are shown: as text under table.csv's names, as a paper's table, and in a caption."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bioveil.metrics import Estimate
from bioveil.metrics.protocols import flagged
from bioveil.rates import Cell, Columns
from bioveil.reports import text
from bioveil.reports.latex import Entry, Float
from bioveil.tables.definition import Column

DIFFERENCE_COLUMNS = "row", "column", "value", "low", "high", "p", "holm", "flags"
SCALES = {
    "demo": "Demo scale: synthetic data and tiny networks, which say nothing of the paper.",
    "desk": "Desk scale: small networks and little data. This is no reproduction of the paper.",
    "adapted": "Adapted scale: each row starts from a pretrained teacher, and shows what a server "
    "can extract from its upload. This is not the paper's training from scratch.",
    "paper": "Paper scale: the published networks.",
}
_FINDINGS = 4


class Shown(NamedTuple):
    """A column on one set. `cells` is None where only the paper has it."""

    name: str
    set_name: str
    column: Column
    cells: dict[str, Cell] | None
    paper: dict[str, float]

    @property
    def title(self) -> str:
        return self.column.title(self.set_name)

    @property
    def published(self) -> dict[str, str]:
        return {row: f"{value:.2f}" for row, value in self.paper.items()}


class Block(NamedTuple):
    """Columns that stand side by side. `labels` has what stands for each row."""

    labels: dict[str, str]
    shown: list[Shown]
    seeds: int


def estimates(columns: Columns) -> dict[str, dict[str, Estimate]]:
    return {
        name: {row: cell.estimate for row, cell in cells.items()} for name, cells in columns.items()
    }


def common_flags(cells: Iterable[Cell]) -> list[str]:
    first, *rest = [cell.flags for cell in cells] or [()]
    return [flag for flag in first if all(flag in flags for flags in rest)]


def cell_text(cell: Cell, remarks: Sequence[str]) -> str:
    estimate = cell.estimate
    value = text.cell(estimate._asdict()) if cell.is_rate else text.quantity(estimate.value)
    return flagged(f"{value} {cell.arrow}".strip(), remarks)


def _shortfall(cell: Cell, seeds: int) -> list[str]:
    return [f"{cell.seeds} of {seeds} seeds"] if cell.seeds < seeds else []


def as_text(block: Block) -> text.Table:
    """A flag that only some rows of a column have is left to the caption."""
    columns = {"Row": block.labels}
    for shown in block.shown:
        if shown.cells is not None or shown.column.texts:
            cells = shown.cells or {}
            flags = [flag for flag in common_flags(cells.values()) if flag != shown.set_name]
            texts = {
                row: cell_text(cells[row], _shortfall(cells[row], block.seeds)) for row in cells
            }
            columns[flagged(shown.name, flags)] = shown.column.texts | texts
        if shown.paper:
            columns[f"Paper: {shown.name}"] = shown.published
    rows = [[texts.get(row, "") for texts in columns.values()] for row in block.labels]
    return [list(columns), *rows]


def as_float(block: Block) -> Float:
    columns = [("Method", {row: Entry(label) for row, label in block.labels.items()})]
    for shown in block.shown:
        if shown.cells is not None or shown.column.texts:
            columns.append((shown.title, _entries(shown, block.seeds)))
        if shown.paper:
            published = {row: Entry(value) for row, value in shown.published.items()}
            columns.append((f"Paper: {shown.title}", published))
    rows = [[entries.get(row, Entry("")) for _, entries in columns] for row in block.labels]
    measured = {shown.title: shown.cells for shown in block.shown if shown.cells}
    notes = notes_on_flags(measured, common=True)
    if any(entry.best for row in rows for entry in row):
        notes.append("The best value of a column is bold.")
    return Float([title for title, _ in columns], rows, notes)


def _entries(shown: Shown, seeds: int) -> dict[str, Entry]:
    entries = {row: Entry(label) for row, label in shown.column.texts.items()}
    for row, cell in (shown.cells or {}).items():
        value, interval = text.quantity(cell.estimate.value), ""
        if cell.is_rate:
            value, _, interval = text.cell(cell.estimate._asdict()).partition(" ")
        entries[row] = Entry(
            value, " ".join([interval, *_shortfall(cell, seeds)]).strip(), cell.arrow
        )
    # By the printed values, so that two which look equal are both bold.
    values = {row: float(entries[row].text.replace(",", "")) for row in shown.cells or {}}
    if shown.column.better and len(set(values.values())) > 1:
        best = (max if shown.column.better == "higher" else min)(values.values())
        entries |= {row: entries[row]._replace(best=True) for row in values if values[row] == best}
    return entries


def differences(columns: Columns) -> list[tuple[Any, ...]]:
    """The lines of differences.csv."""
    return [
        (row, name, *cell.difference, cell.holm, ", ".join(cell.flags))
        for name, cells in columns.items()
        for row, cell in cells.items()
        if cell.difference
    ]


def appendix(lines: Sequence[tuple[Any, ...]], baseline: str) -> dict[str, text.Table]:
    """Those differences as a table under its heading, if there are any."""
    rows = [
        [row, name, f"{value:+.2f} [{low:+.2f}, {high:+.2f}]", f"{p:.2g}", f"{holm:.2g}"]
        for row, name, value, low, high, p, holm, _ in lines
    ]
    header = ["Row", "Column", "Points [95% interval]", "p", "Holm's p"]
    return {f"Differences from {baseline}": [header, *rows]} if rows else {}


def findings(
    rows: list[str], sets: Sequence[str], baseline: str, columns: list[Shown]
) -> list[str]:
    """What the table is, and the best row in each of its first columns of rates."""
    sentences = []
    for shown in columns:
        cells = {row: cell for row, cell in (shown.cells or {}).items() if cell.is_rate}
        if not cells or not shown.column.better:
            continue
        choose, end = (max, "highest") if shown.column.better == "higher" else (min, "lowest")
        best = choose(cells, key=lambda row: cells[row].estimate.value)
        value = text.cell(cells[best].estimate._asdict())
        sentence = f"{shown.title}: {best} has the {end} value, {value}."
        differing = [row for row in cells if cells[row].arrow]
        if differing:
            sentence += f" These rows differ significantly from {baseline}: {', '.join(differing)}."
        elif any(cell.difference for cell in cells.values()):
            sentence += f" No row differs significantly from {baseline}."
        sentences.append(sentence)
    return [f"This table compares {', '.join(rows)}, on {', '.join(sets)}.", *sentences[:_FINDINGS]]


def untested(cells: Mapping[str, Cell], baseline: str) -> list[str]:
    """The rows that were measured beside the baseline, but not on its trials or seeds."""
    others = [row for row in cells if row != baseline and baseline in cells]
    return [row for row in others if not cells[row].difference]


def notes_on_tests(columns: Columns, seeds: int, baseline: str, rows: Collection[str]) -> list[str]:
    notes = [
        "Percent [95% interval], from one seed: intervals and tests cover the choice of test "
        "identities, and not the luck of training."
        if seeds == 1
        else f"Percent [95% interval], the mean of {seeds} seeds: intervals and tests cover the "
        "choice of test identities and of seeds."
    ]
    if baseline not in rows:
        return [*notes, f"Nothing is tested, since the baseline {baseline} is not a row."]
    notes.append(
        f"↑ and ↓ differ from {baseline} by a paired test at 5%, with Holm's correction within a "
        "column."
    )
    columns = _of_rates(columns)
    lacking = [name for name, cells in columns.items() if baseline not in cells]
    if lacking:
        notes.append(f"Not tested, since {baseline} has no value: {', '.join(lacking)}.")
    apart = dict.fromkeys(row for cells in columns.values() for row in untested(cells, baseline))
    if apart:
        notes.append(f"Not tested, for lack of shared trials: {', '.join(apart)}.")
    return notes


def _of_rates(columns: Columns) -> Columns:
    return {
        name: cells for name, cells in columns.items() if any(c.is_rate for c in cells.values())
    }


def notes_on_flags(columns: Columns, common: bool) -> list[str]:
    """Where each flag holds: of those that are `common` to a whole column, or of the others."""
    places: dict[tuple[str, str], list[str]] = {}
    for name, cells in columns.items():
        for flag in dict.fromkeys(flag for cell in cells.values() for flag in cell.flags):
            having = [row for row, cell in cells.items() if flag in cell.flags]
            lacking = [row for row in cells if row not in having]
            if common and not lacking:
                places.setdefault((flag, ""), []).append(name)
            elif lacking and not common:
                rows = ", ".join(having)
                if len(having) > len(lacking):
                    rows = f"every row but {', '.join(lacking)}"
                places.setdefault((flag, f" for {rows}"), []).append(name)
    notes = []
    for (flag, rows), names in places.items():
        where = "" if len(names) == len(_of_rates(columns)) else f" in {', '.join(names)}"
        notes.append(f"Flagged{rows}{where}: {flag}.")
    return notes


def notes_on_audits(set_name: str, jobs: Sequence[Mapping[str, Any]]) -> list[str]:
    """From each finished job's entries in its metrics.json."""
    uploads, updates, sealed = (
        [
            entries[part]
            for entries in jobs
            if part in entries and "Audit" in entries[part]["settings"]
        ]
        for part in ("upload", "updates", "templates")
    )
    notes = []
    if uploads:
        asked = uploads[0]["settings"]["Audit"]
        counts = " or ".join(dict.fromkeys(f"{entry['images']:,}" for entry in uploads))
        notes.append(
            f"Linked is the share of {counts} victims from {set_name} whom the strongest attack "
            "identifies among them. A reconstruction counts if the judge matches it with another "
            f"photo of its owner, at a false-match rate of {100 * asked['fmr']:g}% on validation "
            f"people. The attacks learn anew for each row, for up to {asked['steps']:,} steps."
        )
        judges = dict.fromkeys(_model_name(Path(entry["judge"]["file"])) for entry in uploads)
        start = "The judges differ:" if len(judges) > 1 else "The judge is"
        notes.append(f"{start} {', '.join(judges)}.")
        attackers = {entry["attacker"]["name"] for entry in uploads if "attacker" in entry}
        if attackers:
            attacker = "each row's own" if len(attackers) > 1 else attackers.pop()
            notes.append(f"The attacker's recogniser is {attacker}.")
    if updates:
        fmr = updates[0]["settings"]["Audit"]["fmr"]
        notes.append(
            "The attack inverts what the coordinator sees of one training step, with settings "
            "tuned for each row on other palms. A reconstruction counts if the judge matches it "
            f"with another photo of its palm, at a false-match rate of {100 * fmr:g}%."
        )
    if sealed:
        notes.append(
            "In the row sealed the client runs the unprotected row's network and sends secret "
            "shares, so the accuracy is that row's. Its attack maps the server's real transcripts "
            "to embeddings, which that network matches in place of the judge."
        )
    return [*notes, "An attack that fails is no proof of privacy."] if notes else []


def _model_name(path: Path) -> str:
    return path.parents[1].name if path.parent.name == "checkpoints" else path.name
