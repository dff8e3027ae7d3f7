"""A face set to test on: its protocols, and the caveats that go with its rates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from bioveil.datamodules.announcement import announce
from bioveil.datamodules.face.groups import read_groups
from bioveil.datamodules.face.ijb import TemplateFaces
from bioveil.datamodules.face.layouts import index_faces
from bioveil.datamodules.face.overlap import Overlap, find_overlap
from bioveil.datamodules.formats.copies import Copies
from bioveil.datamodules.formats.image_set import FaceDataset, Faces
from bioveil.datamodules.formats.pair_lists import listed_pairs
from bioveil.datamodules.formats.recordio import RecordFaces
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
        self._said: set[str] = set()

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
        for each in pairs.values():
            if any(len(each.folds[kind].unique()) < 2 for kind in (each.mated, ~each.mated)):
                raise BioveilError(
                    f"The benchmark {name} has {each.mated.sum()} mated pairs of "
                    f"{len(each.mated)}. Accuracy over folds needs two or more of each kind."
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
        found = evaluation_set(name, faces, pairs)
        return replace(found, flags=flags + found.flags, notes=notes, groups=self._groups)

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
        groups = read_groups(self._groups_file, self.faces, self._protocols.values())
        counts = {f"images in {name}": int(own.sum()) for name, own in groups.items()}
        announce(self._groups_file, counts)
        return groups

    def _flags(
        self, faces: Faces, listed: dict[str, Pairs], overlap: Overlap, trained_on: Sequence[Faces]
    ) -> tuple[str, ...]:
        """Without `listed` pairs, any two images may be compared."""
        overlap = overlap._replace(comparable=overlap.comparable and bool(trained_on))
        found = {"images shared with training": self._copies.shared(faces, trained_on)}
        if listed:
            found["pairs of identical images"] = self._copies.paired(
                faces, torch.cat([pairs.images for pairs in listed.values()])
            )
        elif not isinstance(faces, TemplateFaces):
            found["images identical to another"] = self._copies.repeated(faces)
        for what, images in found.items():
            if images and (counted := f"{faces.root} has {len(images)} {what}") not in self._said:
                self._said.add(counted)
                rank_zero_warn(f"{counted}, such as {faces.file(images[0])}.")
        return *overlap.flags(), *(f"{len(each)} {what}" for what, each in found.items() if each)

    def _announce(self, pairs: dict[str, Pairs]) -> None:
        name, faces = self.name, self.faces
        if not faces.synthetic and name not in self._said:
            self._said.add(name)
            counts = {"people": len(faces.folders), "images": len(faces)}
            counts |= {f"pairs in {protocol}": len(each.mated) for protocol, each in pairs.items()}
            if isinstance(faces, TemplateFaces):
                counts["templates"] = len(faces.templates.people)
                counts["pairs"] = len(faces.templates.mated)
            drawn = "It has no pair list, so the pairs are drawn." * (f"{name}-drawn" in pairs)
            announce(self._source, counts, drawn)


def read_benchmark(path: Path) -> Faces:
    faces = index_faces(path)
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
    flags = ("synthetic",) if faces.synthetic else ()
    labels = torch.from_numpy(faces.labels) if faces.labelled else None
    images = partial(_read_images, faces)
    found = EvaluationSet(
        name, faces.files(), labels, pairs, faces.fingerprint(), flags, images=images
    )
    if isinstance(faces, TemplateFaces):
        return replace(found, templates=faces.templates, flags=faces.flags)
    return found


def _read_images(faces: Faces, indices: Sequence[int], size: int) -> Tensor:
    dataset = FaceDataset(faces, size)
    return torch.stack([dataset[index]["image"] for index in indices])
