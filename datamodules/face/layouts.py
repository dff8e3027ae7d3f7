"""Index a face set in any layout. Names of folders and lists match in any letter case."""

import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bioveil._progress import progress
from bioveil.datamodules.face.ijb import TemplateFaces, ijb_names
from bioveil.datamodules.face.overlap import is_code
from bioveil.datamodules.formats import index_cache
from bioveil.datamodules.formats.image_lists import carried_names, read_entries
from bioveil.datamodules.formats.image_set import Faces, as_arrays, packed
from bioveil.datamodules.formats.images import (
    SUFFIXES,
    list_folder,
    list_tree,
    scan_folder,
    scan_tree,
    warn_of_left_out,
)
from bioveil.datamodules.formats.lists import is_list, read_table, whole_number
from bioveil.datamodules.formats.pair_lists import (
    PairedFaces,
    crossed_list,
    names_no_people,
    pair_lists_of,
)
from bioveil.datamodules.formats.paths import find
from bioveil.datamodules.formats.recordio import RecordFaces
from bioveil.datamodules.formats.trials import holds_pairs
from bioveil.datamodules.formats.verification_bin import BinFaces
from bioveil.errors import BioveilError

_READERS: dict[str, Callable[[Path], Faces]] = {".rec": RecordFaces, ".bin": BinFaces}


def index_faces(path: Path) -> Faces:
    """A .rec, a .bin, a list of images or of pairs, or a folder in any of the layouts."""
    if is_list(path):
        if path.name.lower() in ("pairs_calfw.txt", "pairs_cplfw.txt"):
            return _index_crossed(path.parent)
        return PairedFaces(path.parent, [path]) if holds_pairs(path) else _index_list(path)
    if not path.is_dir():
        if path.suffix.lower() not in _READERS:
            raise BioveilError(
                f"{path} is not a folder, a .rec, a .bin or a list (.csv, .tsv, .txt, .lst)."
            )
        return _READERS[path.suffix.lower()](path)
    if records := find(path, "train.rec"):
        return RecordFaces(records)
    if ijb_names(path):
        return TemplateFaces(path)
    if crossed_list(path):
        return _index_crossed(path)
    lists = defining_lists(path)
    return PairedFaces(path, lists) if lists else _index_folders(path)


def defining_lists(root: Path) -> list[Path]:
    """The pair lists of a folder whose subfolders are no people, so that the lists are its sets."""
    if find(root, "Data/Images") or not (lists := pair_lists_of(root)):
        return []
    has_people = any(list_folder(root / name)[0] for name in list_folder(root)[1])
    return lists if not has_people or any(map(names_no_people, lists)) else []


def _index_list(path: Path) -> Faces:
    entries = read_entries(path)
    files_by_label: dict[str, list[str]] = {}
    for entry in entries:
        files_by_label.setdefault(entry.label, []).append(entry.file)
    faces = Faces.grouped(path.parent, files_by_label)
    faces.listed = True
    if not any(map(is_code, faces.folders)):
        return faces
    carried = carried_names([entry.file for entry in entries], [entry.label for entry in entries])
    own = faces.fingerprint()[:8]
    for identity, label in enumerate(faces.folders):
        name, number = carried.get(label, label), whole_number(label)
        if number is not None and whole_number(name) == number:
            # Class 7 of one list is not class 7 of another, unless it is the very same folder.
            folder = (path.parent / files_by_label[label][0]).parent
            place = os.fsencode(folder.resolve()) if label in carried else b""
            name = f"list{hashlib.sha256(place).hexdigest()[:8] if place else own}n{number}"
        if number is not None or (is_code(label) and not is_code(name)):
            faces.names[identity] = name
    return faces


def _index_crossed(root: Path) -> Faces:
    """Images named `person_number`, in any folder. The downloads also hold unaligned copies."""
    aligned = find(root, "aligned images") or find(root, "aligned_images")
    prefix = f"{aligned.name}/" if aligned else ""
    by_stem: dict[str, str] = {}
    for file in list_tree(aligned or root):
        if (twin := by_stem.setdefault(Path(file).stem.casefold(), file)) != file:
            raise BioveilError(f"{root} has both {twin} and {file}. Keep the aligned one.")
    files_by_person: dict[str, list[str]] = {}
    for file in by_stem.values():
        files_by_person.setdefault(Path(file).stem.rpartition("_")[0], []).append(prefix + file)
    if not files_by_person:
        raise BioveilError(f"{root} has a pair list and no images. Put them in `aligned images`.")
    return Faces.grouped(root, files_by_person)


def _index_folders(root: Path) -> Faces:
    """`root/person/image`, or CFP's `root/Data/Images/person/pose/image`."""
    cfp = find(root, "Data/Images")
    loose, people, others = scan_folder(cfp or root)
    # CFP is small, and its people's folders do not show a change in their subfolders.
    watched = [] if cfp else [root / person for person in people]
    found = index_cache.cached(root, "index", watched, lambda: _scan(root, cfp, people))
    if loose:
        message = f"{len(loose)} images directly in {root} belong to no person and are left out."
        warnings.warn(message, stacklevel=2)
    warn_of_left_out(root, others + found["others"].tolist())
    faces = Faces(root, found["folders"].tolist(), found["labels"], found["files"])
    if cfp and (names := find(root, "Data/list_name.txt")):
        faces.names = _cfp_names(names, faces.folders)
    return faces


def _scan(root: Path, cfp: Path | None, people: list[str]) -> dict[str, Any]:
    files_by_folder, left_out = {}, []
    for person in progress(people, f"indexing {root.name}"):
        folder = (cfp or root) / person
        images, others = scan_tree(folder, 1)
        if not cfp and (nested := next((file for file in images if "/" in file), None)):
            # Were `root` one level too high, `train` and `test` would pass for two people.
            raise BioveilError(
                f"{folder} has images in subfolders, such as {nested}. Name the folder that "
                f"directly holds one folder of images for each person, such as {folder}."
            )
        prefix = folder.relative_to(root).as_posix()
        left_out += [f"{prefix}/{file}" for file in others]
        if images:
            files_by_folder[person] = packed(f"{prefix}/{file}" for file in images)
    if not files_by_folder:
        raise BioveilError(
            f"{root} holds no faces. Expected one folder of images for each person, CFP's "
            f"Data/Images, or train.rec. Images end in {', '.join(SUFFIXES)}."
        )
    names = {"folders": np.array(list(files_by_folder)), "others": np.array(left_out, str)}
    return names | as_arrays(files_by_folder.values())


def _cfp_names(path: Path, folders: list[str]) -> list[str]:
    """Line n of `list_name.txt` names folder n."""
    names = [" ".join(row.fields).strip(",;") for row in read_table(path, bool).rows]
    if [whole_number(folder) for folder in folders] != list(range(1, len(names) + 1)):
        raise BioveilError(
            f"{path} has {len(names)} names, but the {len(folders)} folders of Data/Images are not "
            f"numbered 1 to {len(names)}. It needs one line a folder, with no title or header."
        )
    return names
