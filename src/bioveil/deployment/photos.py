"""The photos that a command names: files, folders of them, or lists."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from bioveil.datamodules.formats.images import list_tree
from bioveil.datamodules.formats.lists import is_list
from bioveil.errors import BioveilError
from bioveil.names import folded

# The folders within a person's own that the published sets have.
_SITTING = re.compile(r"session[ _-]?\d+|frontal|profile", re.IGNORECASE)


def listed(paths: Sequence[Path], label_column: str | None = None) -> list[Path]:
    """Every photo, once."""
    photos = list(dict.fromkeys(photo for path in paths for photo in _labelled(path, label_column)))
    _announce(paths, f"{len(photos):,} images")
    return photos


def by_person(
    paths: Sequence[Path], name: str | None, label_column: str | None = None
) -> dict[str, list[Path]]:
    """Each person's photos, named by a list's label, by their folder, or all by `name`."""
    sources = {path: _labelled(path, label_column) for path in paths}
    labels: dict[Path, str | None] = {}
    for photos in sources.values():
        for photo, label in photos.items():
            earlier = labels.get(photo)
            if earlier and label and folded(earlier) != folded(label):
                raise BioveilError(f"{photo} is given as {earlier} and as {label}. Correct one.")
            labels[photo] = earlier or label
    people: dict[str, list[Path]] = {}
    if name is None:
        _check_folders(sources)
        for photo, label in labels.items():
            people.setdefault(label or photo.absolute().parent.name, []).append(photo)
    else:
        named = set(labels.values()) - {None}
        if len(named) > 1:
            raise BioveilError(f"--name is for one person, and these photos are of {len(named)}.")
        people[name] = list(labels)
    _announce(paths, f"{len(people):,} people, {len(labels):,} images")
    return people


def _labelled(path: Path, label_column: str | None) -> dict[Path, str | None]:
    """Each photo, with the name that a list or a subfolder gives."""
    if not path.exists():
        raise BioveilError(f"{path} does not exist.")
    if is_list(path):
        from bioveil.datamodules.formats.image_lists import read_entries

        entries = read_entries(path, label_column=label_column)
        return {path.parent / entry.file: entry.label for entry in entries}
    if not path.is_dir():
        return {path: None}
    files = list_tree(path)
    if not files:
        raise BioveilError(f"{path} holds no images.")
    return {path / file: file.partition("/")[0] if "/" in file else None for file in files}


def _check_folders(sources: dict[Path, dict[Path, str | None]]) -> None:
    """Refuse folders that may hold more than one person."""
    loose, subfolders = set(), set()
    for path, photos in sources.items():
        is_folder = path.is_dir()
        for photo, label in photos.items():
            if label is None:
                loose.add(photo.absolute().parent)
            elif is_folder:
                *above, _ = photo.relative_to(path).parts
                if not all(map(_SITTING.fullmatch, above[1:])):
                    raise BioveilError(
                        f"{path} has photos in deeper folders, such as {photo.relative_to(path)}, "
                        f"so {label} may be no person. Give the folder that directly holds one "
                        f"folder for each person, such as {path.joinpath(*above[:-1])}, or a list "
                        "of path,label."
                    )
                subfolders.add((path / label).absolute())
    # One folder of loose photos could as well be one person as a whole staff.
    if len(loose) == 1:
        raise BioveilError(
            f"Whose are the photos in {loose.pop()}? Give --name for one person, or a folder for "
            "each person, or a list of path,label."
        )
    by_name: dict[str, Path] = {}
    for folder in sorted(loose | subfolders):
        twin = by_name.setdefault(folder.name, folder)
        if twin != folder:
            raise BioveilError(
                f"Two folders have one name, and may be two people: {twin} and {folder}. Give the "
                "folder that holds one for each person, or a list of path,label."
            )


def _announce(paths: Sequence[Path], counts: str) -> None:
    source = paths[0] if len(paths) == 1 else f"{len(paths):,} paths"
    print(f"Read {source}: {counts}.", file=sys.stderr)
