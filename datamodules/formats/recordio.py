"""insightface's RecordIO training sets, by random access and without MXNet.

A record is a magic number, a word of 3 continuation bits and 29 of length, and a payload padded to
four bytes. A payload is a header, `flag` further labels, and an encoded image.
"""

import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from bioveil import files
from bioveil._progress import progress
from bioveil.datamodules.formats import index_cache
from bioveil.datamodules.formats.image_set import Faces
from bioveil.errors import BioveilError

PEOPLE_FORMAT = 1
_PEOPLE = ".people.json"  # beside a file that `prepare` wrote: the folder of each class
MAX_RECORD_BYTES = 16 << 20
MAX_INDEX_BYTES = 2 << 30
_MAGIC = struct.pack("<I", 0xCED7230A)
_HEADER = struct.Struct("<IfQQ")  # flag, label, and two ids
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


class RecordFaces(Faces):
    """An image's file name is its key. Each read opens the file, so workers share no position."""

    def __init__(self, path: Path) -> None:
        index = path.with_suffix(".IDX" if path.suffix.isupper() else ".idx")
        if not index.is_file():
            raise BioveilError(f"{path} needs its index, {index}, which does not exist.")
        self._sources = path, index
        arrays = index_cache.cached(path, "index", self._sources, lambda: _scan(path, index))
        self._keys, self._offsets = arrays["keys"], arrays["offsets"]
        classes, labels = np.unique(arrays["labels"], return_inverse=True)
        folders = [str(number) for number in classes.tolist()]
        if named := path.with_suffix(_PEOPLE).exists():
            folders = files.read_json(path.with_suffix(_PEOPLE), PEOPLE_FORMAT)["people"]
            if classes.tolist() != list(range(len(folders))):
                raise BioveilError(
                    f"{path.with_suffix(_PEOPLE)} is not of {path}. Copy both again."
                )
        super().__init__(path, folders, labels, self._keys.astype(f"S{len(str(self._keys[-1]))}"))
        if not named:  # class 7 of one file is not class 7 of another, and no overlap
            self.names = [f"rec{path.stat().st_size}n{folder}" for folder in folders]

    def place(self, index: int) -> str:
        return f"record {self.file(index)} of {self.root}"

    def digests(self) -> NDArray[np.uint64]:
        part = xxhash.xxh3_64_hexdigest(self._files.tobytes())
        arrays = index_cache.cached(
            self.root,
            part,
            self._sources,
            lambda: {"digests": index_cache.read_digests(self.content, len(self))},
        )
        return np.asarray(arrays["digests"])

    def content(self, index: int) -> bytes:
        offset = self._offsets[np.searchsorted(self._keys, int(self.file(index)))]
        with self.root.open("rb") as file:
            try:
                return _split(_payload(file, int(offset)))[1]
            except ValueError as error:
                raise BioveilError(f"{self.place(index)} {error}. {_REMEDY}") from error


_REMEDY = "The file or its .idx is damaged or incomplete: copy both again."


@contextmanager
def writing(path: Path) -> Iterator[Callable[[str, bytes], None]]:
    """Yields what adds a person's encoded image. The .rec appears last, and only whole."""
    people, offsets = dict[str, int](), list[int]()
    with files.replacing(path) as temporary, temporary.open("wb") as file:

        def add(person: str, image: bytes) -> None:
            label = people.setdefault(person, len(people))
            payload = _HEADER.pack(0, label, len(offsets), 0) + image
            offsets.append(file.tell())
            file.write(
                _MAGIC + struct.pack("<I", len(payload)) + payload + bytes(-len(payload) % 4)
            )

        yield add
        index = "".join(f"{key}\t{offset}\n" for key, offset in enumerate(offsets))
        files.write_text(path.with_suffix(".idx"), index)
        files.write_json(
            path.with_suffix(_PEOPLE), {"format": PEOPLE_FORMAT, "people": list(people)}
        )


