"""insightface's two binary formats: RecordIO training sets and `.bin` verification files.

A record is a magic number, a word of 3 continuation bits and 29 of length, and a payload padded to
four bytes. A payload is a header, `flag` further labels, and an encoded image.

A `.bin` is a pickle of 2P encoded images and P booleans. Nothing that it names is imported or
called. The few names that real files use get stand-ins that only hand on bytes.
"""

import io
import pickle
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np
from numpy.typing import NDArray

from bioveil import files
from bioveil._progress import progress
from bioveil.datamodules.formats import index_cache
from bioveil.datamodules.formats.image_set import Faces, packed
from bioveil.errors import BioveilError

PEOPLE_FORMAT = 1
_PEOPLE = ".people.json"  # beside a file that `prepare` wrote: the folder of each class
MAX_RECORD_BYTES = 16 << 20
MAX_INDEX_BYTES = MAX_BIN_BYTES = 2 << 30
_MAGIC = struct.pack("<I", 0xCED7230A)
_HEADER = struct.Struct("<IfQQ")  # flag, label, and two ids
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_REMEDY = "The file or its .idx is damaged or incomplete: copy both again."


class RecordFaces(Faces):
    """An image's file name is its key. Each read opens the file, so workers share no position."""

    def __init__(self, path: Path) -> None:
        index = path.with_suffix(".IDX" if path.suffix.isupper() else ".idx")
        if not index.is_file():
            raise BioveilError(f"{path} needs its index, {index}, which does not exist.")
        self.sources = path, index
        arrays = index_cache.cached(path, "index", self.sources, lambda: _scan(path, index))
        self._keys, self._offsets = arrays["keys"], arrays["offsets"]
        classes, labels = np.unique(arrays["labels"], return_inverse=True)
        folders = [str(number) for number in classes.tolist()]
        people = path.with_suffix(_PEOPLE)
        if people.exists():
            folders = files.read_json(people, PEOPLE_FORMAT)["people"]
            if classes.tolist() != list(range(len(folders))):
                raise BioveilError(f"{people} is not of {path}. Copy both again.")
        super().__init__(path, folders, labels, self._keys.astype(f"S{len(str(self._keys[-1]))}"))
        if not people.exists():  # class 7 of one file is not class 7 of another, and no overlap
            self.names = [f"rec{path.stat().st_size}n{folder}" for folder in folders]

    def place(self, index: int) -> str:
        return f"record {self.file(index)} of {self.root}"

    def content(self, index: int) -> bytes:
        offset = self._offsets[np.searchsorted(self._keys, int(self.file(index)))]
        with self.root.open("rb") as file:
            return _record(file, int(offset), self.place(index))[1]


@contextmanager
def writing(path: Path) -> Iterator[Callable[[str, bytes], None]]:
    """Yields what adds a person's encoded image. The .rec appears last, and only whole."""
    people, offsets = dict[str, int](), list[int]()
    with files.replacing(path) as temporary, temporary.open("wb") as file:

        def add(person: str, image: bytes) -> None:
            label = people.setdefault(person, len(people))
            payload = _HEADER.pack(0, label, len(offsets), 0) + image
            offsets.append(file.tell())
            padding = bytes(-len(payload) % 4)
            file.write(_MAGIC + struct.pack("<I", len(payload)) + payload + padding)

        yield add
        index = "".join(f"{key}\t{offset}\n" for key, offset in enumerate(offsets))
        files.write_text(path.with_suffix(".idx"), index)
        files.write_json(path.with_suffix(_PEOPLE), {"format": PEOPLE_FORMAT, "people": [*people]})


def _scan(path: Path, index: Path) -> dict[str, NDArray[np.int64]]:
    keys, offsets = _read_index(index)
    with path.open("rb") as file:
        _record(file, int(offsets.max()), f"the last record of {path}")
        if file.read(1):
            raise BioveilError(f"{path} goes on after the last record in {index.name}. {_REMEDY}")
        end, image = _record(file, int(offsets[0]), f"the first record of {path}")
        if keys[0] == 0 and not image:  # a header, whose label says where the images end
            if end < 2 or end > len(keys) or keys[end - 1] != end - 1:
                raise BioveilError(f"{index} lacks some of the {end - 1} images. {_REMEDY}")
            keys, offsets = keys[1:end], offsets[1:end]
        places = progress(range(len(keys)), f"indexing {path.name}")
        labels = (_record(file, int(offsets[n]), f"record {keys[n]} of {path}")[0] for n in places)
        return {"keys": keys, "offsets": offsets, "labels": np.fromiter(labels, np.int64)}


