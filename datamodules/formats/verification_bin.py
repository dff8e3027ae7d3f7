"""insightface's verification files: a pickle of 2P encoded images and P booleans.

Nothing that the file names is imported or called. The few names that real files use get stand-ins
that only hand on bytes, and any other is refused.
"""

import io
import pickle
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from bioveil.datamodules.formats.image_set import Faces
from bioveil.datamodules.formats.index_cache import read_digests
from bioveil.errors import BioveilError

MAX_BYTES = 2 << 30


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
        self.mated = np.array(mated, dtype=bool)
        # Two arrays, since a worker that touches a list of objects copies its pages.
        self._ends = np.cumsum([0, *map(len, images)])
        self._bytes = np.frombuffer(b"".join(images), np.uint8)
        names = np.array([f"{n // 2 + 1}{'ab'[n % 2]}" for n in range(len(images))], dtype="S")
        super().__init__(path, [], np.zeros(len(images), np.int64), names)

    def place(self, index: int) -> str:
        return f"image {self.file(index)} of {self.root}"

    def digests(self) -> NDArray[np.uint64]:
        return read_digests(self.content, len(self))

    def content(self, index: int) -> bytes:
        return self._bytes[self._ends[index] : self._ends[index + 1]].tobytes()


def _load(path: Path) -> tuple[list[bytes], list[int]]:
    if path.stat().st_size > MAX_BYTES:
        raise BioveilError(f"{path} is over {MAX_BYTES >> 30} GiB, the limit for a .bin file.")
    content = path.read_bytes()
    try:
        stored, flags = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    except BioveilError as error:
        raise BioveilError(f"{path} is refused, and nothing in it was run: {error}.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BioveilError(
            f"{path} is damaged, or no verification file ({type(error).__name__}). Copy it again."
        ) from error
    images = [_content(each) for each in stored] if isinstance(stored, list | tuple) else []
    flags = _content(flags)
    mated = list(flags) if isinstance(flags, list | tuple | bytes) else []
    if not (
        mated
        and len(images) == 2 * len(mated)
        and all(isinstance(each, bytes) for each in images)
        and all(isinstance(each, int) and each in (0, 1) for each in mated)
    ):
        raise BioveilError(
            f"{path} must hold two encoded images and one boolean for each pair, and has "
            f"{len(images)} and {len(mated)} entries."
        )
    if sum(map(len, images)) > MAX_BYTES:  # a pickle can repeat an image at no cost
        raise BioveilError(f"{path} has over {MAX_BYTES >> 30} GiB of images, which is the limit.")
    return images, mated


def _content(stored: object) -> Any:
    return stored.content if isinstance(stored, _Array) else stored
