"""Run every attack on the victims' uploads, and search ordinary photos with what they recover.

B victims, D embedding length, H and W height and width.
"""

import copy
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning import seed_everything
from torch import Tensor, nn

from bioveil.attacks import Attack, UploadLeak
from bioveil.attacks.base import LeftOut
from bioveil.audit import uploads
from bioveil.audit.judge import MEAN, ORIGINAL, Judge, Victims, embed_once
from bioveil.datamodules.formats.image_set import pixel_seed
from bioveil.errors import BioveilError
from bioveil.foreign.network import ForeignNetwork
from bioveil.metrics import Estimate, leakage
from bioveil.nn.pretrained import FeatureDistance
from bioveil.recognizers import Recognizer, load_recognizer
from bioveil.recognizers.base import Foreign
from bioveil.recognizers.trained import TrainedFaces
from bioveil.results import environment
from bioveil.results.records import Outputs

SERVER = "server's model"
_BATCH = 4  # uploads of 189 channels still fit in a CPU's cache


class Attacker:
    """The model `named`, or else the teacher of the run, or else the run's own model.

    It embeds on the CPU, as the judge does, and without the mirrored image.
    """

    def __init__(self, named: Any, checkpoint: Path, saved: dict[str, Any]) -> None:
        self._network: Any
        self._origins: set[object]
        if not named and saved.get("bioveil_teacher"):
            teacher = self._network = ForeignNetwork(saved["bioveil_teacher"])
            self.seen, self._origins = [], {teacher.fingerprint}
            self.facts = {"name": teacher.name, "fingerprint": teacher.fingerprint}
        else:
            model = load_recognizer(named or checkpoint, kind="face")
            self._network = model.network if isinstance(model, Foreign) else _Resized(model)
            self.seen, self._origins = list(model.seen), _origins(model)
            self.facts = {"name": model.name, "fingerprint": model.fingerprint}

    def keep_apart(self, judge: Recognizer) -> None:
        if self._origins & _origins(judge):
            raise BioveilError(
                f"The attacker's recogniser, {self.facts['name']}, and the judge are one model, or "
                "come from one. Name another with --attacker or --judge."
            )

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """RGB (B, 3, H, W) in 0..255 -> unit-length (B, D), on the images' device."""
        embeddings = torch.cat([self._network(part.cpu().float()) for part in images.split(16)])
        if (
            embeddings.ndim != 2
            or len(embeddings) != len(images)
            or not embeddings.isfinite().all()
        ):
            raise BioveilError("--attacker must give one finite embedding for each image.")
        return F.normalize(embeddings.float()).to(images.device)

    def trainable(self) -> nn.Module:
        """A copy that may be fine-tuned."""
        try:
            if isinstance(self._network, ForeignNetwork):
                return ForeignNetwork(self._network.blueprint, trainable=True)
            return copy.deepcopy(self._network)  # type: ignore[no-any-return]
        except (BioveilError, TypeError, RuntimeError, pickle.PicklingError) as error:
            raise LeftOut(f"the attacker's recogniser cannot be trained: {error}") from error


class _Resized(nn.Module):
    """A recogniser on images of any size. A run's sees them through its protection."""

    def __init__(self, recognizer: Recognizer) -> None:
        super().__init__()
        self.recognizer = recognizer

    def forward(self, images: Tensor) -> Tensor:
        model: Any = self.recognizer
        if images.shape[-1] != model.size:
            images = F.interpolate(images, model.size, mode="bilinear", antialias=True)
        if isinstance(model, TrainedFaces):
            seeds = torch.randint(1 << 62, (len(images),)).to(images.device)
            return model.network(model.network.encoder(images), seeds)  # type: ignore[no-any-return]
        return model(images)  # type: ignore[no-any-return]


def _origins(recognizer: Recognizer) -> set[object]:
    """Its fingerprint, and for a run its teacher's and its folder."""
    origins: set[object] = {recognizer.fingerprint}
    if isinstance(recognizer, TrainedFaces):
        folder = recognizer.checkpoint.resolve().parent
        origins |= {recognizer.network.hparams.get("fingerprint")} - {None}
        origins |= {folder} if folder.name == "checkpoints" else set()
    return origins


