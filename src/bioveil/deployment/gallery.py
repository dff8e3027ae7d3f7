"""Enrolment, identification and verification in an encrypted gallery."""

from __future__ import annotations

import json
import sqlite3
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs
import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil import files
from bioveil.components import describe
from bioveil.deployment.embedder import Embedder, Photo
from bioveil.deployment.search import Calibration, Rows, match, reads_as_answer, scheme_of
from bioveil.deployment.search import Match as Match
from bioveil.deployment.vault import (
    BACKUP,
    GALLERY,
    Person,
    Settings,
    Vault,
    key_ids,
    read_people,
    stored_keys,
    with_key,
    write_people,
)
from bioveil.errors import BioveilError
from bioveil.names import folded

if TYPE_CHECKING:
    from bioveil.protection import TemplateProtection


class Gallery:
    """A file of encrypted names and templates, one a person. The first enrolment creates it.

    Args:
        path: The gallery file.
        model: What embeds the photos. Enrolling and matching need it.
        keys: The key file. Default: one in the user's data folder, named after the gallery's id.
        calibrate: Labelled photos of people who are not enrolled, which help to set thresholds.
            Default: the run's validation data.
    """

    def __init__(
        self,
        path: str | Path,
        model: Embedder | None = None,
        keys: str | Path | None = None,
        calibrate: str | Path | None = None,
    ) -> None:
        self.path, self._embedder = Path(path).expanduser(), model
        self._calibration = Calibration(model, calibrate) if model else None
        self._keys = Path(keys).expanduser() if keys else None
        if self._keys and self._keys.resolve() == self.path.resolve():
            raise BioveilError(
                "The keys are kept apart from the gallery. Give --keys another file."
            )

    def names(self) -> list[str]:
        """Of everyone who is enrolled. They cannot be read without the key file."""
        with self._opened() as vault:
            return [person.name for person in vault.people]

    def key_file(self) -> Path:
        with GALLERY.opened(self.path) as db:
            return self._key_file(self._settings(db))

    def enroll(
        self,
        people: Mapping[str, Sequence[Photo]],
        *,
        replace: bool = False,
        key_per_person: bool | None = None,
        protection: TemplateProtection | None = None,
    ) -> None:
        """All of them or none. A person's template is that of their photos' mean embedding.

        `protection` is a research scheme to apply before the encryption, under one key for all or
        a `key_per_person`. Both are fixed while the gallery has people in it.
        """
        names = _checked_names(people)
        model, calibration = self._tools()
        if self.path.is_file() and self.path.stat().st_size:
            self.key_file()  # a wrong model shows before the photos are read
        counts = [len(photos) for photos in people.values()]
        embedded = model([photo for photos in people.values() for photo in photos])
        means = F.normalize(torch.stack([photos.mean(0) for photos in embedded.split(counts)]))
        _ = calibration.people  # here, so that no other writer waits for it
        with self._opened(write=True, create=True) as vault:
            scheme = self._scheme(vault, protection, key_per_person)
            new = set(map(folded, names))
            known = [person.name for person in vault.people if folded(person.name) in new]
            if known and not replace:
                raise BioveilError(f"{known[0]} is enrolled already. Add --replace to reissue.")
            templates, scheme_keys = _protected(vault, scheme, means)
            reference = vault.people[-1].reference if vault.people else None
            if scheme is None or not vault.settings["key_per_person"]:
                key = torch.tensor(vault.keys[str(scheme_keys[0])]) if scheme else None
                # What --calibrate gave at an earlier enrolment outranks the validation data.
                if calibration.folder or reference is None:
                    reference = calibration.tail(scheme, key)
            added = [
                Person(name, template.numpy().astype("<f4").tobytes(), scheme_key, reference)
                for name, template, scheme_key in zip(names, templates, scheme_keys, strict=True)
            ]
            vault.save([p for p in vault.people if folded(p.name) not in new] + added)

    def revoke(
        self, names: Sequence[str], *, erase_keys: bool = False, keyless: bool = False
    ) -> bool:
        """Erase their records and keys. Returns False if a key stays because a copy holds it.

        `erase_keys` erases such keys too, now and from earlier revocations. `keyless` also drops
        the people whom the key file does not know, as when an older key file was put back.
        """
        with self._opened(write=True, forget_keyless=keyless) as vault:
            enrolled = {folded(person.name) for person in vault.people}
            for name in names:
                if folded(name) not in enrolled:
                    raise BioveilError(f"No {name} is enrolled in {self.path}.")
            revoked = set(map(folded, names))
            staying = [person for person in vault.people if folded(person.name) not in revoked]
            return vault.save(staying, erase_keys)

    def backup(self, path: str | Path) -> None:
        """Write the gallery and its keys, as of one moment, to one new file."""
        path = Path(path).expanduser()
        if path.exists():
            raise BioveilError(f"{path} exists already. Give the backup a new name.")
        with self._opened() as vault:
            people = [with_key(person, vault.keys) for person in self._everyone(vault)]
        with (
            files.replacing(path, secret=True) as temporary,
            BACKUP.opened(temporary, write=True, create=True) as saved,
        ):
            write_people(saved, people, vault.settings, vault.keys)
            rows = [(key, json.dumps(vault.keys[key])) for key in key_ids(people)]
            saved.executemany("INSERT INTO keys VALUES (?, ?)", rows)

    def restore(self, path: str | Path, *, replace: bool = False) -> None:
        """Bring back a backup's people and keys. `replace` revokes those who are here now."""
        path = Path(path).expanduser()
        with BACKUP.opened(path) as saved:
            settings = self._settings(saved)
            keys = {key: json.loads(text) for key, text in saved.execute("SELECT * FROM keys")}
            people = read_people(saved, path, settings, keys)
        with GALLERY.opened(self.path, write=True, create=True) as db:
            present = len(stored_keys(db))
            if present and self._settings(db)["id"] != settings["id"]:
                raise BioveilError(f"{path} is of another gallery. Give --gallery a new name.")
            if present and not replace:
                raise BioveilError(
                    f"{self.path} holds {present}. Give --gallery a new name, or add "
                    "--replace to lose whoever was enrolled after the backup."
                )
            current = self._settings(db) if present else settings
            vault = Vault(db, self.path, self._key_file(settings), current, True, restoring=True)
            vault.settings = settings
            vault.keys |= keys
            vault.save(people)

    def identify(
        self, photos: Sequence[Photo], *, fmr: float | None = None, secure: bool = False
    ) -> list[Match]:
        """The nearest person, if the score is above one that about 1% of strangers' searches reach.

        With `fmr`, the threshold is what that share of single comparisons of strangers exceed.
        With `secure`, CrypTen computes the scores, with the server and dealer as local processes.
        """
        model, calibration = self._tools()
        return match(self.read(), model, calibration, photos, None, fmr, secure)

    def verify(
        self, name: str, photos: Sequence[Photo], *, fmr: float | None = None
    ) -> list[Match]:
        """Compare with one person alone. By default about 0.1% of strangers are accepted."""
        (model, calibration), rows = self._tools(), self.read()
        enrolled = list(map(folded, rows.names))
        if folded(name) not in enrolled:
            raise BioveilError(f"No {name} is enrolled in {self.path}.")
        return match(rows, model, calibration, photos, enrolled.index(folded(name)), fmr)

    def read(self) -> Rows:
        """Everyone's names and templates, decrypted."""
        with self._opened() as vault:
            return Rows.of(self._everyone(vault), vault.keys, vault.settings)

    def _everyone(self, vault: Vault) -> list[Person]:
        if not vault.people:
            raise BioveilError(f"No one is enrolled in {self.path}.")
        return vault.people

    def _tools(self) -> tuple[Embedder, Calibration]:
        if self._embedder is None or self._calibration is None:
            raise BioveilError("Give the Gallery its model, an Embedder.")
        return self._embedder, self._calibration

    @contextmanager
    def _opened(
        self, write: bool = False, create: bool = False, forget_keyless: bool = False
    ) -> Iterator[Vault]:
        with GALLERY.opened(self.path, write, create) as db:
            settings = self._settings(db)
            yield Vault(db, self.path, self._key_file(settings), settings, write, forget_keyless)

    def _settings(self, db: sqlite3.Connection) -> Settings:
        row = db.execute("SELECT json FROM settings").fetchone()
        if row is None:
            return {"id": uuid.uuid4().hex, "model": self._tools()[0].fingerprint}
        settings: Settings = json.loads(row[0])
        if self._embedder and not self._embedder.recognizer.made(settings["model"]):
            raise BioveilError(f"{self.path} was enrolled with another checkpoint or client.")
        return settings

    def _scheme(
        self, vault: Vault, protection: TemplateProtection | None, key_per_person: bool | None
    ) -> TemplateProtection | None:
        """The gallery's research scheme, which the first enrolment into an empty one chooses."""
        settings, described = vault.settings, describe(protection) if protection else None
        if not vault.people:
            settings |= {"protection": described, "key_per_person": bool(key_per_person)}
        asked: dict[str, object] = {"protection": described}
        if settings["protection"]:
            asked["key_per_person"] = key_per_person
        for option, value in asked.items():
            if value is not None and value != settings[option]:
                raise BioveilError(
                    f"{self.path} has {option} {settings[option]}, which cannot change."
                )
        return scheme_of(settings)

    def _key_file(self, settings: Settings) -> Path:
        name = f"keys/{uuid.UUID(settings['id']).hex}.keys"
        return self._keys or platformdirs.user_data_path("bioveil") / name


