"""A gallery's SQLite files. A transaction survives a crash, and a second writer waits."""

import glob
import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from bioveil.errors import BioveilError
from bioveil.files import check_format, make_folder

_WAIT_SECONDS = 120


class Store(NamedTuple):
    """`application` and `format` are SQLite's application_id and user_version."""

    what: str
    application: int
    format: int
    tables: tuple[str, ...]

    @contextmanager
    def opened(
        self, path: Path, write: bool = False, create: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """One transaction, which is committed if the block succeeds."""
        self._find(path, create)
        with (
            self._reporting(path),
            closing(sqlite3.connect(path.absolute(), _WAIT_SECONDS, isolation_level=None)) as db,
        ):
            db.execute("PRAGMA secure_delete = ON")  # what is revoked is overwritten
            db.execute("PRAGMA temp_store = MEMORY")
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if write:
                _remove_spent_journals(path.resolve())
            self._check(db, "main", path, create)
            yield db
            db.execute("COMMIT")

    def attach(self, db: sqlite3.Connection, schema: str, path: Path, create: bool = False) -> None:
        """Join this file to the transaction of `db`, so that both change or neither does."""
        self._find(path, create)
        with self._reporting(path):
            db.execute(f"ATTACH ? AS {schema}", (os.fsencode(path.absolute()),))
            self._check(db, schema, path, create)

    def bring_up_to_date(self, db: sqlite3.Connection, schema: str) -> None:
        db.execute(f"PRAGMA {schema}.application_id = {self.application}")
        db.execute(f"PRAGMA {schema}.user_version = {self.format}")
        for table in self.tables:
            db.execute(f"CREATE TABLE IF NOT EXISTS {schema}.{table}")

    def _find(self, path: Path, create: bool) -> None:
        if create and not path.exists():
            make_folder(path.parent)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        if not path.is_file():
            raise BioveilError(f"The {self.what} {path} does not exist.")

    @contextmanager
    def _reporting(self, path: Path) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
                raise BioveilError(
                    f"Cannot use the {self.what} in {path.absolute().parent}: {error}. Nothing has "
                    "changed. Check the free space and permissions there and beside the keys, and "
                    "repeat the command."
                ) from error
            raise BioveilError(f"Cannot use {path} as a {self.what}: {error}.") from error

    def _check(self, db: sqlite3.Connection, schema: str, path: Path, create: bool) -> None:
        application, version = (
            db.execute(f"PRAGMA {schema}.{name}").fetchone()[0]
            for name in ("application_id", "user_version")
        )
        if create and not path.stat().st_size:
            self.bring_up_to_date(db, schema)
        elif application != self.application:
            raise BioveilError(f"{path} is not a bioveil {self.what}.")
        check_format(path, version, self.format)


# Format 1 of a gallery and a backup had the plain table `templates` in place of `people`.
_PEOPLE = "settings (json TEXT NOT NULL)", "people (key TEXT PRIMARY KEY, record BLOB NOT NULL)"
_KEYS = "keys (id TEXT PRIMARY KEY, json TEXT NOT NULL)"
_HOLDERS = "holders (key TEXT, gallery TEXT, revoked INT, PRIMARY KEY (key, gallery)) WITHOUT ROWID"

GALLERY = Store("gallery", int.from_bytes(b"BVgl"), 2, _PEOPLE)
KEYS = Store("key file", int.from_bytes(b"BVky"), 2, (_KEYS, _HOLDERS))  # 1 had no holders
BACKUP = Store("backup", int.from_bytes(b"BVbk"), 2, (*_PEOPLE, _KEYS))


def format_of(db: sqlite3.Connection, schema: str = "main") -> int:
    return int(db.execute(f"PRAGMA {schema}.user_version").fetchone()[0])


def stored_keys(db: sqlite3.Connection) -> list[str]:
    """The id of the key that each of a gallery's rows needs."""
    table = "templates" if format_of(db) == 1 else "people"
    return [key for (key,) in db.execute(f"SELECT key FROM {table}")]


def _remove_spent_journals(path: Path) -> None:
    """When the disk fills during a commit to two files, SQLite leaves its list of their journals.

    One whose journals still exist is needed to undo a crash.
    """
    for listing in path.parent.glob(f"{glob.escape(path.name)}-mj{'[0-9A-F]' * 9}"):
        journals = filter(None, listing.read_bytes().split(b"\0"))
        if not any(Path(os.fsdecode(journal)).exists() for journal in journals):
            listing.unlink()


def check_private(path: Path) -> None:
    if os.name == "posix" and path.exists() and path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise BioveilError(f"Others can open the keys in {path}. Set its mode to 600 with chmod.")
