"""Search a gallery's decrypted rows for photos, and decide by a threshold.

Q queries, N gallery rows, L template length.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bioveil import calibration
from bioveil.calibration import CALIBRATION_IMAGES, Compare, Tail, cosine
from bioveil.components import instantiate
from bioveil.deployment.embedder import Embedder, Photo
from bioveil.deployment.vault import Keys, Person, Settings
from bioveil.errors import BioveilError
from bioveil.names import name_key
from bioveil.recognizers import Recognizer

if TYPE_CHECKING:  # the schemes import numba, which a default gallery does not wait for
    from bioveil.protection import TemplateProtection

NO_MATCH, NOT_ACQUIRED = "no match", "not acquired"
_QUERIES_AT_ONCE = 256


class Match(NamedTuple):
    """`name` is None for no match, and for a photo that has a `problem` in place of a score."""

    name: str | None
    nearest: str | None = None
    score: float | None = None
    threshold: float | None = None
    problem: str | None = None

    @property
    def answer(self) -> str:
        """As it is printed. A released gallery may hold a name that reads as another answer."""
        if self.name is None:
            return NOT_ACQUIRED if self.problem else NO_MATCH
        return f'the person named "{self.name}"' if reads_as_answer(self.name) else self.name


def reads_as_answer(name: str) -> bool:
    return name_key(name) in (name_key(NO_MATCH), name_key(NOT_ACQUIRED))


class Rows(NamedTuple):
    """A gallery's people. Without a `protection`, a template is a unit-length embedding."""

    names: list[str]
    templates: Tensor  # (N, L)
    model: str  # its fingerprint
    protection: TemplateProtection | None
    keys: list[Tensor]  # of the protection: none, one for all rows, or one a row
    reference: Tail | None  # of other people's cosines, known at enrolment

    @classmethod
    def of(cls, people: list[Person], keys: Keys, settings: Settings) -> Rows:
        templates = np.stack([np.frombuffer(person.template, "<f4") for person in people])
        distinct = dict.fromkeys(person.scheme_key for person in people)
        return cls(
            [person.name for person in people],
            torch.from_numpy(templates),
            settings["model"],
            scheme_of(settings),
            [torch.tensor(keys[key]) for key in distinct if key],
            people[-1].reference,
        )

    def threshold(self, claimed: bool = False) -> float:
        """The default threshold on the cosine, for a search or for a `claimed` name."""
        return calibration.search_threshold(self.templates, self.reference, claimed=claimed)


def scheme_of(settings: Settings) -> TemplateProtection | None:
    if not settings["protection"]:
        return None
    from bioveil.protection import TemplateProtection

    return instantiate("protection", settings["protection"], TemplateProtection)  # type: ignore[no-any-return]


class Calibration:
    """People who are not enrolled: those in `folder`, or else the model's validation data."""

    def __init__(self, model: Embedder, folder: str | Path | None) -> None:
        self._model, self._folder, self.is_named = model, folder, folder is not None
        self._people: tuple[Tensor, Tensor] | None = None
        self._lack: BioveilError | None = None

    def load(self) -> tuple[Tensor, Tensor] | None:
        """Their embeddings and identities, or None if the model has no validation data."""
        if self._people is None and self._folder is not None:
            self._people = self._embed(Path(self._folder).expanduser())
        elif self._people is None:
            try:
                embeddings, identities = self._model.validation()
            except BioveilError as error:
                self._lack = error
                return None
            chosen = _evenly(len(identities))
            self._people = embeddings[chosen], identities[chosen]
        return self._people

    def tail(
        self, scheme: TemplateProtection | None, key: Tensor | None, compare: Compare = cosine
    ) -> Tail | None:
        """Of their scores under this key, or None if there are no people or too few."""
        people = self.load()
        if people is None:
            return None
        tail = calibration.tail_of(_under(scheme, key, people[0]), people[1], compare)
        if tail is None and self.is_named:
            raise BioveilError(
                f"{self._folder} has too few people for a threshold. Give --calibrate "
                f"{calibration.LEAST_PEOPLE} or more."
            )
        return tail

    def threshold(
        self, scheme: TemplateProtection | None, key: Tensor | None, fmr: float, compare: Compare
    ) -> float:
        """The score that at most the share `fmr` of their non-mated pairs exceed."""
        people = self.load()
        if people is None:
            raise BioveilError(f"--fmr is measured on other people. {self._lack}")
        return calibration.threshold(_under(scheme, key, people[0]), people[1], fmr, compare)

    def _embed(self, folder: Path) -> tuple[Tensor, Tensor]:
        from bioveil.datamodules.layouts import index_faces

        faces, embeddings, identities = index_faces(folder), [], []
        for index in _evenly(len(faces)).tolist():
            (embedding,) = self._model.try_each([faces.image(index)])
            if isinstance(embedding, Tensor):
                embeddings.append(embedding)
                identities.append(int(faces.labels[index]))
        if not embeddings:
            raise BioveilError(f"No photo in {folder} was acquired. Give --calibrate others.")
        return torch.stack(embeddings), torch.tensor(identities)