@dataclass
class UploadAudit:
    """`model` is the run's, and `public` are the attacker's images of people who are no victims."""

    model: Any
    attacker: Attacker
    others: Sequence[Attack]
    public: Tensor
    victims: Victims
    steps: int
    perceptual: FeatureDistance | None
    left_out: list[str] = field(default_factory=list)  # each with its reason
    strongest: list[str] = field(default_factory=list)

    def run(self, judge: Judge, title: str, outputs: Outputs) -> dict[str, Estimate]:
        originals, count = self.victims.attacked, len(self.victims.files)
        gallery = self.attacker.embed(self.victims.others)
        guesses, by_server = self._attack(gallery.shape[1], outputs)
        guesses[MEAN] = self.public.float().mean(0).expand_as(originals)
        pictures = {name: guess for name, guess in guesses.items() if guess.ndim == 4}
        rates = judge.score("upload", title, pictures, self.victims, outputs)

        linked = {}
        for name, guess in {ORIGINAL: originals, **guesses}.items():
            embeddings = embed_once(self.attacker.embed, guess) if guess.ndim == 4 else guess
            linked[name] = leakage.ranked_first(F.normalize(embeddings.float()) @ gallery.T)
        linked[SERVER] = leakage.ranked_first(by_server)
        rates |= {f"{name}/linked": leakage.share(hits) for name, hits in linked.items()}
        for rate, by_attack in ("linked", linked), ("reconstructed", judge.matched):
            # Victims whom an attack leaves out count as its failures.
            whole = {
                name: F.pad(hits.double(), (0, count - len(hits)))
                for name, hits in by_attack.items()
                if name not in (ORIGINAL, MEAN)
            }
            best = max(whole, key=lambda name: float(whole[name].sum()))
            rates[rate] = leakage.share(whole[best])
            self.strongest.append(f"{best} ({rate})")
        outputs.measures |= {"linked/victims": count, "linked/chance %": 100 / count}

        if self.perceptual is None:
            self.left_out.append("feature distance (--perceptual names no network)")
        else:
            measured = self.perceptual(originals, list(pictures.values()))
            for name, distances in zip(pictures, measured, strict=True):
                outputs.measures[f"{name}/feature distance"] = float(distances.mean())
        return rates

    def _attack(self, length: int, outputs: Outputs) -> tuple[dict[str, Tensor], Tensor]:
        """Each attack's images or embeddings, and the scores (B, B) of the server's own search."""
        device, protection = environment.best_device(), self.model.client_side()
        # The same for every attack, and none that an attack could hit upon, as it might 0, 1, 2….
        seeds = torch.tensor([pixel_seed(x.contiguous().numpy()) for x in self.victims.attacked])
        faces = self.victims.attacked.to(device)
        self.model.to(device)

        def sent() -> Iterator[Tensor]:
            size = _BATCH if faces.is_cpu else 16
            return map(protection.upload, faces.split(size), seeds.split(size))

        @torch.no_grad()
        def by_server(batches: Iterable[Tensor]) -> Tensor:
            return F.normalize(torch.cat([self.model.backbone(batch) for batch in batches])).cpu()

        leak = UploadLeak(protection, self.public.to(device), sent, self.steps, self.attacker.embed)
        white_box, inverse = uploads.LeastSquares(), uploads.LearnedInverse()
        identity = uploads.Identity(inverse, self.attacker.trainable)
        built_in = white_box, inverse, uploads.GradientDescent(inverse), identity
        rows = [ORIGINAL, MEAN, SERVER, *(attack.name for attack in (*built_in, *self.others))]
        for name in rows:
            if rows.count(name) > 1:
                raise BioveilError(f"Two rows would be named {name}. Give the attack a new `name`.")
        guesses = {}
        # A user's own go first, so that a mistake in one shows before the long training.
        for attack in (*self.others, *built_in):
            if not attack.applies_to(protection):
                if attack in self.others:
                    self.left_out.append(f"{attack.name} (it does not apply to this protection)")
                continue
            seed_everything(0, verbose=False)
            try:
                guesses[attack.name] = self._checked(attack.name, attack.recover(leak), length)
            except LeftOut as reason:
                self.left_out.append(f"{attack.name} ({reason})")
        outputs.measures |= white_box.measures(protection, faces)
        photos = self.victims.others.to(device).split(_BATCH)
        enrolled = by_server(uploads.upload_anew(protection, batch) for batch in photos)
        scores = by_server(sent()) @ enrolled.T
        self.model.cpu()
        return {name: guesses[name] for name in rows if name in guesses}, scores

    def _checked(self, name: str, guesses: object, length: int) -> Tensor:
        count, *image = self.victims.attacked.shape
        if not (
            isinstance(guesses, Tensor)
            and list(guesses.shape[1:]) in (image, [length])
            and 2 <= len(guesses) <= count
            and guesses.isfinite().all()
        ):
            given = tuple(guesses.shape) if isinstance(guesses, Tensor) else type(guesses).__name__
            raise BioveilError(
                f"The attack {name} must give a finite tensor of images (B, {str(image)[1:-1]}) or "
                f"embeddings (B, {length}), for B from 2 to {count} victims. It gave {given}."
            )
        if guesses.ndim == 4 and 0 < guesses.abs().max() <= 2:
            raise BioveilError(f"The attack {name} must give pixels in 0..255, and not in 0..1.")
        return guesses.detach().cpu().float()