def _protected(
    vault: Vault, scheme: TemplateProtection | None, embeddings: Tensor
) -> tuple[Tensor, list[str | None]]:
    """The templates of new people, and the id of each one's scheme key."""
    if scheme is None:
        return embeddings, [None] * len(embeddings)
    from bioveil.protection import draw_key, protect

    shared = not vault.settings["key_per_person"]
    key = vault.people[0].scheme_key if shared and vault.people else None
    templates, keys = [], []
    for embedding in embeddings.split(1):
        if key is None or not shared:
            key = uuid.uuid4().hex
            vault.keys[key] = draw_key(scheme, embeddings.shape[1]).tolist()
        templates.append(protect(scheme, embedding, torch.tensor(vault.keys[key])))
        keys.append(key)
    return torch.cat(templates), list(keys)


def _checked_names(people: Mapping[str, Sequence[Photo]]) -> list[str]:
    seen: dict[str, str] = {}
    for name, photos in people.items():
        if not name.strip() or not name.isprintable():
            raise BioveilError(f"{name!r} cannot be a name: it is empty, or is not plain text.")
        if reads_as_answer(name):
            raise BioveilError(f"{name!r} cannot be a name: it reads as an answer. Choose another.")
        if seen.setdefault(folded(name), name) != name:
            raise BioveilError(
                f"{seen[folded(name)]} and {name} are one name. Join or rename them."
            )
        if isinstance(photos, str | Path) or not photos:
            raise BioveilError(f"{name} needs a list of one photo or more.")
    return [name.strip() for name in people]
