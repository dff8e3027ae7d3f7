"""`prepare`: acquire a tree of photographs into a tree of the same shape."""

import csv
import io
import posixpath
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from bioveil import files
from bioveil._progress import progress
from bioveil.alignment import FACE_SIDE, FaceAligner, Points, is_plausible
from bioveil.datamodules.dataloaders import announce
from bioveil.datamodules.formats import images
from bioveil.datamodules.formats.image_lists import image_table
from bioveil.datamodules.formats.lists import is_list
from bioveil.datamodules.formats.paths import Finder
from bioveil.datamodules.formats.trials import PAIR_NAME
from bioveil.errors import BioveilError
from bioveil.hands import PalmCutter
from bioveil.metrics.protocols import evenly

PREPARED_FORMAT = 1
SHOWN = 120  # crops on the contact sheet
_FAILED = "failed.csv"
_SHEET_COLUMNS, _TILE, _CAPTION = 12, 112, 14

Acquirer = FaceAligner | PalmCutter


class Prepared(NamedTuple):
    photos: int
    failed: dict[str, str]  # with the reasons
    kept: int = 0  # from an earlier command
    notes: tuple[str, ...] = ()


def prepare(acquire: Acquirer, source: Path, target: Path) -> Prepared:
    """A crop that is newer than its photograph stays, so that the command resumes."""
    check_places(source, target)
    photos, others = images.scan_tree(source)
    crops = {photo: str(PurePosixPath(photo).with_suffix(".png")) for photo in photos}
    if not crops:
        raise BioveilError(f"{source} holds no images.")
    crop, count = Counter(crops.values()).most_common(1)[0]
    if count > 1:
        twins = " and ".join(photo for photo in crops if crops[photo] == crop)
        raise BioveilError(f"{twins} would both become {target / crop}. Rename one.")
    images.warn_of_left_out(source, [file for file in others if not is_list(source / file)])
    marks = [file for file in others if file.endswith("_lmk.txt") or "Fiducials/" in file]
    lists = sorted({file for file in others if is_list(source / file)} - {_FAILED, *marks})
    folders = {posixpath.dirname(photo) for photo in photos} - {""}
    announce(source, {"photos": len(photos), "folders": len(folders), "lists": len(lists)})

    claim(target, acquire, source)
    notes = _remove_others(target, set(crops.values()), acquire.size)
    left = [photo for photo in photos if not is_current(target / crops[photo], source / photo)]
    landmarks, failed = _published_landmarks(source, marks), {}
    for photo in progress(left, "preparing", unit="photo"):
        result = acquired(acquire, source / photo, landmarks.get(PurePosixPath(photo).parts[-3:]))
        if isinstance(result, str):
            failed[photo] = result
            (target / crops[photo]).unlink(missing_ok=True)  # of an earlier photo of this name
        else:
            with files.replacing(target / crops[photo]) as temporary:
                temporary.write_bytes(result)
    for file in lists:
        dropped = _carry(file, source, target, crops, failed)
        if dropped:
            notes.append(f"{target / file} leaves out {dropped} photos that were not acquired.")
    done = [photo for photo in photos if photo not in failed]
    shown = [done[index] for index in evenly(len(done), SHOWN).tolist()] if done else []
    report(target, failed, {photo: images.read_image(target / crops[photo]) for photo in shown})
    return Prepared(len(photos), failed, len(photos) - len(left), tuple(notes))


def acquired(acquire: Acquirer, path: Path, landmarks: Points | None = None) -> bytes | str:
    """The photo's crop as a PNG, or the reason that there is none."""
    try:
        photo = images.read_image(path)
    except BioveilError as error:
        return str(error)
    # Aligned copies of a set come with the landmarks of its whole photos.
    marked = landmarks is not None and photo.size != (FACE_SIDE, FACE_SIDE)
    if marked and isinstance(acquire, FaceAligner):
        crop: Image.Image | str = acquire.crop(photo, np.asarray(landmarks))
    else:
        (crop,) = acquire([photo])
    if isinstance(crop, str):
        return crop
    encoded = io.BytesIO()
    crop.save(encoded, "PNG")
    return encoded.getvalue()


def _published_landmarks(source: Path, marks: list[str]) -> dict[tuple[str, ...], Points]:
    """RFW's, and those of CFP's profiles, by the last three parts of a photo's path."""
    landmarks: dict[tuple[str, ...], Points] = {}
    for path in map(source.joinpath, marks):
        try:
            if path.name.endswith("_lmk.txt"):
                for line in filter(str.strip, path.read_text().splitlines()):
                    photo, _, *numbers = line.split()
                    key = path.name.removesuffix("_lmk.txt"), *photo.split("/")[-2:]
                    landmarks[key] = np.array(numbers, float).reshape(5, 2) @ [1, 1j]
            elif path.parent.name == "profile":  # a frontal's points cover only half of the face
                points = np.loadtxt(path, delimiter=",").reshape(30, 2) @ [1, 1j]
                eyes, mouth = [points[12:18].mean(), points[18]], [points[25], points[27::2].mean()]
                step = 1 if eyes[0].real < eyes[1].real else -1  # the near side is given first
                five = np.array([*eyes[::step], points[21], *mouth[::step]])
                landmarks[path.with_suffix(".jpg").parts[-3:]] = five
        except ValueError as error:
            raise BioveilError(f"Cannot read the landmarks in {path}. Mend or move it.") from error
    return {key: points for key, points in landmarks.items() if is_plausible(points)}


