"""Findings as text, Markdown and a self-contained page. Users' text stays text."""

import base64
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import yaml
from tabulate import tabulate

from bioveil.rates import readable
from bioveil.reports.text import Table, fitted, wrapped

SOFTWARE = "bioveil"  # in the metadata of the PNG files that we draw
_IMAGE_FILE = re.compile(r"\.(jpe?g|png|bmp|tiff?|webp|p[gp]m|gif|heic|jp2)\b", re.IGNORECASE)
_TEMPLATES = Path(__file__).with_name("templates")
_WORDING = yaml.safe_load((_TEMPLATES / "wording.yaml").read_bytes())
_OWN = {"title": "A plot of your own scorer", "reading": ""}
_INTERVALS = {"title": "Rates with their intervals", "reading": "A bar is a 95% interval."}


@dataclass
class Document:
    """`notes` are what a reader must know of `tables`. The rest is left out of plain text.

    Attributes:
        appendix: Further tables, by heading.
        listings: Verbatim text by heading, for the page alone.
        findings: The sentences that the page opens with.
        headings: What the page calls those of the tables' columns that have a better name.
    """

    title: str
    notes: list[str]
    tables: list[Table]
    appendix: dict[str, Table] = field(default_factory=dict)
    figures: list[Path] = field(default_factory=list)
    listings: dict[str, str] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    headings: dict[str, str] = field(default_factory=dict)

    def text(self) -> str:
        notes = "\n".join(map(wrapped, self.notes))
        return "\n\n".join([wrapped(self.title), *map(fitted, self.tables), notes])

    def markdown(self) -> str:
        parts = [f"# {_markdown(self.title)}", _markdown(" ".join(self.notes))]
        parts += map(_markdown_table, self.tables)
        for heading, table in self.appendix.items():
            parts += f"## {_markdown(heading)}", _markdown_table(table)
        return "\n\n".join(parts) + "\n"

    def html(self) -> str:
        plots = [plot(path, _INTERVALS) for path in self.figures]
        tables = [[list(map(self._heading, header)), *rows] for header, *rows in self.tables]
        content = {"document": self, "tables": tables, "plots": plots}
        return render("document.html", name=self.title, title=self.title, **content)

    def _heading(self, text: str) -> str:
        paper = "Paper: " if text.startswith("Paper: ") else ""
        name, bracket, flags = text.removeprefix(paper).partition(" (")
        return paper + self.headings.get(name, readable(name)) + bracket + flags


def render(template: str, **content: object) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True)
    environment.filters.update(readable=readable, caveat=_caveat)
    return environment.get_template(template).render(content)


def plot(path: Path, otherwise: dict[str, str] = _OWN) -> dict[str, str]:
    """A PNG with its caption, as a template shows it."""
    caption = _caption(path, "charts") or _caption(path, "pictures") or otherwise
    return caption | {"file": path.name, "data": base64.b64encode(path.read_bytes()).decode()}


def shows_nobody(path: Path) -> bool:
    """Whether it is one of our charts. The name alone proves nothing: any scorer may take it."""
    is_ours = f"Software\0{SOFTWARE}".encode() in path.read_bytes()
    return is_ours and _caption(path, "charts") is not None


def _caption(path: Path, group: str) -> dict[str, str] | None:
    ending, captions = path.stem.rpartition(".")[2], _WORDING[group]
    return next((captions[kind] for kind in captions if re.fullmatch(kind, ending)), None)


def _caveat(flag: str) -> str:
    for pattern, sentence in _WORDING["caveats"].items():
        match = re.fullmatch(pattern, flag)
        if match:
            return match.expand(sentence)
    return f"The rates are flagged: {flag}."


def anonymous(value: Any) -> Any:
    """Options or records without what may name a person: paths, and lists of names."""
    if isinstance(value, dict):
        return {key: anonymous(part) for key, part in value.items()}
    if isinstance(value, list):
        return ["(private)" if isinstance(part, str) else anonymous(part) for part in value]
    if isinstance(value, str) and (value.startswith((os.sep, "~")) or _IMAGE_FILE.search(value)):
        return "(private)"
    return value


def listed(content: dict[str, Any]) -> str:
    """A run's options or its record, as a page that may be shared shows them."""
    return yaml.safe_dump(anonymous(content), sort_keys=False, allow_unicode=True)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_<>|#~&$]|(?<=\])\(", r"\\\g<0>", " ".join(text.split()))


def _markdown_table(table: Table) -> str:
    header, *rows = [[_markdown(text) for text in row] for row in table]
    sides = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(rows, header, "pipe", disable_numparse=True, colalign=sides if rows else None)