def _read_index(path: Path) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Keys in rising order, and their offsets."""
    if path.stat().st_size > MAX_INDEX_BYTES:
        raise BioveilError(f"{path} is over {MAX_INDEX_BYTES >> 30} GiB, the limit for an index.")
    try:
        with warnings.catch_warnings(action="ignore"):  # of an empty file
            table = np.loadtxt(path, np.int64, ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise BioveilError(f"{path} must have a key and an offset a line: {error}") from error
    if table.shape[1] != 2 or table.min() < 0 or any(len(np.unique(c)) < len(c) for c in table.T):
        raise BioveilError(f"{path} must list distinct keys, each with an offset of its own.")
    keys, offsets = table[table[:, 0].argsort()].T.copy()
    return keys, offsets


def _record(file: BinaryIO, offset: int, place: str) -> tuple[int, bytes]:
    """The first label, and the image."""
    file.seek(min(offset, 1 << 42))
    parts, total, kind = list[bytes](), 0, _FIRST
    while kind in (_FIRST, _MIDDLE):
        start = file.read(8)
        kind, length = divmod(int.from_bytes(start[4:], "little"), 1 << 29)
        if start[:4] != _MAGIC or kind not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
            raise BioveilError(f"Cannot find {place}. {_REMEDY}")
        total += length + 4
        if total > MAX_RECORD_BYTES:
            raise BioveilError(f"Cannot read {place}: it is over {MAX_RECORD_BYTES >> 20} MiB.")
        parts.append(file.read(length + -length % 4)[:length])
    payload = _MAGIC.join(parts)  # a writer splits a payload where it holds the magic
    flag, label, *_ = _HEADER.unpack_from(payload.ljust(_HEADER.size))
    if len(start) < 8 or len(payload) < max(total - 4, _HEADER.size + 4 * flag):
        raise BioveilError(f"Cannot read {place}: it is cut short. {_REMEDY}")
    if flag:
        (label,) = struct.unpack_from("<f", payload, _HEADER.size)
    if not (0 <= label < 1 << 31 and label.is_integer()):
        raise BioveilError(f"The label {label} in {place} is no class number. {_REMEDY}")
    return int(label), payload[_HEADER.size + 4 * flag :]


class _Array:
    """In place of a numpy array or dtype."""

    content = b""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[object, ...]) -> None:
        if isinstance(state[-1], bytes):
            self.content = state[-1]


def _first(content: bytes = b"", *_: object) -> bytes:
    """In place of bytes, bytearray, _codecs.encode and numpy's _frombuffer."""
    return content.encode("latin-1") if isinstance(content, str) else content


def _scalar(_dtype: object, content: bytes) -> int:
    return int.from_bytes(content[:8], "little")


_ALLOWED: dict[str, Any] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _first,
    "_codecs.encode": _first,
    **{f"{m}.{n}": _first for m in ("builtins", "__builtin__") for n in ("bytes", "bytearray")},
}
_UNUSED = "DICT EMPTY_DICT SETITEM SETITEMS EMPTY_SET FROZENSET ADDITEMS LONG LONG4 EXT1 EXT2 EXT4"


# The Python one, because the C one allocates whatever a damaged length or memo index asks for.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = {
        code: load
        for code, load in pickle._Unpickler.dispatch.items()
        if code not in {getattr(pickle, name)[0] for name in _UNUSED.split()}
    } | {pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]}

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if path not in _ALLOWED:
            raise BioveilError(f"it names {path[:80]!r}, which a list of images has no use for")
        # A new callable each time, lest the file alter a shared one.
        return lambda *arguments: _ALLOWED[path](*arguments)


class BinFaces(Faces):
    """Pair n is the images 2n and 2n + 1. The file does not say whose faces they are."""

    labelled = False

    def __init__(self, path: Path) -> None:
        self._images, mated = _load(path)
        self.mated, self.sources = np.array(mated, dtype=bool), (path,)
        names = packed(f"{pair + 1}{side}" for pair in range(len(mated)) for side in "ab")
        super().__init__(path, [], np.zeros(len(names), np.int64), names)

    def place(self, index: int) -> str:
        return f"image {self.file(index)} of {self.root}"

    def content(self, index: int) -> bytes:
        return self._images[index]


def _load(path: Path) -> tuple[list[bytes], list[int]]:
    if path.stat().st_size > MAX_BIN_BYTES:
        raise BioveilError(f"{path} is over {MAX_BIN_BYTES >> 30} GiB, the limit for a .bin file.")
    content = path.read_bytes()
    try:
        stored, flags = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    except BioveilError as error:
        raise BioveilError(f"{path} is refused, and nothing in it was run: {error}.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BioveilError(f"{path} is damaged, or no verification file. Copy it again.") from error
    images = [_content(image) for image in stored] if isinstance(stored, list | tuple) else []
    flags = _content(flags)
    mated = list(flags) if isinstance(flags, list | tuple | bytes) else []
    encoded = all(isinstance(image, bytes) for image in images)
    booleans = all(isinstance(flag, int) and flag in (0, 1) for flag in mated)
    if not (encoded and booleans and len(images) == 2 * len(mated) > 0):
        raise BioveilError(f"{path} must hold two encoded images and one boolean for each pair.")
    if sum(map(len, images)) > MAX_BIN_BYTES:  # a pickle can repeat an image at no cost
        raise BioveilError(f"{path} has over {MAX_BIN_BYTES >> 30} GiB of images, the limit.")
    return images, mated


def _content(stored: object) -> Any:
    return stored.content if isinstance(stored, _Array) else stored
