"""The people in a gallery, each encrypted with AES-GCM under a key of their own.

A gallery's copies share its key file. So that file records which galleries hold each key, and a key
is erased only when all of them have revoked it. A gallery is known by its path and its inode
together, since a copy can take over either.
"""

import json
import os
import sqlite3
import uuid
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bioveil.calibration import Tail
from bioveil.deployment.storage import GALLERY, KEYS, check_private, format_of, stored_keys
from bioveil.errors import BioveilError

Settings = dict[str, Any]
Keys = dict[str, Any]  # by id: an AES key in hexadecimal, or a scheme's key as lists of numbers
_UNRECORDED = ""  # holds the keys of format 1, where a copy cannot be told from its original
_NONCE_BYTES = 12
_HEADER_BYTES = 512  # a header is padded to a multiple, which hides the length of its name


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
        check_private(key_file)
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
        self._hold(used)
        return self._revoke(self._revocable - used, erase_keys)

    def _hold(self, keys: Collection[str]) -> None:
        self._db.executemany(
            "INSERT INTO holders VALUES (?, ?, 0) "
            "ON CONFLICT DO UPDATE SET revoked = 0 WHERE revoked",
            [(key, self._holder) for key in keys],
        )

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