def match(
    rows: Rows,
    model: Embedder,
    others: Calibration,
    photos: Sequence[Photo],
    claimed: int | None,
    fmr: float | None,
    secure: bool = False,
) -> list[Match]:
    """Each photo's answer, from all rows or from the `claimed` one."""
    keyed_by_row = len(rows.keys) > 1
    if secure and keyed_by_row:
        raise BioveilError("--secure needs one key, and this gallery's scheme has one a person.")
    # A model's own comparison works on its embeddings, and not on a scheme's templates or shares.
    has_own = type(model.recognizer).compare is not Recognizer.compare
    compare = model.recognizer.compare if has_own and not (rows.keys or secure) else cosine

    @cache
    def threshold(key_index: int) -> float:
        key = rows.keys[key_index] if rows.keys else None
        if fmr is not None:
            return others.threshold(rows.protection, key, fmr, compare)
        reference = rows.reference if compare is cosine else None
        if others.is_named or reference is None:
            reference = others.tail(rows.protection, key, compare)
        if not keyed_by_row:
            return calibration.search_threshold(
                rows.templates, reference, claimed=claimed is not None, compare=compare
            )
        if reference is None:  # rows under different keys say nothing of each other
            raise BioveilError(
                "A scheme with a key for each person cannot calibrate itself. Give --calibrate a "
                "folder of other people."
            )
        people = len(rows.names) if claimed is None else 1
        return reference.exceeded_by(calibration.comparison_fmr(people))

    threshold(0)  # a fault shows before the photos are read
    embeddings = model.try_each(photos)
    acquired = [embedding for embedding in embeddings if isinstance(embedding, Tensor)]
    searched = rows if claimed is None else _only(rows, claimed)
    best = iter(_nearest(torch.stack(acquired), searched, compare, secure) if acquired else [])
    matches = []
    for embedding in embeddings:
        if isinstance(embedding, str):
            matches.append(Match(None, problem=embedding))
            continue
        score, row = next(best)
        row = row if claimed is None else claimed
        nearest, least = rows.names[row], threshold(row if keyed_by_row else 0)
        matches.append(Match(nearest if score > least else None, nearest, score, least))
    return matches


def _only(rows: Rows, row: int) -> Rows:
    keys = [rows.keys[row]] if len(rows.keys) > 1 else rows.keys
    return rows._replace(names=[rows.names[row]], templates=rows.templates[row, None], keys=keys)


def _nearest(
    queries: Tensor, rows: Rows, compare: Compare, secure: bool
) -> list[tuple[float, int]]:
    """Each query's best score, and its row."""
    if len(rows.keys) == 1:
        queries = _under(rows.protection, rows.keys[0], queries)
    blocks = queries.split(_QUERIES_AT_ONCE)
    if rows.protection and len(rows.keys) > 1:
        keys = torch.stack(rows.keys)
        best = [rows.protection.stolen_key_scores(b, rows.templates, keys).max(1) for b in blocks]
    elif secure:
        from bioveil.mpc import LocalSession

        with LocalSession(rows.templates, "fixed-gallery") as session:
            best = [session.scores(block).max(1) for block in blocks]
    else:
        best = [compare(block, rows.templates).max(1) for block in blocks]
    scores, places = (torch.cat(parts).tolist() for parts in zip(*best, strict=True))
    return list(zip(scores, places, strict=True))


def _under(scheme: TemplateProtection | None, key: Tensor | None, embeddings: Tensor) -> Tensor:
    if scheme is None or key is None:
        return embeddings
    from bioveil.protection import protect

    return protect(scheme, embeddings, key)


def _evenly(total: int) -> Tensor:
    count = min(total, CALIBRATION_IMAGES)
    return torch.arange(count) * total // count
