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
from bioveil.datamodules.formats.image_set import Faces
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
            try:
                return _split(_payload(file, int(offset)))[1]
            except ValueError as error:
                raise BioveilError(f"{self.place(index)} {error}. {_REMEDY}") from error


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
    labels, key, size = np.empty(len(keys), np.int64), keys[0], path.stat().st_size
    try:
        with path.open("rb", buffering=0) as file:
            key = keys[offsets.argmax()]
            _payload(file, int(offsets.max()))
            if file.tell() < size:
                raise ValueError(f"is the last in {index.name}, but more bytes follow")
            key = keys[0]
            first, image = _split(_payload(file, int(offsets[0])))
            if key == 0 and not image:  # a header, which says where the images end
                end = _whole(first)
                if end < 2 or end > len(keys) or keys[end - 1] != end - 1:
                    raise ValueError(f"promises {end - 1} images, which {index.name} lacks")
                keys, offsets, labels = keys[1:end], offsets[1:end], labels[1:end]
            for place in progress(range(len(keys)), f"indexing {path.name}"):
                key = keys[place]
                head = _payload(file, int(offsets[place]), head=True)
                labels[place] = _whole(_split(head, head=True)[0])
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
        raise BioveilError(f"{path} must have a key and an offset a line: {error}") from error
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
        total += length + 4
        if total > MAX_RECORD_BYTES:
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
        images, mated = _load(path)
        self.mated, self.sources = np.array(mated, dtype=bool), (path,)
        # Two arrays, since a worker that touches a list of objects copies its pages.
        self._ends = np.cumsum([0, *map(len, images)])
        self._bytes = np.frombuffer(b"".join(images), np.uint8)
        names = np.array([f"{n // 2 + 1}{'ab'[n % 2]}" for n in range(len(images))], dtype="S")
        super().__init__(path, [], np.zeros(len(images), np.int64), names)

    def place(self, index: int) -> str:
        return f"image {self.file(index)} of {self.root}"

    def content(self, index: int) -> bytes:
        return self._bytes[self._ends[index] : self._ends[index + 1]].tobytes()


def _load(path: Path) -> tuple[list[bytes], list[int]]:
    if path.stat().st_size > MAX_BIN_BYTES:
        raise BioveilError(f"{path} is over {MAX_BIN_BYTES >> 30} GiB, the limit for a .bin file.")
    content = path.read_bytes()
    try:
        stored, flags = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    except BioveilError as error:
        raise BioveilError(f"{path} is refused, and nothing in it was run: {error}.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BioveilError(
            f"{path} is damaged, or no verification file ({type(error).__name__}). Copy it again."
        ) from error
    images = [_content(image) for image in stored] if isinstance(stored, list | tuple) else []
    flags = _content(flags)
    mated = list(flags) if isinstance(flags, list | tuple | bytes) else []
    if not (
        mated
        and len(images) == 2 * len(mated)
        and all(isinstance(image, bytes) for image in images)
        and all(isinstance(flag, int) and flag in (0, 1) for flag in mated)
    ):
        raise BioveilError(
            f"{path} must hold two encoded images and one boolean for each pair, and has "
            f"{len(images)} and {len(mated)} entries."
        )
    if sum(map(len, images)) > MAX_BIN_BYTES:  # a pickle can repeat an image at no cost
        raise BioveilError(
            f"{path} has over {MAX_BIN_BYTES >> 30} GiB of images, which is the limit."
        )
    return images, mated


def _content(stored: object) -> Any:
    return stored.content if isinstance(stored, _Array) else stored
