"""`prepare`: acquire a tree of photographs into a tree of the same shape."""

import errno
import io
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from PIL import Image, ImageDraw

from bioveil import files
from bioveil._progress import progress
from bioveil.alignment import Acquirer, FaceAligner
from bioveil.datamodules.announcement import announce
from bioveil.datamodules.formats.images import (
    CONTACT_SHEET,
    read_image,
    scan_tree,
    warn_of_left_out,
)
from bioveil.datamodules.formats.lists import is_list
from bioveil.errors import BioveilError
from bioveil.metrics.protocols import evenly
from bioveil.preparation.carried_lists import carry

PREPARED_FORMAT = 1
_FAILED = "failed.csv"
_BATCH, _BATCH_PIXELS = 16, 1 << 26
SHOWN = 120  # crops on the contact sheet
_SHEET_COLUMNS, _TILE, _CAPTION = 12, 112, 14


class Prepared(NamedTuple):
    photos: int
    kept: int  # from an earlier command
    failed: dict[str, str]


def prepare(acquire: Acquirer, source: Path, target: Path) -> Prepared:
    """A crop that is newer than its photograph stays, so that the command resumes."""
    crops, lists = _plan(source, target)
    folders = {file.rpartition("/")[0] for file in crops} - {""}
    announce(source, {"photos": len(crops), "folders": len(folders), "lists": len(lists)})
    try:
        return _write(acquire, source, target, crops, lists)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise BioveilError(
            f"Cannot write to {target}: {error.strerror}. The crops so far are kept: make room, "
            "and repeat the command."
        ) from error


def _write(
    acquire: Acquirer, source: Path, target: Path, crops: dict[str, Path], lists: list[str]
) -> Prepared:
    claim(target, acquire, source)
    left = [file for file, crop in crops.items() if not is_current(crop, source / file)]
    failed: dict[str, str] = {}
    for name, result in progress(acquired(acquire, source, left), "preparing", len(left), "photo"):
        if isinstance(result, str):
            failed[name] = result
        else:
            with files.replacing(crops[name]) as temporary:
                result.save(temporary, "PNG")
    for file in failed:
        crops[file].unlink(missing_ok=True)  # of the photograph that had this name before
    relative = {file: crop.relative_to(target).as_posix() for file, crop in crops.items()}
    for file in lists:
        if dropped := carry(file, source, target, relative, failed):
            message = f"{target / file} leaves out {dropped} photos that were not acquired."
            warnings.warn(message, stacklevel=2)
    done = [file for file in crops if file not in failed]
    shown = [done[index] for index in evenly(len(done), SHOWN).tolist()] if done else []
    report(target, failed, {file: read_image(crops[file]) for file in shown})
    return Prepared(len(crops), len(crops) - len(left), failed)


def acquired(
    acquire: Acquirer, source: Path, photos: list[str]
) -> Iterator[tuple[str, Image.Image | str]]:
    """Each photo with its crop, or the reason that there is none."""
    batch: dict[str, Image.Image] = {}
    for file in photos:
        try:
            batch[file] = read_image(source / file)
        except BioveilError as error:
            yield file, str(error)
        pixels = sum(photo.width * photo.height for photo in batch.values())
        if len(batch) == _BATCH or pixels > _BATCH_PIXELS or file == photos[-1]:
            yield from zip(batch, acquire(list(batch.values())), strict=True)
            batch.clear()


def check_places(source: Path, target: Path) -> None:
    if not source.is_dir():
        raise BioveilError(f"{source} is not a folder.")
    if target.resolve().is_relative_to(source.resolve()):
        raise BioveilError(
            f"{target} lies in {source}, so crops would pass for photos. Put it beside."
        )


def _plan(source: Path, target: Path) -> tuple[dict[str, Path], list[str]]:
    """Each photo's crop, and the lists to carry along."""
    check_places(source, target)
    photos, others = scan_tree(source)
    warn_of_left_out(source, [file for file in others if not is_list(source / file)])
    crops = {file: target / PurePosixPath(file).with_suffix(".png") for file in photos}
    if not crops:
        raise BioveilError(f"{source} holds no images.")
    crop, count = Counter(crops.values()).most_common(1)[0]
    if count > 1:
        twins = " and ".join(file for file in crops if crops[file] == crop)
        raise BioveilError(f"{twins} would both become {crop}. Rename one.")
    return crops, [file for file in others if is_list(source / file) and file != _FAILED]


def claim(target: Path, acquire: Acquirer, source: Path, records: bool = False) -> None:
    """All crops of a folder are made alike."""
    record = target / "prepared.json"
    content = {"format": PREPARED_FORMAT, "method": type(acquire).__name__, "size": acquire.size}
    content |= {"source": str(source.resolve()), "records": records}
    if isinstance(acquire, FaceAligner):
        content["first pixel"] = acquire.first_pixel
    if record.exists():
        saved = {"records": False, "first pixel": 0} | files.read_json(record, PREPARED_FORMAT)
        if isinstance(acquire, FaceAligner) and saved["first pixel"] != acquire.first_pixel:
            acquire.first_pixel = content["first pixel"] = saved["first pixel"]
            warnings.warn(
                f"{target} was begun by release 0.1.0, whose crops are a pixel off. The rest will "
                "match them. For exact crops, prepare into a new folder.",
                stacklevel=2,
            )
        if other := [
            f"{key} {saved.get(key)}" for key in content if saved.get(key) != content[key]
        ]:
            raise BioveilError(f"{target} was prepared with {other[0]}. Choose another folder.")
        return
    if target.exists() and any(target.glob("[!.]*")):
        raise BioveilError(f"{target} holds files that `prepare` did not write. Choose another.")
    files.write_json(record, content)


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
    # Given a file, Pillow's JPEG writer misses a short write to a full disk.
    sheet.save(encoded := io.BytesIO(), "JPEG", quality=90)
    with files.replacing(target / CONTACT_SHEET) as temporary:
        temporary.write_bytes(encoded.getvalue())
