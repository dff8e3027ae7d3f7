"""Index a face set in any layout. Names of folders and lists match in any letter case."""

import hashlib
import itertools
import os
import shlex
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import sparse

from bioveil._progress import progress
from bioveil.alignment import FACE_POINTS, FACE_SIDE, are_whole_photos, crop, shrunk
from bioveil.datamodules.formats import images, index_cache, pair_lists
from bioveil.datamodules.formats.image_lists import LabelColumn, carried_names, read_entries
from bioveil.datamodules.formats.image_set import Faces, as_arrays, packed
from bioveil.datamodules.formats.images import Finder, find, scan_folder
from bioveil.datamodules.formats.insightface import BinFaces, RecordFaces
from bioveil.datamodules.formats.lists import is_list, read_numbers, read_table
from bioveil.errors import BioveilError
from bioveil.metrics.protocols import Templates
from bioveil.names import is_code, whole_number

_SAMPLED_IMAGES = 8
# IJB-B and IJB-C, as insightface distributes them, have these in `meta`.
LISTS = "_name_5pts_score.txt", "_face_tid_mid.txt", "_template_pair_label.txt"
# Images and pairs. Nothing else would show that a list was cut off at the end of a line.
_OFFICIAL = {"ijbb": (227_630, 8_010_270), "ijbc": (469_375, 15_658_489)}


def index_faces(path: Path, label_column: LabelColumn = None) -> Faces:
    """A .rec, a .bin, a list of images or of pairs, or a folder in any of the layouts.

    `label_column` names the column of an image list that says who is in each image.
    """
    if is_list(path):
        if path.name.lower() in ("pairs_calfw.txt", "pairs_cplfw.txt"):
            return _index_crossed(path.parent)
        if pair_lists.holds_pairs(path):
            return pair_lists.PairedFaces(path.parent, [path])
        return _index_list(path, label_column)
    if path.suffix.lower() == ".bin" and path.is_file():
        return BinFaces(path)
    records = find(path, "train.rec") if path.is_dir() else path
    if records and records.suffix.lower() == ".rec":
        return RecordFaces(records)
    if not path.is_dir():
        raise BioveilError(f"{path} is not a folder, .rec, .bin or list (.csv, .tsv, .txt, .lst).")
    if ijb_names(path):
        return TemplateFaces(path)
    if pair_lists.crossed_list(path):
        return _index_crossed(path)
    lists = pair_lists.defining_lists(path)
    return pair_lists.PairedFaces(path, lists) if lists else _index_folders(path)


