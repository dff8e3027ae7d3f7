"""Findings as text, Markdown and a self-contained page. Users' text stays text."""

import base64
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml
from tabulate import tabulate

from bioveil.rates import readable
from bioveil.reports.text import Table, fitted, wrapped

SOFTWARE = "bioveil"  # in the metadata of the PNG files that we draw
_IMAGE_FILE = re.compile(r"\.(jpe?g|png|bmp|tiff?|webp|p[gp]m|gif|heic|jp2)\b", re.IGNORECASE)
# By the end of a plot's file name: its title, and how to read it. Charts show nobody.
_CHARTS = {
    "det": (
        "Errors of 1:1 verification",
        "Each point is one threshold. A curve nearer the lower left corner is better.",
    ),
    "roc": (
        "True against false accepts",
        "Each point is one threshold. A curve nearer the upper left corner is better.",
    ),
    "cmc": (
        "Searches that find the right person",
        "The share of queries whose owner is within each rank of the gallery. Higher is better, "
        "except for another face under the owner's key.",
    ),
    "umap": (
        "A map of the embeddings",
        "Each point is an image, and one person's points should lie together. A projection can "
        "invent gaps, so rely on the silhouettes in the tables.",
    ),
    "energy": (
        "Energy of each frequency",
        "The share of an image's energy at each frequency of the block DCT.",
    ),
    "rounds": (
        "Training, round by round",
        "Each line is a client. Curves that still move at the last round ask for more rounds.",
    ),
    "matrix": (
        "Each client's model on each client's images",
        "The diagonal is a model on its own device. Lower values beside it mean that the models "
        "do not carry over to other devices.",
    ),
    "drift-.+": (
        "Features under two conditions",
        "Histograms of the same palms' features. The more they overlap, the less the device or "
        "the light matters.",
    ),
    "learning": (
        "Learning curves",
        "Each row's rate on the validation data after each round.",
    ),
    "leakage|frontier": (
        "Recognition against leakage",
        "Further left, the attacks succeed less often. The best rows combine that with good "
        "recognition. Bars are 95% intervals.",
    ),
}
_PICTURES = {
    "upload|updates": (
        "What the attacks recover",
        "The first line has the victims, and each further line one attack's guess at them. The "
        "mean image is what an attacker has without any leak.",
    ),
    "retrieval": (
        "The hardest queries",
        "Each line has a query and its five nearest gallery images. A blue frame marks its owner.",
    ),
    "dct": ("Frequency channels", "One face's Y, Cb and Cr at some frequencies, and their fusion."),
    "sorting": ("Sorted channels", "One face's channels, before and after they are sorted."),
    "fusions": ("The four fusions", "What each fusion of frequency and colour makes of one face."),
    "input": ("The network's input", "What this run's encoder makes of one face, before noise."),
    "resemblance": (
        "How much a channel resembles the face",
        "Lower PSNR and SSIM mean less likeness. They do not mean that the face is safe.",
    ),
}
_OWN = "A plot of your own scorer", ""
_INTERVALS = "Rates with their intervals", "A bar is a 95% interval around a row's rate."


class Plot(NamedTuple):
    file: str
    title: str
    reading: str
    data: str  # the PNG, in base 64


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
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters["readable"] = readable
    return environment.get_template(template).render(content)


def plot(path: Path, otherwise: tuple[str, str] = _OWN) -> Plot:
    caption = _caption(path, _CHARTS | _PICTURES) or otherwise
    return Plot(path.name, *caption, base64.b64encode(path.read_bytes()).decode())


def shows_nobody(path: Path) -> bool:
    """Whether it is one of our charts. The name alone proves nothing: any scorer may take it."""
    is_ours = f"Software\0{SOFTWARE}".encode() in path.read_bytes()
    return is_ours and _caption(path, _CHARTS) is not None


def _caption(path: Path, kinds: dict[str, tuple[str, str]]) -> tuple[str, str] | None:
    ending = path.stem.rpartition(".")[2]
    return next((caption for kind, caption in kinds.items() if re.fullmatch(kind, ending)), None)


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
