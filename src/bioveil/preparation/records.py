"""`prepare --records`: acquire a folder for each person into one RecordIO file.

People are taken in blocks, each written whole, so that the work resumes and can be shared out.
"""

import shutil
from pathlib import Path

import numpy as np

from bioveil import files
from bioveil._progress import progress
from bioveil.datamodules.formats import insightface
from bioveil.datamodules.formats.images import decode, list_folder
from bioveil.errors import BioveilError
from bioveil.metrics.protocols import evenly
from bioveil.preparation import folders

BLOCK_FORMAT = 1
_BLOCK = 20  # people


def plan(source: Path, target: Path) -> list[list[str]]:
    """The people of each block."""
    folders.check_places(source, target)
    if (target / "train.rec").exists():
        raise BioveilError(f"{target} has its train.rec already. Choose another folder.")
    people = list_folder(source)[1]
    if not people:
        raise BioveilError(f"--records needs one folder for each person, and {source} has none.")
    return [people[start : start + _BLOCK] for start in range(0, len(people), _BLOCK)]


def prepare(
    acquire: folders.Acquirer, source: Path, target: Path, part: int = 0, parts: int = 1
) -> list[Path]:
    """Write every `parts`-th block that is missing or whose photos have changed."""
    blocks = list(enumerate(plan(source, target)))[part::parts]
    folders.claim(target, acquire, source, records=True)
    paths = [target / f".blocks/{number}.npz" for number, _ in blocks]
    for (_, people), path in zip(progress(blocks, "preparing", unit="block"), paths, strict=True):
        photos = [f"{name}/{file}" for name in people for file in list_folder(source / name)[0]]
        current = all(folders.is_current(path, source / file) for file in photos) and path.exists()
        if not current or files.read_arrays(path, BLOCK_FORMAT)["photos"].tolist() != photos:
            _write_block(acquire, source, photos, path)
    return paths


def _write_block(acquire: folders.Acquirer, source: Path, photos: list[str], path: Path) -> None:
    results = [folders.acquired(acquire, source / photo) for photo in photos]
    crops = [b"" if isinstance(result, str) else result for result in results]
    arrays = {
        "photos": np.array(photos, str),
        "reasons": np.array([result if isinstance(result, str) else "" for result in results], str),
        "ends": np.cumsum([0, *map(len, crops)]),
        "crops": np.frombuffer(b"".join(crops), np.uint8),
    }
    files.write_arrays(path, {"format": BLOCK_FORMAT, **arrays})


def join(blocks: list[Path], target: Path) -> folders.Prepared:
    photos, failed, shown = 0, dict[str, str](), {}
    with insightface.writing(target / "train.rec") as add:
        for path in progress(blocks, "joining", unit="block"):
            block, crops = files.read_arrays(path, BLOCK_FORMAT), {}
            content, ends = block["crops"].tobytes(), block["ends"]
            for n, photo in enumerate(block["photos"].tolist()):
                if block["reasons"][n]:
                    failed[photo] = str(block["reasons"][n])
                else:
                    crops[photo] = content[ends[n] : ends[n + 1]]
                    add(photo.partition("/")[0], crops[photo])
            photos, names = photos + len(ends) - 1, list(crops)
            for n in evenly(len(names), -(-folders.SHOWN // len(blocks))).tolist() if names else []:
                shown[names[n]] = decode(crops[names[n]], names[n])
        folders.report(target, failed, dict(list(shown.items())[: folders.SHOWN]))
        if not shown:
            raise BioveilError(f"No photo was acquired. See failed.csv in {target}.")
    shutil.rmtree(target / ".blocks")
    return folders.Prepared(photos, failed)
