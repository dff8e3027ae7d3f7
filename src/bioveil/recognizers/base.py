"""What an evaluation, a judge and a gallery need from a recogniser.

B batch, D embedding length.
"""

import re
from collections.abc import Sequence
from pathlib import PurePath

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bioveil.errors import BioveilError
from bioveil.tensors import check_range, exact, fingerprint

CALIBRATE = "give --calibrate a folder of other people"


class Recognizer(nn.Module):
    """Write `forward`, from float RGB (B, 3, size, size) in 0..255 to (B, D).

    Attributes:
        kind: `face` or `palm`.
        size: The side of the images that it takes.
        mirror: Whether an image's embedding is summed with its mirror's, as is usual for faces.
        seen: The people that it was trained and validated on, if they are known.
        caveats: Flags that go wherever its rates do.
    """

    kind: str = "face"
    size: int = 112
    mirror: bool = True
    seen: Sequence[str] = ()
    caveats: tuple[str, ...] = ()
    _fingerprint = ""

    @property
    def name(self) -> str:
        """The name of its row in a table."""
        return type(self).__name__

    @property
    def fingerprint(self) -> str:
        """Tells its embeddings from any other's: by default, a hash of its options and weights."""
        if self._fingerprint:
            return self._fingerprint
        plain = str, float, int, tuple, list, dict, PurePath
        options = {k: v for k, v in vars(self).items() if isinstance(v, plain) and k[0] != "_"}
        described = re.sub(r" at 0x\w+", "", repr([self, options | {"training": None}]))
        return fingerprint({described: torch.zeros(1), **self.state_dict()})

    @fingerprint.setter
    def fingerprint(self, value: str) -> None:
        self._fingerprint = value

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """RGB (B, 3, size, size) in 0..255 -> unit-length (B, D)."""
        return self._embed_with_norms({"image": images})

    def _embed_with_norms(self, batch: dict[str, Tensor]) -> Tensor:
        """Like a model's `predict_step`, it leaves each embedding's former length as `norm`."""
        images = batch["image"]
        check_range(images, 255, self.name)
        with exact(images.device):
            embeddings = self(images.float())
            if embeddings.shape[:-1] != (len(images),) or not embeddings.isfinite().all():
                raise BioveilError(f"{self.name} must give one finite embedding for each image.")
            if self.mirror:
                embeddings = embeddings + self(images.flip(-1).float())
        batch["norm"] = embeddings.float().norm(dim=1)
        return F.normalize(embeddings.float())

    def compare(self, probes: Tensor, references: Tensor) -> Tensor:
        """Embeddings (P, D) and (G, D) -> scores (P, G), higher for a likelier match.

        Palm tables use it. Face benchmarks and protected templates always use the cosine.
        """
        return probes @ references.T

    def made(self, fingerprint: str) -> bool:
        """Whether templates that were stored under that fingerprint are this model's."""
        return fingerprint == self.fingerprint

    def validation(self) -> tuple[Tensor, Tensor]:
        """Embeddings and identities on which a threshold may be set."""
        raise BioveilError(f"{self.name} has no validation data for a threshold: {CALIBRATE}.")
