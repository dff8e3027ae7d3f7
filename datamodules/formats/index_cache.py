"""Remember a large set's index and its files' digests, for as long as the set is unchanged."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

from bioveil import files
from bioveil._progress import progress
from bioveil.datamodules.formats.images import read_content
from bioveil.errors import BioveilError

INDEX_FORMAT = 2
LEAST_IMAGES = 10_000
UNREADABLE = 0  # in place of a digest
_CHUNK = 256
# File systems round their clocks, so a change just after a recent one could leave the same stamp.
_SETTLED_NS = 2 * 10**9


def folder() -> Path:
    return platformdirs.user_cache_path("bioveil") / "indices"


def content_digest(root: Path, names: Sequence[str]) -> str:
    """A hash of every byte of these files, which are absolute or relative to `root`."""
    return xxhash.xxh3_64_hexdigest(file_digests(root, names).astype("<u8").tobytes())


def file_digests(root: Path, names: Sequence[str]) -> NDArray[np.uint64]:
    """A hash of each file's bytes. A file is read again only if its size or times have changed."""
    cache, above = _cache_of(root, "digests"), os.fsencode(root.resolve())
    keys, stamps, digests = np.zeros((3, len(names)), np.uint64)
    for index, name in enumerate(map(os.fsencode, names)):
        keys[index] = xxhash.xxh3_64_intdigest(name)
        stamps[index] = _stamp(os.path.join(above, name))  # noqa: PTH118 (pathlib is far slower)
    # Its rows are stamps in rising order, keys and digests. Parts of one set share the cache.
    saved = _load(cache).get("files", np.zeros((3, 1), np.uint64))
    places = np.searchsorted(saved[0, :-1], stamps)
    known = (saved[0, places] == stamps) & (stamps != 0)
    digests[known] = saved[2, places[known]]
    unknown = np.flatnonzero(~known)
    digests[unknown] = read_digests(lambda n: read_content(root / names[unknown[n]]), len(unknown))
    fresh = ~known & (stamps != 0) & (digests != UNREADABLE)
    if fresh.any() and len(names) >= LEAST_IMAGES:
        kept = saved[:, ~np.isin(saved[1], keys[fresh])]
        table = np.hstack([kept, np.stack([stamps, keys, digests])[:, fresh]])
        _save(cache, {"files": table[:, table[0].argsort()]})
    return digests


def read_digests(read: Callable[[int], bytes], count: int) -> NDArray[np.uint64]:
    """A hash of what `read` gives for each index, or `UNREADABLE`."""
    digests = np.full(count, UNREADABLE, np.uint64)

    def fill(start: int) -> None:
        for index in range(start, min(start + _CHUNK, count)):
            with suppress(BioveilError):  # whoever reads the image skips it, or refuses
                digests[index] = xxhash.xxh3_64_intdigest(read(index))

    starts = range(0, count, _CHUNK)
    with ThreadPoolExecutor(4) as pool:
        list(progress(pool.map(fill, starts), "reading images", len(starts)))
    return digests


def cached(
    source: Path, kind: str, watched: Iterable[Path], build: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """The arrays that `build` returns, until a `watched` file or a folder's list of names changes.

    Small sets are not kept.
    """
    stamps = np.array([_stamp(os.fsencode(path.absolute())) for path in watched], np.uint64)
    settled = stamps.size and stamps.all()
    saved = _load(_cache_of(source, kind))
    if settled and np.array_equal(saved.get("stamps", ()), stamps):
        return saved
    arrays = build()
    if settled and max(map(len, arrays.values())) >= LEAST_IMAGES:
        _save(_cache_of(source, kind), {"stamps": stamps, **arrays})
    return arrays


def _stamp(path: bytes) -> int:
    """Changes when a file does, even if its mtime is put back. 0 if it is missing or changing."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return 0
    if abs(time.time_ns() - status.st_ctime_ns) < _SETTLED_NS:
        return 0
    facts = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return xxhash.xxh3_64_intdigest(b"%d %d %d " % facts + path)


def _cache_of(source: Path, kind: str) -> Path:
    return folder() / f"{xxhash.xxh3_128_hexdigest(os.fsencode(source.resolve()))}-{kind}.npz"


def _load(path: Path) -> dict[str, Any]:
    # A cache that is missing, damaged, read-only or full only costs time.
    with suppress(OSError, BioveilError):
        return files.read_arrays(path, INDEX_FORMAT)
    return {}


def _save(path: Path, arrays: dict[str, Any]) -> None:
    with suppress(OSError, BioveilError):
        files.make_folder(path.parent)
        path.parent.chmod(0o700)  # an index names people, whoever made the folder
        files.write_arrays(path, {"format": INDEX_FORMAT, **arrays})
