"""Find a data set, and any typed path as the Mac or Windows machine where it was typed would."""

import os
from contextlib import suppress
from pathlib import Path

from bioveil.errors import BioveilError
from bioveil.names import folded


def with_slashes(typed: str) -> str:
    """Without pathlib, which would take most of a long list's time, and raises for `~1.jpg`."""
    path = os.path.expanduser(typed.replace("\\", "/"))  # noqa: PTH111
    return "/" * path.startswith("/") + "/".join(p for p in path.split("/") if p not in ("", "."))


class Finder:
    """Looks paths up from `folder`, and lists no folder twice."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._own_name = f"/{folded(folder.resolve().name)}/"
        self._listings: dict[str, dict[str, list[str]]] = {}

    def find(self, typed: str) -> str | None:
        """The path as it is stored. It may start above `folder`, as on another machine."""
        return self.stored(typed) or self.stored(self.shortened(typed))

    def shortened(self, typed: str) -> str:
        """What follows the name of `folder` in a path, or else all of it."""
        parts = with_slashes(typed).split("/")
        after = folded("/".join(["", *parts])).rpartition(self._own_name)[2]
        return "/".join(parts[-after.count("/") - 1 :])

    def stored(self, typed: str) -> str | None:
        path = with_slashes(typed)
        above = "/" * path.startswith("/")
        for part in filter(None, path.split("/")):
            # Windows drops the dots and spaces that end a name.
            names = self._listing(above).get(folded(part).rstrip(". "), [])
            whole = f"{above}{part}" if path[0] == "/" else f"{self.folder}/{above}{part}"
            if part in names or (not names and os.path.lexists(whole)):
                names = [part]
            if not names:
                return None
            if len(names) > 1:
                raise BioveilError(
                    f"{typed} could mean {' or '.join(sorted(names))} in {self.folder / above}. "
                    "Spell it as it is stored."
                )
            above += f"{names[0]}/"
        return above[:-1] or path

    def _listing(self, above: str) -> dict[str, list[str]]:
        if above not in self._listings:
            listing = self._listings[above] = {}
            with suppress(OSError):  # a file, or a folder that we may only pass through
                for name in os.listdir(self.folder / above):  # noqa: PTH208
                    listing.setdefault(folded(name).rstrip(". "), []).append(name)
        return self._listings[above]


def find(folder: Path, relative: str) -> Path | None:
    """`folder / relative` in whatever spelling it exists, or None."""
    stored = relative if (folder / relative).exists() else Finder(folder).stored(relative)
    return None if stored is None else folder / stored


def data_root(root: str | None) -> Path:
    return Path(root or os.environ.get("BIOVEIL_DATA") or ".").expanduser()


def locate(root: Path, option: str, relative: str) -> Path:
    """The path that `--data.OPTION` names, below `root` or absolute."""
    path = root / Path(relative).expanduser()
    stored = path if path.exists() else find(root, relative)
    if stored is None or not stored.exists():
        raise BioveilError(
            f"--data.{option} names {path}, which does not exist. Put it there, or set "
            "--data.root or BIOVEIL_DATA to the folder that holds your data sets."
        )
    return stored