def _remove_others(target: Path, crops: Collection[str], size: int) -> list[str]:
    """Delete the crops whose photos are gone, and say so."""
    unknown = [file for file in images.scan_tree(target)[0] if file not in crops]
    removed = [file for file in unknown if file.endswith(".png")]
    removed = [file for file in removed if images.read_image(target / file).size == (size, size)]
    for file in removed:
        (target / file).unlink()
        for folder in Path(file).parents[:-1]:
            if not any((target / folder).iterdir()):
                (target / folder).rmdir()
    note = f"Removed {len(removed)} crops whose photos were deleted: {', '.join(removed[:5])}"
    return [note] if removed else []


def _carry(
    file: str, source: Path, target: Path, crops: Mapping[str, str], failed: Collection[str]
) -> int:
    """Rewrite a list for the crops, and count its lines that have none. A pair list loses none."""
    finder, text, dropped = Finder((source / file).parent), io.StringIO(), 0
    try:
        table = image_table(source / file, finder)
    except BioveilError:  # whoever uses the list is told what is wrong with it
        table = None
    if table is None or not table.rows:
        with files.replacing(target / file) as temporary:
            temporary.write_bytes((source / file).read_bytes())
        return 0
    folder, top = posixpath.dirname(file), f"{source.absolute().as_posix()}/"

    def photo_in(cell: str) -> str:
        path = finder.find(cell) if images.is_image(cell) else None
        return posixpath.normpath(posixpath.join(folder, path)).removeprefix(top) if path else ""

    writer = csv.writer(text, delimiter=table.separator, lineterminator="\n")
    for row in table.above + table.rows:
        photos = list(map(photo_in, row.cells))
        alone = sum(map(images.is_image, row.cells)) == 1 and not PAIR_NAME.search(Path(file).stem)
        if alone and any(photo in failed for photo in photos):
            dropped += 1
            continue
        writer.writerow(
            posixpath.relpath(crops[photo], folder or ".") if photo in crops else cell
            for photo, cell in zip(photos, row.cells, strict=True)
        )
    files.write_text(target / file, text.getvalue())
    return dropped


def check_places(source: Path, target: Path) -> None:
    if not source.is_dir():
        raise BioveilError(f"{source} is not a folder.")
    if target.resolve().is_relative_to(source.resolve()):
        raise BioveilError(
            f"{target} lies in {source}, so crops would pass for photos. Put it beside."
        )
    if source.resolve().is_relative_to(target.resolve()):
        raise BioveilError(f"{source} lies in {target}, among the crops. Put it beside.")


def claim(target: Path, acquire: Acquirer, source: Path, records: bool = False) -> None:
    """Record how the folder's crops are made, or hold this command to what was recorded."""
    record = target / "prepared.json"
    content = {"format": PREPARED_FORMAT, "method": type(acquire).__name__, "size": acquire.size}
    content |= {"source": str(source.resolve()), "records": records}
    if not record.exists():
        if any(target.glob("[!.]*")):
            raise BioveilError(
                f"{target} holds files that `prepare` did not write. Choose another."
            )
        files.write_json(record, content | {"first pixel": FaceAligner.first_pixel})
    saved = {"records": False, "first pixel": 0} | files.read_json(record, PREPARED_FORMAT)
    for key, value in content.items():
        if saved.get(key) != value:
            raise BioveilError(
                f"{target} was prepared with {key} {saved.get(key)}. Choose another folder."
            )
    if isinstance(acquire, FaceAligner):
        acquire.first_pixel = saved["first pixel"]


def is_current(crop: Path, photo: Path) -> bool:
    # ctime, since a copy or a rename keeps the time of an older photograph.
    return crop.exists() and photo.exists() and crop.stat().st_mtime_ns > photo.stat().st_ctime_ns


def report(target: Path, failed: dict[str, str], shown: dict[str, Image.Image]) -> None:
    """Write the failures and the contact sheet."""
    files.write_csv(target / _FAILED, {"photo": list(failed), "reason": list(failed.values())})
    rows = max(1, -(-len(shown) // _SHEET_COLUMNS))
    sheet = Image.new("RGB", (_SHEET_COLUMNS * _TILE, rows * (_TILE + _CAPTION)), "white")
    for place, (file, crop) in enumerate(shown.items()):
        row, column = divmod(place, _SHEET_COLUMNS)
        tile = Image.new("RGB", (_TILE, _TILE + _CAPTION), "white")
        tile.paste(crop.resize((_TILE, _TILE)))
        name = str(PurePosixPath(file).with_suffix(""))[-19:]
        ImageDraw.Draw(tile).text((1, _TILE), name.encode("ascii", "replace").decode(), "black")
        sheet.paste(tile, (column * _TILE, row * (_TILE + _CAPTION)))
    encoded = io.BytesIO()  # given a file, Pillow's JPEG writer misses a short write to a full disk
    sheet.save(encoded, "JPEG", quality=90)
    with files.replacing(target / images.CONTACT_SHEET) as temporary:
        temporary.write_bytes(encoded.getvalue())