def require_crops(faces: Faces) -> Faces:
    """Refuse whole photos, on which every rate would be wrong."""
    if isinstance(faces, TemplateFaces | BinFaces):
        return faces
    tried = filter(faces.is_readable, range(0, len(faces), len(faces) // _SAMPLED_IMAGES + 1))
    # Shrunk at once, since a photo can take 200 MB.
    if are_whole_photos([shrunk(faces.image(index), 640) for index in tried]):
        places = shlex.join([str(faces.root), f"{faces.root.resolve()}-aligned"])
        raise BioveilError(
            f"{faces.root} holds whole photos, and a model needs aligned crops of the faces. Make "
            f"them with `bioveil prepare faces {places}`, and use that folder."
        )
    return faces


def _index_list(path: Path, label_column: LabelColumn) -> Faces:
    entries = read_entries(path, label_column=label_column)
    files_by_label: dict[str, list[str]] = {}
    for entry in entries:
        files_by_label.setdefault(entry.label, []).append(entry.file)
    faces = Faces.grouped(path.parent, files_by_label)
    faces.listed = True
    if not any(map(is_code, faces.folders)):
        return faces
    carried = carried_names([entry.file for entry in entries], [entry.label for entry in entries])
    list_code = faces.fingerprint()[:8]
    for identity, label in enumerate(faces.folders):
        name, number = carried.get(label, label), whole_number(label)
        if number is not None and whole_number(name) == number:
            # Class 7 of one list is not class 7 of another, unless it is the very same folder.
            folder = (path.parent / files_by_label[label][0]).parent
            place = os.fsencode(folder.resolve()) if label in carried else b""
            name = f"list{hashlib.sha256(place).hexdigest()[:8] if place else list_code}n{number}"
        if number is not None or (is_code(label) and not is_code(name)):
            faces.names[identity] = name
    return faces


def _index_crossed(root: Path) -> Faces:
    """Images named `person_number`, in any folder. The downloads also hold unaligned copies."""
    aligned = find(root, "aligned images") or find(root, "aligned_images")
    prefix = f"{aligned.name}/" if aligned else ""
    by_stem, files_by_person = dict[str, str](), dict[str, list[str]]()
    for file in images.list_tree(aligned or root):
        twin = by_stem.setdefault(Path(file).stem.casefold(), file)
        if twin != file:
            raise BioveilError(f"{root} has both {twin} and {file}. Keep the aligned one.")
        files_by_person.setdefault(Path(file).stem.rpartition("_")[0], []).append(prefix + file)
    if not files_by_person:
        raise BioveilError(f"{root} has a pair list and no images. Put them in `aligned images`.")
    return Faces.grouped(root, files_by_person)


def _index_folders(root: Path) -> Faces:
    """`root/person/image`, or CFP's `root/Data/Images/person/pose/image`."""
    cfp = find(root, "Data/Images")
    loose, people, others = scan_folder(cfp or root)
    watched = [(cfp or root) / person for person in people]
    watched += sorted(cfp.glob("*/*")) if cfp else []
    arrays = index_cache.cached(root, "index", watched, lambda: _scan(root, cfp, people))
    if loose:
        message = f"{len(loose)} images directly in {root} belong to no person and are left out."
        warnings.warn(message, stacklevel=2)
    images.warn_of_left_out(root, others + arrays["others"].tolist())
    faces = Faces(root, arrays["folders"].tolist(), arrays["labels"], arrays["files"])
    names = find(root, "Data/list_name.txt")
    if cfp and names:
        faces.names = _cfp_names(names, faces.folders)
    return faces


def _scan(root: Path, cfp: Path | None, people: list[str]) -> dict[str, Any]:
    files_by_folder, left_out = {}, []
    for person in progress(people, f"indexing {root.name}"):
        folder = (cfp or root) / person
        shots, others = images.scan_tree(folder, 1)
        nested = [file for file in shots if "/" in file]
        if nested and not cfp:
            # Were `root` one level too high, `train` and `test` would pass for two people.
            raise BioveilError(
                f"{folder} has images in subfolders, such as {nested[0]}. Name the folder that "
                f"directly holds one folder of images for each person, such as {folder}."
            )
        prefix = folder.relative_to(root).as_posix()
        left_out += [f"{prefix}/{file}" for file in others]
        if shots:
            files_by_folder[person] = packed(f"{prefix}/{file}" for file in shots)
    if not files_by_folder:
        raise BioveilError(
            f"{root} holds no faces. Expected one folder of images for each person, CFP's "
            f"Data/Images, or train.rec. Images end in {', '.join(images.SUFFIXES)}."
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


def ijb_names(root: Path) -> list[str]:
    """What the lists in `meta` start with, such as `ijbc`. Empty for any other layout."""
    meta = find(root, "meta")
    files = [name.lower() for name in scan_folder(meta).others] if meta and meta.is_dir() else []
    return sorted({f.removesuffix(end) for f in files for end in LISTS if f.endswith(end)})


class TemplateFaces(Faces):
    """IJB's images. Each is aligned by its listed landmarks as it is read."""

    labelled = False

    def __init__(self, root: Path) -> None:
        name, *others = ijb_names(root)
        if others:
            raise BioveilError(f"{root}/meta has lists of {name} and {others[0]}. Keep one set's.")
        lists = [f"meta/{name}{end}" for end in LISTS]
        faces, media, pairs = (find(root, file) or root / file for file in lists)
        listed = read_numbers(faces, 11, "an image, x and y of five landmarks, and a score", True)
        placed = read_numbers(media, 2, "an image, its template and its medium", True)
        # insightface joins the two lists by line, whatever images they name.
        for image, other in itertools.zip_longest(listed["file"], placed["file"], fillvalue="none"):
            if image != other:
                raise _damaged(faces, f"{image} where {media.name} has {other}")
        scores, points = listed["numbers"][:, -1], listed["numbers"][:, :-1]
        self._points = points[:, ::2] + 1j * points[:, 1::2]
        usable = (scores >= 0) & (scores <= 1) & (self._points != self._points[:, :1]).any(1)
        wrong = listed["file"][~(usable & np.isfinite(points).all(1))]
        if len(wrong):
            raise _damaged(faces, f"{wrong[0]} without distinct landmarks or a score from 0 to 1")
        folder = find(root, "loose_crop") or root / "loose_crop"
        stored = list(map(Finder(folder).find, listed["file"]))
        if None in stored:  # which should show now, and not after hours of embedding
            count, first = stored.count(None), listed["file"][stored.index(None)]
            raise BioveilError(f"{folder} lacks {count:,} of its images, as {first}. Restore them.")
        files = packed(os.path.join(folder.name, file or "") for file in stored)  # noqa: PTH118
        super().__init__(root, [], np.zeros(len(files), np.int64), files)
        self.templates = _templates(placed["numbers"], scores, media, pairs)
        official = _OFFICIAL.get(name)
        if official not in (None, (len(self), len(self.templates.mated))):
            self.flags = ("not {}'s {:,} images and {:,} pairs".format(name, *official),)

    def image(self, index: int) -> Image.Image:
        # Not smoothed, since insightface's published rates come from crops that are not.
        return crop(super().image(index), self._points[index], FACE_POINTS, FACE_SIDE, smooth=False)

    def fingerprint(self) -> str:
        parts = super().fingerprint().encode() + self._points.astype("<c16").tobytes()
        return hashlib.sha256(parts).hexdigest()[:16]


def _templates(placed: NDArray[Any], scores: NDArray[Any], media: Path, path: Path) -> Templates:
    """`placed` is each image's template and medium. A medium counts once in each template."""
    whole = np.isfinite(placed) & (placed == placed.round())
    if not whole.all():
        raise _damaged(media, f"{placed[~whole][0]} for a template or medium")
    numbers, of_images = np.unique(placed[:, 0], return_inverse=True)
    _, medium, frames = np.unique(placed, axis=0, return_inverse=True, return_counts=True)
    listed = read_numbers(path, 3, "two templates, and 1 for one person or 0 for two")["numbers"]

    def check(right: NDArray[np.bool_], problem: str) -> None:
        if not right.all():
            line = " ".join(f"{number:.15g}" for number in listed[right.argmin()])
            raise _damaged(path, f"the pair `{line}`, {problem}")

    pairs, mated = np.empty((len(listed), 2), np.int32), listed[:, 2] == 1
    check(mated | (listed[:, 2] == 0), "whose label is neither 1 nor 0")
    for side in 0, 1:
        pairs[:, side] = np.searchsorted(numbers[:-1], listed[:, side])
        check(numbers[pairs[:, side]] == listed[:, side], f"and {media.name} lacks its template")
    check(pairs[:, 0] != pairs[:, 1], "which compares a template with itself")
    if mated.all() or not mated.any():
        raise _damaged(path, "one kind of pair, and needs both mated and non-mated")
    # The lists name no people, but the mated pairs join each person's templates.
    links = sparse.coo_array((mated[mated], pairs[mated].T), (len(numbers),) * 2)
    people = sparse.csgraph.connected_components(links, directed=False)[1]
    same = people[pairs[:, 0]] == people[pairs[:, 1]]
    check(same == mated, "though its mated pairs make these two templates one person's")
    parts = of_images, scores / frames[medium.ravel()], people, pairs, mated
    return Templates(*map(torch.from_numpy, parts))


def _damaged(path: Path, content: str) -> BioveilError:
    return BioveilError(f"{path} has {content}. Restore the original lists.")
