"""A gallery's SQLite files, in which each person is encrypted under an AES key of their own.

A gallery's copies share its key file. So that file records which galleries hold each key, and a key
is erased only when all of them have revoked it. A gallery is known by its path and its inode
together, since a copy can take over either.
"""

import glob
import json
import os
import sqlite3
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bioveil.calibration import Tail
from bioveil.errors import BioveilError
from bioveil.files import check_format, make_folder

Settings = dict[str, Any]
Keys = dict[str, Any]  # by id: an AES key in hexadecimal, or a scheme's key as lists of numbers
_UNRECORDED = ""  # holds the keys of format 1, where a copy cannot be told from its original
_NONCE_BYTES, _WAIT_SECONDS = 12, 120
_HEADER_BYTES = 512  # a header is padded to a multiple, which hides the length of its name


class Store(NamedTuple):
    """A kind of file. `application` and `format` are SQLite's application_id and user_version."""

    what: str
    application: int
    format: int
    tables: tuple[str, ...]

    @contextmanager
    def opened(
        self, path: Path, write: bool = False, create: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """One transaction, which survives a crash and makes a second writer wait."""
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


class Person(NamedTuple):
    name: str
    template: bytes  # little-endian float32
    scheme_key: str | None  # its id, where a research scheme made the template
    reference: Tail | None = None  # of other people's scores, known at enrolment
    key: str | None = None  # the id of the AES key, once the person is stored


def key_ids(people: Iterable[Person]) -> set[str]:
    return {key for person in people for key in (person.key, person.scheme_key) if key}


def read_people(db: sqlite3.Connection, path: Path, settings: Settings, keys: Keys) -> list[Person]:
    """Those of a gallery or a backup whose keys are among `keys`, in the order of enrolment."""
    if format_of(db) == 1:
        rows = db.execute("SELECT name, template, key FROM templates ORDER BY rowid")
        people = [Person(*row) for row in rows]
    else:
        rows = db.execute("SELECT key, record FROM people ORDER BY rowid")
        try:
            people = [_decrypt(key, record, settings, keys) for key, record in rows if key in keys]
        except (InvalidTag, ValueError, TypeError) as error:
            raise BioveilError(
                f"{path} or its keys are damaged, or were altered. Restore a backup."
            ) from error
    return [person for person in people if not person.scheme_key or person.scheme_key in keys]


def write_people(
    db: sqlite3.Connection, people: Iterable[Person], settings: Settings, keys: Keys
) -> None:
    """Add people who have their AES key, and store the settings."""
    db.execute("DELETE FROM settings")
    db.execute("INSERT INTO settings VALUES (?)", (json.dumps(settings),))
    rows = ((person.key, _encrypt(person, settings, keys)) for person in people)
    db.executemany("INSERT INTO people VALUES (?, ?)", rows)


def with_key(person: Person, keys: Keys) -> Person:
    """The person with an AES key. A new one is drawn by the operating system, and joins `keys`."""
    if person.key:
        return person
    key = uuid.uuid4().hex
    keys[key] = AESGCM.generate_key(256).hex()
    return person._replace(key=key)


def _encrypt(person: Person, settings: Settings, keys: Keys) -> bytes:
    header = json.dumps([person.name, person.scheme_key, person.reference]).encode()
    plain = header + b" " * (-len(header) % _HEADER_BYTES) + b"\n" + person.template
    nonce, cipher = os.urandom(_NONCE_BYTES), AESGCM(bytes.fromhex(keys[str(person.key)]))
    return nonce + cipher.encrypt(nonce, plain, _context(settings))


def _decrypt(key: str, record: bytes, settings: Settings, keys: Keys) -> Person:
    cipher = AESGCM(bytes.fromhex(keys[key]))
    plain = cipher.decrypt(record[:_NONCE_BYTES], record[_NONCE_BYTES:], _context(settings))
    header, _, template = plain.partition(b"\n")
    name, scheme_key, reference = json.loads(header)
    return Person(name, template, scheme_key, Tail(*reference) if reference else None, key)


def _context(settings: Settings) -> bytes:
    """Authenticated with every record, so that no one swaps the gallery's model or scheme."""
    return json.dumps(settings, sort_keys=True).encode()


class Vault:
    """The gallery at `path` and its key file, within the transaction `db`.

    Args:
        forget_keyless: Whether to go on without people whose keys this key file never held.
        restoring: Whether a backup replaces everyone, so that either file may be lost or damaged.

    Attributes:
        people: Everyone but those whose keys were erased, and who are so revoked in every copy.
        keys: All that the key file holds. `save` stores those that were added here.
    """

    def __init__(
        self,
        db: sqlite3.Connection,
        path: Path,
        key_file: Path,
        settings: Settings,
        write: bool = False,
        forget_keyless: bool = False,
        restoring: bool = False,
    ) -> None:
        self._db, self.settings = db, settings
        self._holder = json.dumps([str(path.resolve()), path.stat().st_ino])
        needed = stored_keys(db)
        lacking = (
            f"{key_file} lacks keys of {path}. Name their file with --keys, or restore a backup."
        )
        if os.name == "posix" and key_file.exists() and key_file.stat().st_mode & 0o077:
            raise BioveilError(f"Others can open the keys in {key_file}. Run `chmod 600` on it.")
        if needed and not restoring and not key_file.exists():
            raise BioveilError(lacking)
        KEYS.attach(db, "ring", key_file, create=write)
        self.keys: Keys = {
            key: json.loads(text) for key, text in db.execute("SELECT id, json FROM ring.keys")
        }
        # An erased key leaves its holders behind, which tells a revocation from a wrong file.
        known = set(self.keys)
        if format_of(db, "ring") > 1:
            known |= {key for (key,) in db.execute("SELECT key FROM ring.holders")}
        keyless = sum(key not in known for key in needed)
        if keyless == len(needed) > 0 and not restoring:
            raise BioveilError(lacking)
        if keyless and not (forget_keyless or restoring):
            raise BioveilError(
                f"{lacking} If it is an older file, `revoke --keyless` drops the {keyless} "
                "whom it does not know."
            )
        try:
            self.people = read_people(db, path, settings, self.keys)
        except BioveilError:
            if not restoring:
                raise
            self.people = []
        self._revocable = key_ids(self.people) | (set(needed) & set(self.keys))
        self._rewrite = restoring

    def save(self, people: list[Person], erase_keys: bool = False) -> bool:
        """Make these the gallery's people. Returns whether the keys of the others are all gone.

        With `erase_keys`, every key that this gallery ever revoked goes, whoever else holds it.
        """
        db = self._db
        if format_of(db, "ring") == 1:
            KEYS.bring_up_to_date(db, "ring")
            db.execute("INSERT INTO holders SELECT id, ?, 0 FROM ring.keys", (_UNRECORDED,))
        if format_of(db) == 1:
            db.execute("DROP TABLE templates")
            GALLERY.bring_up_to_date(db, "main")
        people = [with_key(person, self.keys) for person in people]
        if self._rewrite:
            db.execute("DELETE FROM people")
        stored = set(stored_keys(db))
        used = key_ids(people)
        db.executemany("DELETE FROM people WHERE key = ?", [(key,) for key in stored - used])
        write_people(db, [p for p in people if p.key not in stored], self.settings, self.keys)
        rows = [(key, json.dumps(self.keys[key])) for key in used - stored]
        db.executemany("REPLACE INTO ring.keys VALUES (?, ?)", rows)
        db.executemany(
            "INSERT INTO holders VALUES (?, ?, 0) "
            "ON CONFLICT DO UPDATE SET revoked = 0 WHERE revoked",
            [(key, self._holder) for key in used],
        )
        return self._revoke(self._revocable - used, erase_keys)

    def _revoke(self, keys: set[str], erase_keys: bool) -> bool:
        db = self._db
        db.executemany("REPLACE INTO holders VALUES (?, ?, 1)", [(k, self._holder) for k in keys])
        if erase_keys:
            revoked = "SELECT key FROM holders WHERE gallery = ? AND revoked"
            db.execute(f"DELETE FROM ring.keys WHERE id IN ({revoked})", (self._holder,))
        held = "SELECT 1 FROM holders, ring.keys WHERE key = ? AND id = key AND NOT revoked"
        spared = {key for key in keys if db.execute(held, (key,)).fetchone()}
        db.executemany("DELETE FROM ring.keys WHERE id = ?", [(key,) for key in keys - spared])
        return not spared
