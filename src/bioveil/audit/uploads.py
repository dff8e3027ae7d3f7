"""The built-in attacks on what a face client uploads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from bioveil._progress import progress
from bioveil.attacks import Attack, UploadLeak
from bioveil.attacks.descent import ITERATIONS, TRIAL, Descent, require_gradient
from bioveil.attacks.epsilon import epsilons, nominal_budget
from bioveil.attacks.white_box import PartialWhiteBox, WhiteBox
from bioveil.audit.judge import learn
from bioveil.lightning_modules.inversion import Distillation, Inversion
from bioveil.nn import LaplaceNoise
from bioveil.transforms import Encoder
from bioveil.uploads import NoisyEncoding, PartialFace, UploadProtection

_WHITE_BOX_VALUES = 1 << 26  # of the attacker's uploads, which it holds at once
_SMALL_SIDE, _FULL_EFFORT = 64, 1000  # in pixels, and in steps


class LeastSquares(Attack):
    """Knows the built-in encoders and their noise, and PartialFace."""

    name = "white-box"
    orders: Tensor | None = None  # the frequency that it took each channel for

    def applies_to(self, protection: object) -> bool:
        if type(protection) is PartialFace:
            return True
        return _has_laplace_noise(protection) and type(protection.encoder) is Encoder  # type: ignore[attr-defined]

    def recover(self, leak: UploadLeak) -> Tensor:
        batches = progress(leak.sent(), self.name)
        if isinstance(leak.protection, PartialFace):
            choices = leak.protection.frequencies.flatten(0, 1)
            return torch.cat([*map(PartialWhiteBox(choices, leak.own[:128]).invert, batches)])
        assert isinstance(leak.protection, NoisyEncoding)
        encoder, noise = leak.protection.encoder, leak.protection.noise
        count = min(256, max(32, _WHITE_BOX_VALUES // (encoder.channels * leak.own[0, 0].numel())))
        hurried = leak.own.shape[-1] > _SMALL_SIDE and leak.steps < _FULL_EFFORT
        attacker = WhiteBox(encoder, noise, leak.own[:count], least_gain=6.0 * hurried)
        images, orders = zip(*map(attacker.invert, batches), strict=True)
        if encoder.uses_colour and not hasattr(encoder, "frequency_order"):
            self.orders = torch.cat(orders)
        return torch.cat(images)

    def measures(self, protection: UploadProtection, faces: Tensor) -> dict[str, float]:
        """What else it knows: the channels that it named rightly, and the noise's ε."""
        measures: dict[str, float] = {}
        if not (isinstance(protection, NoisyEncoding) and _has_laplace_noise(protection)):
            return measures
        encoder, noise = protection.encoder, protection.noise
        if self.orders is not None:
            right = self.orders == encoder.frequencies(faces)
            measures["channel order/recovered %"] = 100 * float(right.double().mean())
        if noise:
            rows = {"nominal budget": nominal_budget(noise)}
            rows |= {f"ε {kind}": bound for kind, bound in epsilons(encoder, noise, faces).items()}
            for row, (mean, largest, image) in rows.items():
                measures[f"{row}/mean element"] = mean
                measures[f"{row}/largest element"] = largest
                measures[f"{row}/image"] = image
        return measures


class LearnedInverse(Attack):
    """Only calls the protection, on the attacker's own images. Two more attacks start from it."""

    name = "black-box"
    model: Inversion

    def recover(self, leak: UploadLeak) -> Tensor:
        # Without the faces on which descent must beat it.
        public = leak.own[TRIAL:] if len(leak.own) > 2 * TRIAL else leak.own
        large = public.shape[-1] > _SMALL_SIDE
        self.model = Inversion(partial(upload_anew, leak.protection), public, stem=large)
        learn(self.model, public, leak.steps, 4 if large else 16)
        return torch.cat([self.invert(uploads) for uploads in leak.sent()])

    @torch.no_grad()
    def invert(self, uploads: Tensor) -> Tensor:
        return self.model(uploads)  # type: ignore[no-any-return]


@dataclass
class GradientDescent(Attack):
    """Knows the protection's code and parameters, and never the victims' seeds."""

    inverse: LearnedInverse
    name = "gradient"

    def applies_to(self, protection: object) -> bool:
        return not LeastSquares().applies_to(protection)

    def recover(self, leak: UploadLeak) -> Tensor:
        rounds = max(1, leak.steps // (10 * ITERATIONS))
        descent = Descent(leak.protection, self.inverse.invert, leak.own, rounds)
        return torch.cat([descent(uploads) for uploads in progress(leak.sent(), self.name)])


@dataclass
class Identity(Attack):
    """Trains the inverse and a `copy()` of the attacker's recogniser, as one, to embed uploads."""

    inverse: LearnedInverse
    copy: Callable[[], nn.Module]
    name = "identity"

    def recover(self, leak: UploadLeak) -> Tensor:
        recognizer = self.copy().eval().to(leak.own.device)
        require_gradient(recognizer, leak.own[:2], "the attacker's recogniser")
        model = Distillation(self.inverse.model, recognizer, leak.embed)
        learn(model, leak.own, max(1, leak.steps // 4), 4)
        with torch.no_grad():
            return torch.cat([model(uploads) for uploads in progress(leak.sent(), self.name)])


def upload_anew(protection: UploadProtection, images: Tensor) -> Tensor:
    """Under seeds of the attacker's own."""
    return protection.upload(images, torch.randint(1 << 62, (len(images),)))


def _has_laplace_noise(protection: object) -> bool:
    """Or none at all. A subclass may draw any other."""
    return type(protection) is NoisyEncoding and type(protection.noise) in (
        LaplaceNoise,
        type(None),
    )
