"""Tables as floats that go into a paper of one or two columns. Users' text stays text."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from pylatexenc.latexencode import RULE_DICT, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

# A row must not start with what \\ takes for its own option, and the default font lacks the rest.
_SPECIAL = {"[": "{[}", "]": "{]}", "*": "{*}", '"': r"\texttt{\char34}", "|": r"\textbar{}"}
_SPECIAL |= {"`": r"\textasciigrave{}", "↑": r"$\uparrow$", "↓": r"$\downarrow$", "−": "$-$"}
_ENCODER = UnicodeToLatexEncoder(
    conversion_rules=[
        UnicodeToLatexConversionRule(RULE_DICT, {ord(key): _SPECIAL[key] for key in _SPECIAL}),
        "defaults",
    ]
)
# What pdflatex can set without further packages, with the accented letters below.
_TYPESET = re.compile("[ -~α-ωΔ↑↓→≤≥−²–—‘’“”…×±°§†‡µ·ßæÆøØłŁœŒ]")
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_ONE_COLUMN = 56  # characters
_HEADINGS = textwrap.TextWrapper(14, break_long_words=False)
# The box is measured, since only LaTeX knows the page's width.
_FLOAT = r"""\begin{%(kind)s}[tp]
\centering
\caption{%(caption)s}
\label{%(label)s}
\smallskip\small
\setlength{\tabcolsep}{4pt}
\sbox0{\begin{tabular}{@{}l%(columns)s@{}}
\toprule
%(header)s \\
\midrule
%(rows)s \\
\bottomrule
\end{tabular}}%%
\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi
\par\smallskip
\parbox{\linewidth}{\footnotesize\raggedright %(notes)s}
\end{%(kind)s}
"""


class Entry(NamedTuple):
    """A cell. `small` follows its text in smaller type, and `mark` is raised."""

    text: str
    small: str = ""
    mark: str = ""
    best: bool = False


class Float(NamedTuple):
    headings: list[str]
    rows: list[list[Entry]]
    notes: list[str]


def floats(name: str, title: str, notes: Sequence[str], tables: Sequence[Float]) -> str:
    """To `\\input`. Each has all the notes, since it may be taken alone."""
    parts = ["% Needs the packages booktabs and graphicx.\n"]
    for place, (headings, rows, table_notes) in enumerate(tables, 1):
        wrapped = [_HEADINGS.wrap(heading) or [""] for heading in headings]
        width = sum(
            2 + max(*map(len, lines), *(len(e.text) + 0.8 * len(e.small) for e in entries))
            for lines, entries in zip(wrapped, zip(*rows, strict=True), strict=True)
        )
        marked = [any(entry.mark for entry in column) for column in zip(*rows, strict=True)]
        fields = {
            "kind": "table" if width <= _ONE_COLUMN else "table*",
            "caption": _prose(title.rstrip(".") + "."),
            "label": f"tab:{re.sub('[^A-Za-z0-9]', '-', name)}-{place}",
            "columns": "r" * (len(headings) - 1),
            "header": " & ".join(map(_heading, wrapped)),
            "rows": " \\\\\n".join(" & ".join(map(_entry, row, marked)) for row in rows),
            "notes": _prose(" ".join([*notes, *table_notes])),
        }
        parts.append(_FLOAT % fields)
    return "\n".join(parts)


def _heading(lines: list[str]) -> str:
    stacked = r"\\".join(map(_escaped, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}r@{{}}}}{stacked}\end{{tabular}}" if lines[1:] else stacked


def _entry(entry: Entry, marked: bool) -> str:
    """The parts have fixed widths, so that the values of a column stand below each other."""
    text = rf"\textbf{{{_escaped(entry.text)}}}" if entry.best else _escaped(entry.text)
    if marked and entry.text:
        text += rf"\makebox[0.5em][l]{{\textsuperscript{{{_escaped(entry.mark)}}}}}"
    if entry.small.endswith("]"):
        return rf"{text} {{\scriptsize\makebox[6.6em][l]{{{_escaped(entry.small)}}}}}"
    return rf"{text} {{\scriptsize {_escaped(entry.small)}}}" if entry.small else text


def _prose(text: str) -> str:
    """A path or an option may be longer than a line, so it can break anywhere."""
    words = (textwrap.wrap(word, 8) if len(word) > 24 else [word] for word in text.split())
    return " ".join(r"\allowbreak{}".join(map(_escaped, parts)) for parts in words)


def _escaped(text: str) -> str:
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    encoded = _ENCODER.unicode_to_latex("".join(map(_settable, text)))
    return re.sub("-(?=-)", "-{}", encoded)  # a flag's hyphens are no dash


def _settable(character: str) -> str:
    """A character that pdflatex would stop at is shown by its number."""
    accented = character < "\u0180" and _ACCENTED.fullmatch(unicodedata.normalize("NFD", character))
    return character if accented or _TYPESET.match(character) else f"(U+{ord(character):04X})"
