"""When two typed names are the same: of people, labels, files, sites and columns."""

import re
import unicodedata
from decimal import Decimal


def folded(name: str) -> str:
    """Equal for names that differ in letter case, surrounding blanks or how accents are encoded."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def label_key(label: str) -> str:
    """`folded`, and also equal for `007` and `7`."""
    number = whole_number(folded(label))
    return folded(label) if number is None else str(number)


def name_key(name: str) -> str:
    """`label_key` without accents and punctuation, so equal for `José García` and `jose_garcia`.

    It finds a person in another source, and is too loose to tell a set's own people apart.
    """
    return "".join(filter(str.isalnum, unicodedata.normalize("NFD", label_key(name)))) or name


def is_code(name: str) -> bool:
    """Whether a name is like `n000002`, which says nothing outside its own set."""
    return re.search(r"\d", name) is not None


def whole_number(word: str) -> int | None:
    """`7`, `007`, or `7.0` and `7.0e+00` as a spreadsheet or numpy may write it."""
    if not re.fullmatch(r"\d{1,18}(\.0+|(\.\d+)?[eE]\+0\d)?", word):
        return None
    number = Decimal(word)
    return int(number) if number == int(number) else None
