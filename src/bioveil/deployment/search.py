"""Search a gallery's decrypted rows for photos, and decide by a threshold.

Q queries, N gallery rows, L template length.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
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
        self._model, self.folder = model, folder

    @cached_property
    def people(self) -> tuple[Tensor, Tensor] | str:
        """Their embeddings and identities, or why the model has none."""
        if self.folder is None:
            try:
                embeddings, identities = self._model.validation()
            except BioveilError as error:
                return str(error)
            chosen = _evenly(len(identities))
            return embeddings[chosen], identities[chosen]
        from bioveil.datamodules.layouts import index_faces

        faces = index_faces(Path(self.folder).expanduser())
        chosen = _evenly(len(faces))
        results = [self._model.try_each([faces.image(index)])[0] for index in chosen.tolist()]
        acquired = torch.tensor([isinstance(result, Tensor) for result in results])
        if not acquired.any():
            raise BioveilError(f"No photo in {self.folder} was acquired. Give --calibrate others.")
        embeddings = torch.stack([result for result in results if isinstance(result, Tensor)])
        return embeddings, torch.from_numpy(faces.labels)[chosen[acquired]]

    def tail(
        self, scheme: TemplateProtection | None, key: Tensor | None, compare: Compare = cosine
    ) -> Tail | None:
        """Of their scores under this key, or None if there are no people or too few."""
        if isinstance(self.people, str):
            return None
        embeddings, identities = self.people
        tail = calibration.tail_of(under(scheme, key, embeddings), identities, compare)
        if tail is None and self.folder:
            raise BioveilError(
                f"{self.folder} has too few people for a threshold. Give --calibrate "
                f"{calibration.LEAST_PEOPLE} or more."
            )
        return tail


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
            if isinstance(others.people, str):
                raise BioveilError(f"--fmr is measured on other people. {others.people}")
            templates = under(rows.protection, key, others.people[0])
            return calibration.threshold(templates, others.people[1], fmr, compare)
        reference = rows.reference if compare is cosine else None
        if others.folder or reference is None:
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
    best: Iterator[tuple[float, int]] = iter([])
    if acquired and secure:
        from bioveil.mpc import LocalSession

        with LocalSession(rows.templates, "fixed-gallery") as session:
            best = _nearest(torch.stack(acquired), rows, None, lambda q, _: session.scores(q))
            best = iter(list(best))
    elif acquired:
        best = _nearest(torch.stack(acquired), rows, claimed, compare)
    matches = []
    for embedding in embeddings:
        if isinstance(embedding, str):
            matches.append(Match(None, problem=embedding))
            continue
        score, row = next(best)
        nearest, least = rows.names[row], threshold(row if keyed_by_row else 0)
        matches.append(Match(nearest if score > least else None, nearest, score, least))
    return matches


def _nearest(
    queries: Tensor, rows: Rows, claimed: int | None, score: Compare
) -> Iterator[tuple[float, int]]:
    """Each query's score with its best row, or with the `claimed` one, and that row."""
    if len(rows.keys) == 1:
        queries = under(rows.protection, rows.keys[0], queries)
    elif rows.protection:
        score = partial(rows.protection.stolen_key_scores, keys=torch.stack(rows.keys))
    for block in queries.split(_QUERIES_AT_ONCE):
        for scores in score(block, rows.templates):
            row = int(scores.argmax()) if claimed is None else claimed
            yield float(scores[row]), row


def under(scheme: TemplateProtection | None, key: Tensor | None, embeddings: Tensor) -> Tensor:
    """The embeddings' templates, which without a scheme are the embeddings themselves."""
    if scheme is None or key is None:
        return embeddings
    from bioveil.protection import protect

    return protect(scheme, embeddings, key)


def _evenly(total: int) -> Tensor:
    count = min(total, CALIBRATION_IMAGES)
    return torch.arange(count) * total // count