def _scan(path: Path, index: Path) -> dict[str, NDArray[np.int64]]:
    keys, offsets = _read_index(index)
    labels, key, size = np.empty(len(keys), np.int64), keys[0], path.stat().st_size
    try:
        with path.open("rb", buffering=0) as file:
            key = keys[offsets.argmax()]
            _payload(file, int(offsets.max()))
            if file.tell() < size:
                raise ValueError(
                    f"is the last in {index.name}, but {size - file.tell()} bytes follow"
                )
            key = keys[0]
            first, image = _split(_payload(file, int(offsets[0])))
            if key == 0 and not image:  # a header, which says where the images end
                end = _whole(first)
                if end < 2 or end > len(keys) or keys[end - 1] != end - 1:
                    raise ValueError(f"promises {end - 1} images, which {index.name} lacks")
                keys, offsets, labels = keys[1:end], offsets[1:end], labels[1:end]
            for place in progress(range(len(keys)), f"indexing {path.name}"):
                key = keys[place]
                labels[place] = _whole(
                    _split(_payload(file, int(offsets[place]), head=True), True)[0]
                )
    except ValueError as error:
        raise BioveilError(f"Record {key} of {path} {error}. {_REMEDY}") from error
    return {"keys": keys, "offsets": offsets, "labels": labels}


def _read_index(path: Path) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Keys in rising order, and their offsets."""
    if path.stat().st_size > MAX_INDEX_BYTES:
        raise BioveilError(f"{path} is over {MAX_INDEX_BYTES >> 30} GiB, the limit for an index.")
    try:
        with warnings.catch_warnings(action="ignore"):  # of an empty file
            table = np.loadtxt(path, np.int64, ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise BioveilError(
            f"{path} must have a key, a tab and an offset on each line: {error}"
        ) from error
    if table.shape[1] != 2 or table.min() < 0 or any(len(np.unique(c)) < len(c) for c in table.T):
        raise BioveilError(f"{path} must list distinct keys, each with an offset of its own.")
    keys, offsets = table[table[:, 0].argsort()].T
    return keys.copy(), offsets.copy()


def _payload(file: BinaryIO, offset: int, head: bool = False) -> bytes:
    """With `head`, only as much as holds the first label."""
    file.seek(min(offset, 1 << 42))
    parts: list[bytes] = []
    total = 0
    while True:
        start = file.read(8)
        if len(start) < 8:
            raise ValueError("lies past the file's end")
        kind, length = divmod(int.from_bytes(start[4:], "little"), 1 << 29)
        if start[:4] != _MAGIC or kind not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
            raise ValueError("does not start as a record does")
        if (total := total + length + 4) > MAX_RECORD_BYTES:
            raise ValueError(f"is over {MAX_RECORD_BYTES >> 20} MiB, the limit for a record")
        if head and kind == _WHOLE:
            return file.read(min(length, _HEADER.size + 4))
        parts.append(file.read(length + -length % 4)[:length])
        if len(parts[-1]) < length:
            raise ValueError("is cut off by the file's end")
        if kind in (_WHOLE, _LAST):
            return _MAGIC.join(parts)  # a writer splits a payload where it holds the magic


def _split(payload: bytes, head: bool = False) -> tuple[float, bytes]:
    """The first label, and the image."""
    if len(payload) < _HEADER.size:
        raise ValueError("is too short for its header")
    flag, label, *_ = _HEADER.unpack_from(payload)
    start = _HEADER.size + 4 * (min(flag, 1) if head else flag)
    if len(payload) < start:
        raise ValueError("is too short for its labels")
    return struct.unpack_from("<f", payload, _HEADER.size)[0] if flag else label, payload[start:]


def _whole(label: float) -> int:
    if not (0 <= label < 1 << 31 and label.is_integer()):
        raise ValueError(f"has the label {label}, which is no class number")
    return int(label)
