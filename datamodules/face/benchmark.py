"""A face set to test on: its protocols, and the caveats that go with its rates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bioveil.datamodules.dataloaders import announce
from bioveil.datamodules.formats.ijb import TemplateFaces
from bioveil.datamodules.formats.image_lists import LabelColumn
from bioveil.datamodules.formats.image_set import Copies, FaceDataset, Faces
from bioveil.datamodules.formats.insightface import RecordFaces
from bioveil.datamodules.formats.pair_lists import listed_pairs
from bioveil.datamodules.identities import Overlap, find_overlap, read_groups
from bioveil.datamodules.layouts import index_crops
from bioveil.errors import BioveilError
from bioveil.metrics.protocols import EvaluationSet, Pairs, draw_pairs, gallery_and_queries

_RECORD_QUERIES = 5


class Benchmark:
    """`seen` are the people that the model has seen, and `trained_on` their images, if at hand."""

    def __init__(
        self, name: str, faces: Faces, source: Path, copies: Copies, groups: Path | None
    ) -> None:
        self.name, self.faces, self._source, self._copies = name, faces, source, copies
        self._groups_file = groups
        self._announced = False

    def unpaired(self) -> EvaluationSet:
        self._announce({})
        return evaluation_set(self.name, self.faces, {})

    def checked(
        self, seen: Sequence[str], trained_on: Sequence[Faces], refuse_overlap: bool
    ) -> EvaluationSet:
        name, faces, pairs = self.name, self.faces, dict(self._protocols)
        if faces.synthetic:
            return evaluation_set(name, faces, pairs)
        self._announce(pairs)
        for _, mated, folds in pairs.values():
            if any(len(folds[kind].unique()) < 2 for kind in (mated, ~mated)):
                raise BioveilError(
                    f"The benchmark {name} has {mated.sum()} mated pairs of "
                    f"{len(mated)}. Accuracy over folds needs two or more of each kind."
                )
        overlap = find_overlap(seen, faces.names)
        if overlap.shared and refuse_overlap:
            raise BioveilError(
                f"The benchmark {name} shares {len(overlap.shared)} identities with the training "
                f"data ({', '.join(overlap.shared[:3])}), which inflates its scores. Leave them "
                "out with --data.exclude, or score it under a flag with --data.overlap flag."
            )
        notes = {"shared with training": overlap.shared, "similar to training": overlap.similar}
        notes = {note: names for note, names in notes.items() if names}
        flags = self._flags(faces, {} if f"{name}-drawn" in pairs else pairs, overlap, trained_on)
        scored = evaluation_set(name, faces, pairs)
        return replace(scored, flags=flags + scored.flags, notes=notes, groups=self._groups)

    def without(self, seen: Sequence[str], trained_on: Sequence[Faces]) -> EvaluationSet:
        if self.faces.synthetic:
            return self.unpaired()
        self._announce({})
        overlap = find_overlap(seen, self.faces.names)
        shared = set(overlap.shared)
        rest = self.faces.subset([i for i, n in enumerate(self.faces.names) if n not in shared])
        flags = self._flags(rest, {}, overlap._replace(shared=[]), trained_on)
        return replace(evaluation_set(self.name, rest, {}), flags=flags)

    @cached_property
    def _protocols(self) -> dict[str, Pairs]:
        if self.faces.synthetic:
            return drawn_pairs(self.name, self.faces)
        if isinstance(self.faces, TemplateFaces):
            return {}
        # Drawn pairs get another name, lest they pass for the set's official protocol.
        return listed_pairs(self.name, self.faces) or drawn_pairs(f"{self.name}-drawn", self.faces)

    @cached_property
    def _groups(self) -> dict[str, Tensor]:
        if self._groups_file is None:
            return {}
        if not self._protocols:
            raise BioveilError(
                f"--data.groups needs pairs of images, and {self.name} pairs templates."
            )
        paired = torch.cat([pairs.images for pairs in self._protocols.values()]).unique()
        groups = read_groups(self._groups_file, self.faces, paired.numpy())
        counts = {f"images in {name}": int(members.sum()) for name, members in groups.items()}
        announce(self._groups_file, counts)
        return {name: torch.from_numpy(members) for name, members in groups.items()}

    def _flags(
        self, faces: Faces, listed: dict[str, Pairs], overlap: Overlap, trained_on: Sequence[Faces]
    ) -> tuple[str, ...]:
        """Without `listed` pairs, any two images may be compared."""
        overlap = overlap._replace(comparable=overlap.comparable and bool(trained_on))
        counts = {"images shared with training": len(self._copies.shared(faces, trained_on))}
        if listed:
            paired = torch.cat([pairs.images for pairs in listed.values()])
            counts["pairs of identical images"] = len(self._copies.paired(faces, paired))
        elif not isinstance(faces, TemplateFaces):
            counts["images identical to another"] = len(self._copies.repeated(faces))
        counts["names given to two people"] = len(faces.names) - len(set(faces.names))
        return *overlap.flags(), *(f"{count} {what}" for what, count in counts.items() if count)

    def _announce(self, pairs: dict[str, Pairs]) -> None:
        name, faces = self.name, self.faces
        if not faces.synthetic and not self._announced:
            self._announced = True
            counts = {"people": len(faces.folders), "images": len(faces)}
            counts |= {f"pairs in {rates}": len(listed.mated) for rates, listed in pairs.items()}
            if isinstance(faces, TemplateFaces):
                counts["templates"] = len(faces.templates.people)
                counts["pairs"] = len(faces.templates.mated)
            drawn = "It has no pair list, so the pairs are drawn." * (f"{name}-drawn" in pairs)
            announce(self._source, counts, drawn)


def read_benchmark(path: Path, label_column: LabelColumn) -> Faces:
    faces = index_crops(path, label_column)
    if not isinstance(faces, RecordFaces):
        return faces
    # HFCF's MS-Celeb-1M protocol, which spares embedding millions of images.
    enrolled, searched, _ = gallery_and_queries(torch.from_numpy(faces.labels), _RECORD_QUERIES)
    return faces.only(np.isin(np.arange(len(faces)), torch.cat([enrolled, searched])))


def drawn_pairs(name: str, faces: Faces) -> dict[str, Pairs]:
    try:
        return {name: draw_pairs(torch.from_numpy(faces.labels))}
    except BioveilError as error:
        raise BioveilError(f"The set {name} from {faces.root} is too small: {error}.") from error


def evaluation_set(name: str, faces: Faces, pairs: dict[str, Pairs]) -> EvaluationSet:
    scored = EvaluationSet(
        name,
        faces.files(),
        torch.from_numpy(faces.labels) if faces.labelled else None,
        pairs,
        faces.fingerprint(),
        flags=("synthetic",) if faces.synthetic else (),
        images=partial(_read_images, faces),
        content=faces.content_digest(),
    )
    if isinstance(faces, TemplateFaces):
        return replace(scored, templates=faces.templates, flags=faces.flags)
    return scored


def _read_images(faces: Faces, indices: Sequence[int], size: int) -> Tensor:
    dataset = FaceDataset(faces, size)
    return torch.stack([dataset[index]["image"] for index in indices])
