"""How cells are shown: as text under table.csv's names, as a paper's table, and in a caption."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bioveil.metrics.protocols import flagged
from bioveil.rates import Cell, Columns
from bioveil.reports import text
from bioveil.reports.documents import Entry, Shown
from bioveil.tables.definition import Column

DIFFERENCE_COLUMNS = "row", "column", "value", "low", "high", "p", "holm", "flags"
SCALES = {
    "demo": "Demo scale: synthetic data and tiny networks, which say nothing of the paper.",
    "desk": "Desk scale: small networks and little data. This is no reproduction of the paper.",
    "adapted": "Adapted scale: each row starts from a pretrained teacher, and shows what a server "
    "can extract from its upload. This is not the paper's training from scratch.",
    "paper": "Paper scale: the published networks.",
}
ARROWS = "↑ and ↓ differ from {} by a paired test at 5%, with Holm's correction within a column."
_FINDINGS = 4


def common_flags(cells: Iterable[Cell]) -> list[str]:
    first, *rest = [cell.flags for cell in cells] or [()]
    return [flag for flag in first if all(flag in flags for flags in rest)]


def measured(name: str, column: Column, set_name: str, cells: dict[str, Cell], seeds: int) -> Shown:
    """Under its `name` in table.csv. A flag that only some rows have is left to the caption."""
    entries = {row: Entry(label) for row, label in column.texts.items()}
    for row, cell in cells.items():
        value, interval = text.number(cell.estimate.value), ""
        if cell.is_rate:
            value, _, interval = text.cell(cell.estimate._asdict()).partition(" ")
        remarks = [f"{cell.seeds} of {seeds} seeds"] if cell.seeds < seeds else []
        entries[row] = Entry(value, flagged(interval, remarks).strip(), cell.arrow)
    # By the printed values, so that two which look equal are both bold.
    values = {row: float(entries[row].text.replace(",", "")) for row in cells}
    if column.better and len(set(values.values())) > 1:
        best = (max if column.better == "higher" else min)(values.values())
        entries |= {row: entries[row]._replace(best=True) for row in values if values[row] == best}
    flags = common_flags(cells.values())
    header = flagged(name, [flag for flag in flags if flag != set_name])
    return Shown(header, column.title(set_name), entries, flags)


def findings(columns: Sequence[Shown]) -> list[str]:
    """The best row in each of the first columns that have one."""
    sentences = []
    for shown in columns:
        best = [row for row, cell in shown.entries.items() if cell.best]
        if best:
            value = shown.entries[best[0]]
            sentences.append(f"{shown.title}: the best value is {value}, of {', '.join(best)}.")
    return sentences[:_FINDINGS]


def differences(columns: Columns) -> tuple[list[tuple[Any, ...]], text.Table]:
    """The lines of differences.csv, and the same as a table to read."""
    lines, table = [], [["Row", "Column", "Points [95% interval]", "p", "Holm's p"]]
    for name, cells in columns.items():
        for row, cell in cells.items():
            if cell.difference:
                lines.append((row, name, *cell.difference, cell.holm, ", ".join(cell.flags)))
                value, low, high, p = cell.difference
                points = f"{value:+.2f} [{low:+.2f}, {high:+.2f}]"
                table.append([row, name, points, f"{p:.2g}", f"{cell.holm:.2g}"])
    return lines, table


def notes_on_tests(columns: Columns, seeds: int, baseline: str, rows: Collection[str]) -> list[str]:
    source = "from one seed" if seeds == 1 else f"the mean of {seeds} seeds"
    also = ", and not the luck of training" if seeds == 1 else " and of seeds"
    covered = f"intervals and tests cover the choice of test identities{also}"
    notes = [f"Percent [95% interval], {source}: {covered}."]
    if baseline not in rows:
        return [*notes, f"Nothing is tested, since the baseline {baseline} is not a row."]
    notes.append(ARROWS.format(baseline))
    lacking, apart = [], []
    for name, cells in columns.items():
        rated = [row for row in cells if cells[row].is_rate and row != baseline]
        if baseline in cells:
            apart += [row for row in rated if not cells[row].difference]
        elif rated:
            lacking.append(name)
    if lacking:
        notes.append(f"Not tested, since {baseline} has no value: {', '.join(lacking)}.")
    if apart:
        notes.append(f"Not tested, for lack of shared trials: {', '.join(dict.fromkeys(apart))}.")
    return notes


def notes_on_flags(columns: Columns) -> list[str]:
    """Of those that only some rows of a column have."""
    rows: dict[str, dict[str, None]] = {}
    for cells in columns.values():
        common = set(common_flags(cells.values()))
        for row, cell in cells.items():
            for flag in sorted(set(cell.flags) - common):
                rows.setdefault(flag, {})[row] = None
    return [f"Flagged for {', '.join(rows[flag])}: {flag}." for flag in rows]


def notes_on_audits(set_name: str, audits: Sequence[Mapping[str, Any]]) -> list[str]:
    """From each finished audit's entries in its metrics.json."""
    uploads = [entries["upload"] for entries in audits if "upload" in entries]
    updates = [entries["updates"] for entries in audits if "updates" in entries]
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
    if any("templates" in entries for entries in audits):
        notes.append(
            "In the row sealed the client runs the unprotected row's network and sends secret "
            "shares, so the accuracy is that row's. Its attack maps the server's real transcripts "
            "to embeddings, which that network matches in place of the judge."
        )
    return [*notes, "An attack that fails is no proof of privacy."] if notes else []


def _model_name(path: Path) -> str:
    return path.parents[1].name if path.parent.name == "checkpoints" else path.name
