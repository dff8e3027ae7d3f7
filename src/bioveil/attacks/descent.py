"""Inversion of any differentiable protection: move an image until its upload is the one seen.

B batch, C uploaded channels, H and W height and width.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor

from bioveil.attacks.base import LeftOut
from bioveil.uploads import UploadProtection

ITERATIONS = 4  # of L-BFGS in a round
TRIAL = 4  # the first faces of the attacker's, on which it tries itself
_LEAST_GAIN = 0.98  # of the error, or the round was not worth its time


def require_gradient(function: Callable[[Tensor], Tensor], images: Tensor, what: str) -> None:
    """Leave the attack out unless `function` passes a gradient back to `images`."""
    pixels = images.float().clone().requires_grad_()
    try:
        outputs = function(pixels)
        (slopes,) = torch.autograd.grad(outputs, pixels, torch.randn_like(outputs))
    except (RuntimeError, TypeError) as error:  # how torch refuses numpy, kernels and integers
        cause = str(error).strip().partition("\n")[0][:80]
        raise LeftOut(f"{what} has no gradient: {cause}") from error
    if not slopes.nan_to_num().any():
        raise LeftOut(f"{what} has no gradient: it is zero everywhere")


class Descent:
    """Least squares by L-BFGS, under seeds of the attacker's own.

    Fitting an upload too well fits its noise too. So the attacker first counts the rounds that
    bring its own `faces` nearer, from the guesses that `start` makes of their uploads.
    """

    def __init__(
        self,
        protection: UploadProtection,
        start: Callable[[Tensor], Tensor],
        faces: Tensor,
        most_rounds: int,
    ) -> None:
        self._protection, self._start, self.rounds = protection, start, 0
        faces = faces[:TRIAL]
        require_gradient(lambda x: self._upload(x, _seeds(x)), faces[:1], "the protection")
        uploads = protection.upload(faces, _seeds(faces))
        guesses = self._guesses(uploads)
        least = (next(guesses) - faces).abs().mean()
        for guess in islice(guesses, most_rounds):
            error = (guess - faces).abs().mean()
            if not error < _LEAST_GAIN * least:
                break
            least, self.rounds = error, self.rounds + 1
            if error < 0.25:  # as exact as 8-bit pixels are
                break
        if not self.rounds:
            raise LeftOut("it does not improve on black-box for the attacker's own faces")

    def __call__(self, uploads: Tensor) -> Tensor:
        """(B, C, H, W) -> RGB (B, 3, H, W) in 0..255."""
        return next(islice(self._guesses(uploads), self.rounds, None))

    def _upload(self, images: Tensor, seeds: Tensor) -> Tensor:
        # A protection that draws from torch must draw the same at each iteration.
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            return self._protection.send(self._protection.encode(images), seeds)

    def _guesses(self, uploads: Tensor) -> Iterator[Tensor]:
        """The start, and then the result of each round."""
        first, seeds = self._start(uploads), _seeds(uploads)
        images = first.clone(memory_format=torch.contiguous_format).requires_grad_()
        # In units of pixels, since the optimiser's first step and its tolerances are absolute.
        unit = 64 / (uploads.std() + 1e-12)
        optimizer = torch.optim.LBFGS(
            [images], max_iter=ITERATIONS, max_eval=3 * ITERATIONS, history_size=5,
            line_search_fn="strong_wolfe",
        )  # fmt: skip

        def misfit() -> Tensor:
            loss = (unit * (self._upload(images, seeds) - uploads)).square().sum() / 2
            images.grad = torch.autograd.grad(loss, images)[0].nan_to_num().contiguous()
            return loss.detach()

        while True:
            yield torch.where(images.isfinite(), images.detach(), first).clamp(0, 255)
            optimizer.step(misfit)


def _seeds(batch: Tensor) -> Tensor:
    return torch.randint(1 << 62, (len(batch),))
